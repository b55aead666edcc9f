"""The tiny models that tests/data/gguf.tar.xz was made from. Their weights follow from their names alone."""

import zlib
from copy import deepcopy

import numpy as np
import torch
import transformers as hf

VOCABULARY = 352
TEXT = "The harbour opens at 6:30, and it's 1,024 m wide.\n\n  Caf\u00e9 \u6e2f  closed"

_SIZES = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
_COMMON = dict(vocab_size=VOCABULARY, max_position_embeddings=256, bos_token_id=1, eos_token_id=2, pad_token_id=None)
_PLAIN = dict(rope_type="default", rope_theta=500.0)
_YARN = dict(rope_type="yarn", rope_theta=500.0, factor=16.0, original_max_position_embeddings=16)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
_SLIDING = dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"])
_DELTA = dict(
    head_dim=32,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=16,
    linear_value_head_dim=32,
    rope_parameters=_PLAIN | dict(partial_rotary_factor=0.25),
)
_MROPE = dict(rope_parameters=_DELTA["rope_parameters"] | dict(mrope_section=[2, 1, 1], mrope_interleaved=True))
_SHARED = _EXPERTS | dict(shared_expert_intermediate_size=64)
_WIDE = dict(hidden_size=256, intermediate_size=32, linear_num_value_heads=4, linear_value_head_dim=128)
_LATENT = dict(num_key_value_heads=4, kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=32, v_head_dim=48)
_GEMMA = dict(head_dim=32, query_pre_attn_scalar=32, sliding_window=8)
_GEMMA4 = _SLIDING | dict(head_dim=16, global_head_dim=32, final_logit_softcapping=3.0)
_LLAMA3 = dict(factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192)
_FACTORS = dict(long_factor=[1.0, 2, 3, 4, 5, 6], short_factor=[1.0, 1.5, 2, 2.5, 3, 3.5], partial_rotary_factor=0.75)

# The model's type and its settings, by the name of the file.
SOURCES = {
    "llama": (
        "llama",
        dict(
            head_dim=32,
            max_position_embeddings=16384,
            rope_parameters=dict(_LLAMA3, rope_type="llama3", rope_theta=5e5),
        ),
    ),
    "llama-fused": (
        "llama",
        dict(
            attention_bias=True,
            mlp_bias=True,
            tie_word_embeddings=True,
            rope_parameters=dict(_LLAMA3, rope_type="llama3", rope_theta=500.0, original_max_position_embeddings=32),
        ),
    ),
    "mistral": ("mistral", dict(sliding_window=None, rope_parameters=_PLAIN)),
    "mixtral": ("mixtral", dict(num_local_experts=4)),
    "ministral3": (
        "ministral3",
        dict(head_dim=32, rope_parameters=dict(_YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)),
    ),
    "smollm3": ("smollm3", dict(num_hidden_layers=4)),
    "granite": (
        "granite",
        dict(embedding_multiplier=3.0, logits_scaling=2.0, residual_multiplier=0.5, attention_multiplier=0.125),
    ),
    "qwen2": ("qwen2", dict(rope_parameters=_YARN)),
    "qwen3": ("qwen3", dict(head_dim=32, tie_word_embeddings=True)),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | dict(norm_topk_prob=True)),
    "qwen3_5": ("qwen3_5_text", _DELTA | _MROPE),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _MROPE | _SHARED),
    "qwen3_next": ("qwen3_next", _DELTA | _SHARED),
    "qwen3_5-Q4_K_M": ("qwen3_5_text", _DELTA | _MROPE | _WIDE),
    "qwen3_next-Q4_K_M": ("qwen3_next", _DELTA | _SHARED | _WIDE),
    "gemma2": ("gemma2", _GEMMA | dict(attn_logit_softcapping=5.0, final_logit_softcapping=3.0)),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | dict(
            num_hidden_layers=6,
            rope_parameters=dict(
                full_attention=dict(rope_type="linear", rope_theta=900.0, factor=8.0), sliding_attention=_PLAIN
            ),
        ),
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | dict(num_hidden_layers=4, layer_types=2 * _SLIDING["layer_types"], num_kv_shared_layers=2)
        | dict(use_double_wide_mlp=True, hidden_size_per_layer_input=32, vocab_size_per_layer_input=VOCABULARY),
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | dict(hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1)
        | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32),
    ),
    "phi3": (
        "phi3",
        dict(
            original_max_position_embeddings=64,
            sliding_window=12,
            rope_parameters=dict(_FACTORS, rope_type="longrope", rope_theta=500.0),
        ),
    ),
    "gpt_oss": (
        "gpt_oss",
        _SLIDING
        | dict(head_dim=16, num_local_experts=4, num_experts_per_tok=2, rope_parameters=dict(_YARN, truncate=False)),
    ),
    "lfm2": ("lfm2", dict(layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT
        | dict(q_lora_rank=32, first_k_dense_replace=1, n_routed_experts=8, n_group=2, topk_group=1)
        | dict(num_experts_per_tok=2, moe_intermediate_size=32, num_nextn_predict_layers=0)
        | dict(rope_parameters=dict(_YARN, mscale=1.0, mscale_all_dim=1.0)),
    ),
    "kimi_linear": (
        "kimi_linear",
        _LATENT
        | dict(num_experts=4, num_experts_per_token=2, moe_intermediate_size=32, first_k_dense_replace=1)
        | dict(
            linear_attn_config=dict(
                kda_layers=[1], full_attn_layers=[2], head_dim=32, num_heads=4, short_conv_kernel_size=4
            )
        ),
    ),
    "olmo3": ("olmo3", _SLIDING | dict(rope_parameters=dict(full_attention=_YARN, sliding_attention=_PLAIN))),
    "glm4": ("glm4", dict(head_dim=32)),
}


def source_model(name):
    """A matrix has three values, which Q8_0 holds exactly, and which compress well."""
    model_type, settings = SOURCES[name]
    config = hf.AutoConfig.for_model(model_type, **deepcopy(_SIZES | _COMMON | settings))
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tied = {"lm_head.weight"} if config.tie_word_embeddings else set()
    for key, weight in model.state_dict().items():
        draw = np.random.RandomState(zlib.crc32(key.encode()))
        if weight.squeeze().ndim > 1:
            values = draw.randint(-1, 2, weight.shape) * 127 / (2048 if config.hidden_size > 64 else 1024)
        else:
            values = draw.randint(-8, 9, weight.shape) / 32 + ("bias" not in key and weight.mean().item() > 0.5)
        if key.endswith("A_log"):  # whose usual values are random
            values = draw.randint(-64, -16, weight.shape) / 32
        if key not in tied:
            weight.copy_(torch.as_tensor(values))
    return model
