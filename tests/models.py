"""Tiny random models, and generation that returns logits."""

import copy
from functools import cache

import torch
import transformers as hf

import kvfold

VOCAB = 97
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 32768,
    "initializer_range": 0.2,  # near-uniform attention would hide faults of position
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_MIXED = _GROUPED | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_LATENT = _EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8192}

_DELTA = _GROUPED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_SHARED_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}

HYBRIDS = {
    "qwen3_next": _DELTA | _SHARED_EXPERTS,
    "qwen3_5_text": _DELTA,
    "lfm2": {"num_key_value_heads": 2, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "kimi_linear": _LATENT
    | {
        "num_hidden_layers": 3,
        "layer_types": _DELTA["layer_types"],
        "linear_num_heads": 2,
        "linear_head_dim": 16,
        "num_local_experts": 4,
    },
}
FAMILIES = HYBRIDS | {
    "llama": _GROUPED,
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 12},
    "gpt_neox": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": _MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _MIXED,
    "gemma4_text": _MIXED
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | {"q_lora_rank": 16, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
}

_ROUTED = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_CHOSEN_IN_GROUPS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
_DEEPSEEKS = _GROUPED | _EXPERTS | _CHOSEN_IN_GROUPS | {"first_k_dense_replace": 1, "n_shared_experts": 1}
_GROWING = _YARN | {"original_max_position_embeddings": 8, "factor": 4096.0, "llama_4_scaling_beta": 0.5}
# Each model type that has a table, and some a second time, with options that use all of it.
TABLES = {
    **{family: {} for family in ("mistral", "qwen3", "gemma2", "gemma3_text", "gemma4_text", "gpt_oss", *HYBRIDS)},
    **dict.fromkeys(("qwen2", "gemma", "glm", "glm4", "ernie4_5", "helium", "olmo2"), _GROUPED),
    **dict.fromkeys(("olmo3", "ministral"), _MIXED),
    "cwm": _MIXED | {"bos_token_id": 1},
    "llama": {"attention_bias": True, "mlp_bias": True},
    "phi3": {"num_key_value_heads": 2, "partial_rotary_factor": 0.5},
    "granite": _GROUPED | {"residual_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "smollm3": _GROUPED | {"no_rope_layers": [1, 0]},
    "ministral3": _GROUPED | {"rope_parameters": _GROWING},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "qwen2_moe": _GROUPED | _SHARED_EXPERTS,
    "qwen3_moe": _GROUPED | _ROUTED | {"mlp_only_layers": [0]},
    "qwen3_5_moe_text": _DELTA | _SHARED_EXPERTS,
    "gemma4_text with experts": _ROUTED
    | {"enable_moe_block": True, "top_k_experts": 2, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
    "gpt_oss with a low limit": {"swiglu_limit": 1.0},
    "lfm2_moe": HYBRIDS["lfm2"] | _ROUTED | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm2 with biases": {"conv_bias": True},
    "deepseek_v3": _CHOSEN_IN_GROUPS,
    "deepseek_v3 in halves": {"rope_interleave": False, "q_lora_rank": None, "norm_topk_prob": False},
    "glm4_moe": _DEEPSEEKS | {"use_qk_norm": True},
    "dots1": _DEEPSEEKS,
    "solar_open": _DEEPSEEKS,
}


def build(family, implementation="eager", **overrides):
    torch.manual_seed(1)
    config = hf.AutoConfig.for_model(family, **copy.deepcopy(_COMMON | FAMILIES.get(family, {}) | overrides))
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()
    return with_lasting_state(model)


@torch.no_grad()
def with_lasting_state(model):
    """A random Qwen hybrid forgets its state within a token, which would hide faults in it and magnify rounding."""
    for name, rates in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            rates -= 5
    return model


@torch.no_grad()
def with_outlying_keys(model, channels, gain=16.0):
    """Multiplies some channels of every head's keys, and divides the queries'. Whole RoPE pairs change no logit."""
    for module in model.modules():
        for side, factor in (("k", gain), ("q", 1 / gain)) if hasattr(module, "k_proj") else ():
            part = getattr(module, f"{side}_norm", None) or getattr(module, f"{side}_proj")
            offset = int(type(part).__name__.startswith(("Gemma3", "Qwen3_5")))  # these add 1 to the weight
            for x in part.parameters():
                rows = x.view(-1, module.head_dim, *x.shape[1:])
                rows[:, channels] = (rows[:, channels] + offset) * factor - offset
    return model


@cache
def pair(family):
    """A stock eager model and its attached twin. Tests must not change them."""
    stock = build(family)
    return stock, kvfold.attach(copy.deepcopy(stock))


def prompt(tokens, rows=1, seed=0):
    return torch.randint(1, VOCAB, (rows, tokens), generator=torch.Generator().manual_seed(seed))


def generate(model, ids, cache=None, mask=None, new=6, **options):
    """The tokens, and the logits of each step."""
    torch.manual_seed(2)
    mask = torch.ones_like(ids) if mask is None else mask
    options |= {"output_logits": True, "return_dict_in_generate": True} | ({} if cache is None else {"cache": cache})
    output = model.generate(ids, attention_mask=mask, max_new_tokens=new, **options)
    return output.sequences, torch.stack(output.logits)


def assert_same(actual, expected, tolerance=1e-4):
    assert torch.equal(actual[0], expected[0])
    assert_close(actual[1], expected[1], tolerance)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@torch.no_grad()
def logits(model, ids, cache=None, **options):
    return model(ids, cache=cache, **options).logits


def save_chat_model(folder, family="llama", **overrides):
    """A tiny model with a byte-level tokenizer and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=template).save_pretrained(
        folder
    )
    build(family, **{"vocab_size": len(alphabet), "eos_token_id": 0} | overrides).save_pretrained(folder)
    return str(folder)


def save_vision_model(folder):
    """A tiny Idefics3 with its processor. An image takes up to five tiles of 16 tokens."""
    tokenizer = hf.AutoTokenizer.from_pretrained(save_chat_model(folder))
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<global-img>", *tiles], special_tokens=True)
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for x in m.content %}{{ x.text if x.type == 'text' else '<image>' }}{% endfor %}{% endif %}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=16, chat_template=template)
    processor.save_pretrained(folder)
    text = build("llama", vocab_size=len(tokenizer), eos_token_id=0, max_position_embeddings=2048).config.to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 2}
    config = hf.Idefics3Config(
        text_config=text, vision_config=tower, image_token_id=processor.image_token_id, pad_token_id=0
    )
    model = hf.AutoModelForImageTextToText.from_config(config)
    torch.nn.init.normal_(model.model.connector.modality_projection.proj.weight, std=0.3)  # so that an image matters
    model.save_pretrained(folder)
    return str(folder)


def save_wrapper(folder, family):
    """A tiny multimodal model that AutoModelForCausalLM does not load, with `save_chat_model`'s tokenizer."""
    text = _COMMON | _GROUPED | {"vocab_size": 264, "eos_token_id": 0}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if family == "qwen3_vl":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
        vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "deepstack_visual_indexes": [0], "patch_size": 2}
        config = hf.Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=260, video_token_id=261)
    else:
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
        config = hf.Mistral3Config(text_config=text, vision_config=vision, image_token_index=260)
    save_chat_model(folder)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)
