"""The ways to put FP8 KV scales into a checkpoint: their tensors, and what config.json says of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvfold.errors import InvalidInput
from kvfold.storage.checkpoints.reading import AttentionTensor, attention_tensors
from kvfold.storage.checkpoints.scales import Scales

KV_SCALE, SEPARATE, COMPRESSED_TENSORS = SCHEMES = "kv_scale", "separate", "compressed-tensors"

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Scheme:
    name: str = KV_SCALE
    per_head: bool = False

    def __post_init__(self) -> None:
        if self.name not in SCHEMES:
            raise InvalidInput(f"Unknown scheme {self.name!r}. Use one of {', '.join(SCHEMES)}.")
        if self.per_head and self.name != COMPRESSED_TENSORS:
            raise InvalidInput(f"{self.name} has no scales per head. Add --scheme {COMPRESSED_TENSORS}.")

    def scales(self, largest: Scales, config: dict[str, Any]) -> Scales:
        """From each layer's largest magnitudes of keys and of values, each [KV heads]."""
        # compressed-tensors holds scales in the model's dtype, and would round them down as often as up.
        declared = str(config.get("dtype") or config.get("torch_dtype"))
        dtype = _DTYPES.get(declared, torch.float32) if self.name == COMPRESSED_TENSORS else torch.float32
        scales = {}
        for layer, (keys, values) in largest.items():
            if not self.per_head:
                keys, values = keys.max(), values.max()
            if self.name == KV_SCALE:
                keys = values = torch.maximum(keys, values)
            scales[layer] = _covering(keys, dtype), _covering(values, dtype)
        return scales

    def tensors(self, scales: Scales, weight_names: Iterable[str]) -> dict[str, Tensor]:
        """The scales by name. They sit beside the layer's weights, or where Llama has them."""
        modules = _usual_modules(weight_names)
        shape = (-1, 1, 1) if self.per_head else (1,) if self.name == COMPRESSED_TENSORS else ()
        leaves = ("kv_scale",) if self.name == KV_SCALE else ("k_scale", "v_scale")
        tensors: dict[str, Tensor] = {}
        for layer, pair in scales.items():
            module = modules.get(layer, AttentionTensor("model.layers", layer, "self_attn", ""))
            tensors |= {module.sibling(leaf): scale.reshape(shape) for leaf, scale in zip(leaves, pair, strict=False)}
        return tensors

    def check(self, config: dict[str, Any], weight_names: Iterable[str]) -> None:
        """Refuses a checkpoint that cannot carry this scheme."""
        if self.name != COMPRESSED_TENSORS:
            return
        method = (config.get("quantization_config") or {}).get("quant_method", COMPRESSED_TENSORS)
        if method != COMPRESSED_TENSORS:
            raise InvalidInput(
                f"The model is quantised with {method}, and can declare only one method. Use --scheme separate."
            )
        if not _usual_modules(weight_names):
            raise InvalidInput("compressed-tensors does not know this model's attention layers. Use --scheme separate.")

    def config(self, original: dict[str, Any]) -> dict[str, Any]:
        config: dict[str, Any] = original | dict.fromkeys(("kv_cache_torch_dtype", "kv_cache_dtype"), "float8_e4m3fn")
        quantization = dict(config.pop("quantization_config", None) or {})
        if self.name == COMPRESSED_TENSORS:
            strategy = "attn_head" if self.per_head else "tensor"
            scheme = {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True, "dynamic": False}
            empty = {"quant_method": self.name, "config_groups": {}, "format": "dense", "quantization_status": "frozen"}
            quantization = empty | quantization | {"kv_cache_scheme": scheme}
            if not quantization["config_groups"]:  # TGI refuses a layer that is neither in a group nor ignored
                quantization["ignore"] = ["Linear"]
        elif quantization.pop("kv_cache_scheme", None) and not quantization.get("config_groups"):
            quantization = {}  # it described only the scales that are now replaced
        return config | ({"quantization_config": quantization} if quantization else {})


def quantization_method(config: dict[str, Any]) -> str | None:
    """That of the weights. It is None if the config's quantization describes only KV scales."""
    quantization = config.get("quantization_config") or {}
    if quantization.get("kv_cache_scheme") and not quantization.get("config_groups"):
        return None
    return str(quantization.get("quant_method", COMPRESSED_TENSORS)) if quantization else None


def _usual_modules(weight_names: Iterable[str]) -> dict[int, AttentionTensor]:
    tensors = attention_tensors(weight_names).values()
    return {x.layer: x for x in tensors if x.module in ("self_attn", "mixer") and x.leaf.count(".")}


def _covering(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """largest / 448, rounded so that `largest` is not clipped. Any scale suits a head of zeros."""
    scale = (largest / _LARGEST).where(largest > 0, 1.0).to(dtype)
    return scale.where(largest / scale.float() <= _LARGEST, scale.nextafter(torch.full_like(scale, torch.inf)))
