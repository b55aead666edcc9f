"""Finds the parts of a model, through any wrappers."""

import inspect
import math
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from kvfold.errors import UnsupportedModel

_DELTA_LAYERS = (
    "Qwen3NextGatedDeltaNet",
    "Qwen3_5GatedDeltaNet",
    "Qwen3_5MoeGatedDeltaNet",
    "KimiLinearDeltaAttention",
)


def pretrained_modules(model: Any) -> list[PreTrainedModel]:
    """The model and the models inside it, outermost first. Wrappers such as PEFT's are looked through."""
    modules = [m for m in getattr(model, "modules", list)() if isinstance(m, PreTrainedModel)]
    if not modules:
        raise UnsupportedModel(f"Expected a transformers model, not {type(model).__name__}.")
    return modules


def outer_model(model: Any) -> PreTrainedModel:
    return model if isinstance(model, PreTrainedModel) else pretrained_modules(model)[0]


def input_device(model: PreTrainedModel) -> torch.device:
    """An offloaded model's weights are on the meta device between passes."""
    if model.device.type != "meta":
        return model.device
    hook = getattr(model.get_input_embeddings(), "_hf_hook", None)
    return torch.device(getattr(hook, "execution_device", None) or "cpu")


def last_logits_only(model: PreTrainedModel) -> dict[str, Any]:
    """Options for a bare forward pass, which would otherwise compute logits for every token."""
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}


def text_config(model: Any) -> Any:
    return outer_model(model).config.get_text_config(decoder=True)


def forget_images(model: nn.Module) -> None:
    """Qwen's multimodal wrappers shift positions by an amount left over from their last generate()."""
    for module in pretrained_modules(model):
        if getattr(module, "rope_deltas", None) is not None:
            vars(module)["rope_deltas"] = None


def is_latent(module: Any) -> bool:
    """Whether this is an MLA module, which caches a latent and a rotary key."""
    return hasattr(type(module), "expand_kv") and hasattr(module, "kv_b_proj")


def delta_layers(model: nn.Module) -> list[Any]:
    return [
        module for module in model.modules() if any(kind.__name__ in _DELTA_LAYERS for kind in type(module).__mro__)
    ]


def state_shape(layer: Any) -> tuple[int, int, int]:
    """Of one row of a delta layer's recurrent state."""
    if hasattr(layer, "num_v_heads"):
        return layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
    return layer.num_heads, layer.head_dim, layer.head_dim


def state_bytes(model: nn.Module) -> int:
    """The recurrent and convolution state of one row, over all layers."""
    return sum(
        4 * math.prod(state_shape(layer))
        + layer.conv_dim * (layer.conv_kernel_size - 1) * layer.conv1d.weight.element_size()
        for layer in delta_layers(model)
    )
