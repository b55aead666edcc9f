"""From a GGUF file's metadata to the settings of a transformers config, with a function for each architecture.

Where a file says nothing, the value is the one that llama.cpp assumes.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kvfold.errors import UnsupportedModel
from kvfold.models.files.blocks import Blocks

Config = dict[str, Any]

_REQUIRED = object()
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class Header:
    """Called with a key, it gives that setting of the file's own architecture."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Blocks]) -> None:
        self.metadata, self.tensors, self.architecture = metadata, tensors, metadata["general.architecture"]

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        key = f"{self.architecture}.{key}"
        return self.metadata[key] if default is _REQUIRED else self.metadata.get(key, default)

    @property
    def layers(self) -> int:
        """Without those that only draft tokens."""
        count: int = self("block_count") - self("nextn_predict_layers", 0)
        if not 0 < count <= len(self.tensors):
            raise ValueError(f"it claims {count} layers, and has {len(self.tensors)} tensors")
        return count

    @property
    def head_dim(self) -> int:
        return int(self("attention.key_length", 0) or self("embedding_length") // self("attention.head_count"))

    def per_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        value = self(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, name: str) -> bool:
        """Whether any layer has this tensor."""
        return any(f"blk.{layer}.{name}" in self.tensors for layer in range(self.layers))

    def numbers(self, name: str) -> list[float]:
        return self.tensors[f"{name}.weight"].stored().values().flatten().tolist()


def config_of(file: Header) -> Config:
    if file.architecture not in _ARCHITECTURES:
        raise UnsupportedModel(
            f"its architecture is {file.architecture!r:.60}, and kvfold reads {', '.join(sorted(_ARCHITECTURES))}"
        )
    if not file("attention.causal", True) or file("pooling_type", 0):
        raise UnsupportedModel("it makes embeddings, and not text")
    if any("hadamard" in key for key in file.metadata):
        raise UnsupportedModel("its weights are rotated")
    return {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": file("embedding_length"),
        "num_hidden_layers": file.layers,
        "num_attention_heads": file("attention.head_count"),
        "num_key_value_heads": max(file.per_layer("attention.head_count_kv", file("attention.head_count"))),
        "max_position_embeddings": file("context_length"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    } | _ARCHITECTURES[file.architecture](file)


def _rope(file: Header) -> Config:
    rope: Config = {"rope_type": file("rope.scaling.type", "none"), "rope_theta": file("rope.freq_base", 10000.0)}
    if (turned := file("rope.dimension_count", file.head_dim)) != file.head_dim:
        rope["partial_rotary_factor"] = turned / file.head_dim
    if "rope_factors_long.weight" in file.tensors:
        return rope | {
            "rope_type": "longrope",
            "long_factor": file.numbers("rope_factors_long"),
            "short_factor": file.numbers("rope_factors_short"),
            "attention_factor": file("rope.scaling.attn_factor", 1.0),
            "factor": file("context_length") / file("rope.scaling.original_context_length"),
            "original_max_position_embeddings": file("rope.scaling.original_context_length"),
        }
    if "rope_freqs.weight" in file.tensors:
        return rope | _divided_frequencies(file, rope["rope_theta"])
    if factor := file("rope.scale_linear", 0):
        return rope | {"rope_type": "linear", "factor": factor}
    if rope["rope_type"] == "none":
        return rope | {"rope_type": "default"}
    rope["factor"] = file("rope.scaling.factor")
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = file("rope.scaling.original_context_length")
        names = {"attention_factor": "attn_factor"} | {x: x for x in ("beta_fast", "beta_slow", "truncate")}
        rope |= {ours: x for ours, name in names.items() if (x := file(f"rope.scaling.yarn_{name}", None)) is not None}
    return rope


def _divided_frequencies(file: Header, theta: float) -> Config:
    """The file has only a divisor for each frequency. Those that are not Llama 3's can be said as a LongRoPE."""
    divisors = file.numbers("rope_freqs")
    factor, (low, high, context) = max(divisors), _LLAMA3_BANDS.values()
    turns = context / (2 * math.pi) * theta ** -(torch.arange(len(divisors)) / len(divisors))
    smooth = ((turns - low) / (high - low)).clamp(0, 1)
    if torch.allclose(1 / ((1 - smooth) / factor + smooth), torch.tensor(divisors), rtol=1e-4):
        return {"rope_type": "llama3", "factor": factor, **_LLAMA3_BANDS}
    return {
        "rope_type": "longrope",
        "long_factor": divisors,
        "short_factor": divisors,
        "factor": 1.0,
        "original_max_position_embeddings": file("context_length"),
    }


def _dense(file: Header, model_type: str) -> Config:
    return {
        "model_type": model_type,
        "head_dim": file.head_dim,
        "intermediate_size": file.per_layer("feed_forward_length", 0)[0],
        "rms_norm_eps": file("attention.layer_norm_rms_epsilon"),
        "attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "rope_parameters": _rope(file),
    }


def _experts(file: Header) -> Config:
    return {"num_experts": file("expert_count"), "num_experts_per_tok": file("expert_used_count")}


def _windows(file: Header, period: int) -> Config:
    """Unless the file lists them, every layer slides but the last of each `period`."""
    window, pattern = file("attention.sliding_window", 0), file("attention.sliding_window_pattern", period)
    slides = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(file.layers)]
    kinds = ["sliding_attention" if window and x else "full_attention" for x in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _two_ropes(file: Header, full: Config, sliding_theta: float) -> Config:
    sliding = {"rope_type": "default", "rope_theta": file("rope.freq_base_swa", sliding_theta)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _llama(file: Header) -> Config:
    """Mistral and Mixtral go by this name too."""
    if file("expert_count", 0):
        return _dense(file, "mixtral") | _experts(file)
    return _dense(file, "llama") | {"mlp_bias": file.has("ffn_up.bias")}


def _mistral3(file: Header) -> Config:
    if not (beta := file("attention.temperature_scale", 0)):
        return _dense(file, "mistral") | {"sliding_window": None}
    scales = {"mscale": 1.0, "mscale_all_dim": file("rope.scaling.yarn_log_multiplier"), "llama_4_scaling_beta": beta}
    return _dense(file, "ministral3") | {"rope_parameters": _rope(file) | scales}


def _smollm3(file: Header) -> Config:
    turns = file("attention.rope_pattern", [(layer + 1) % 4 for layer in range(file.layers)])
    return _dense(file, "smollm3") | {"no_rope_layers": [int(bool(x)) for x in turns]}


def _granite(file: Header) -> Config:
    return _dense(file, "granite") | {
        "mlp_bias": file.has("ffn_up.bias"),
        "attention_multiplier": file("attention.scale", file.head_dim**-0.5),
        "embedding_multiplier": file("embedding_scale", 1.0),
        "residual_multiplier": file("residual_scale", 1.0),
        "logits_scaling": file("logit_scale"),
    }


def _phi3(file: Header) -> Config:
    return _dense(file, "phi3") | {
        "original_max_position_embeddings": file("rope.scaling.original_context_length", file("context_length")),
        "sliding_window": file("attention.sliding_window", 0) or None,
    }


def _olmo(file: Header) -> Config:
    if not file("attention.sliding_window", 0):
        return _dense(file, "olmo2")
    return _dense(file, "olmo3") | _windows(file, 4) | _two_ropes(file, _rope(file), file("rope.freq_base"))


def _glm4(file: Header) -> Config:
    if file("rope.dimension_sections", None):
        raise UnsupportedModel("it is the text half of a GLM-4V")
    return _dense(file, "glm4") | {"rope_parameters": {"partial_rotary_factor": 1.0} | _rope(file)}


def _gemma(file: Header, model_type: str, layers_of_27b: int) -> Config:
    """The file does not say how queries are scaled. Only the largest model differs from the usual."""
    is_27b = file.layers == layers_of_27b
    return _dense(file, model_type) | {
        "query_pre_attn_scalar": file("embedding_length") // file("attention.head_count") if is_27b else file.head_dim,
        "attn_logit_softcapping": file("attn_logit_softcapping", None),
        "final_logit_softcapping": file("final_logit_softcapping", None),
    }


def _gemma2(file: Header) -> Config:
    return _gemma(file, "gemma2", 46) | _windows(file, 2)


def _gemma3(file: Header) -> Config:
    return _gemma(file, "gemma3_text", 62) | _windows(file, 6) | _two_ropes(file, _rope(file), 10000.0)


def _gemma4(file: Header) -> Config:
    windows, divisors = _windows(file, 6), file.numbers("rope_freqs")  # a pair that stays still has a huge divisor
    turned = divisors.count(1) / len(divisors)
    rope = {"rope_type": "proportional", "rope_theta": file("rope.freq_base"), "partial_rotary_factor": turned}
    heads, widths = file.per_layer("attention.head_count_kv"), file.per_layer("feed_forward_length")
    full = [layer for layer, kind in enumerate(windows["layer_types"]) if kind == "full_attention"]
    config = _dense(file, "gemma4_text") | windows | _two_ropes(file, rope, 10000.0)
    if file("expert_count", 0):
        config |= {"enable_moe_block": True, "moe_intermediate_size": file("expert_feed_forward_length")}
        config |= {"num_experts": file("expert_count"), "top_k_experts": file("expert_used_count")}
    return config | {
        "head_dim": file("attention.key_length_swa"),
        "num_key_value_heads": heads[0],
        "per_layer_config": {x: {"head_dim": file.head_dim, "num_key_value_heads": heads[x]} for x in full},
        "attention_k_eq_v": not any(f"blk.{full[0]}.{x}.weight" in file.tensors for x in ("attn_v", "attn_qkv")),
        "num_kv_shared_layers": file("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": file.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": file("final_logit_softcapping", None),
    }


def _gpt_oss(file: Header) -> Config:
    config = _dense(file, "gpt_oss") | _experts(file) | _windows(file, 2)
    rope = ({"truncate": False} if config["rope_parameters"]["rope_type"] == "yarn" else {}) | _rope(file)
    return config | {"intermediate_size": file("expert_feed_forward_length"), "rope_parameters": rope}


def _qwen3_moe(file: Header) -> Config:
    experts = _experts(file) | {"moe_intermediate_size": file("expert_feed_forward_length"), "norm_topk_prob": True}
    return _dense(file, "qwen3_moe") | experts


def _qwen_hybrid(file: Header, model_type: str) -> Config:
    period, value_heads = file("full_attention_interval", 4), file("ssm.time_step_rank")
    recurs = file("attention.recurrent_layers", [(layer + 1) % period for layer in range(file.layers)])
    config, rope = _dense(file, model_type), {"partial_rotary_factor": 1.0} | _rope(file)
    if sections := file("rope.dimension_sections", None):
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    if file("expert_count", 0):
        config |= _experts(file) | {
            "moe_intermediate_size": file("expert_feed_forward_length"),
            "shared_expert_intermediate_size": file("expert_shared_feed_forward_length"),
        }
    return config | {
        "rope_parameters": rope,
        "layer_types": ["linear_attention" if x else "full_attention" for x in recurs[: file.layers]],
        "linear_conv_kernel_dim": file("ssm.conv_kernel"),
        "linear_key_head_dim": file("ssm.state_size"),
        "linear_value_head_dim": file("ssm.inner_size") // value_heads,
        "linear_num_key_heads": file("ssm.group_count"),
        "linear_num_value_heads": value_heads,
    }


def _lfm2(file: Header) -> Config:
    return {
        "model_type": "lfm2",
        "intermediate_size": file("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["full_attention" if x else "conv" for x in file.per_layer("attention.head_count_kv")],
        "norm_eps": file("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": file("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.conv.bias"),
        "rope_parameters": _rope(file),
    }


def _latent(file: Header, model_type: str) -> Config:
    turned = file("rope.dimension_count")
    return {
        "model_type": model_type,
        "intermediate_size": file("feed_forward_length"),
        "rms_norm_eps": file("attention.layer_norm_rms_epsilon"),
        "num_key_value_heads": file("attention.head_count"),
        "q_lora_rank": file("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": file("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": file("attention.key_length_mla", file.head_dim) - turned,
        "v_head_dim": file("attention.value_length_mla", 0) or file("attention.value_length"),
        "first_k_dense_replace": file("leading_dense_block_count", 0),
        "moe_intermediate_size": file("expert_feed_forward_length"),
        "num_local_experts": file("expert_count"),
        "num_experts_per_tok": file("expert_used_count"),
        "n_shared_experts": file("expert_shared_count"),
        "n_group": file("expert_group_count", 1),
        "topk_group": file("expert_group_used_count", 1),
        "routed_scaling_factor": file("expert_weights_scale", 1.0),
    }


def _deepseek(file: Header) -> Config:
    if not file.has("exp_probs_b.bias") or file("attention.temperature_scale", 0):
        raise UnsupportedModel("of the models that llama.cpp calls deepseek2, kvfold reads those like DeepSeek V3")
    rope = {key: value for key, value in _rope(file).items() if key != "partial_rotary_factor"}
    if tenth := file("rope.scaling.yarn_log_multiplier", 0):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))
    return _latent(file, "deepseek_v3") | {
        "rope_parameters": rope,
        "norm_topk_prob": file("expert_weights_norm", False),
    }


def _kimi_linear(file: Header) -> Config:
    heads = file.per_layer("attention.head_count_kv")
    return _latent(file, "kimi_linear") | {
        "layer_types": ["full_attention" if x else "linear_attention" for x in heads],
        "linear_head_dim": file("kda.head_dim"),
        "linear_num_heads": math.prod(file.tensors[f"blk.{heads.index(0)}.ssm_a"].shape),
        "linear_conv_kernel_dim": file("ssm.conv_kernel"),
    }


_ARCHITECTURES: dict[str, Callable[[Header], Config]] = {
    "deepseek2": _deepseek,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4": _glm4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "kimi-linear": _kimi_linear,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": lambda file: _dense(file, "qwen2"),
    "qwen3": lambda file: _dense(file, "qwen3"),
    "qwen35": lambda file: _qwen_hybrid(file, "qwen3_5_text"),
    "qwen35moe": lambda file: _qwen_hybrid(file, "qwen3_5_moe_text"),
    "qwen3moe": _qwen3_moe,
    # The same model but for the order of some rows. Its own class would join two matrices that differ in type.
    "qwen3next": lambda file: _qwen_hybrid(file, "qwen3_5_moe_text"),
    "smollm3": _smollm3,
}
