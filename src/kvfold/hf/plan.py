"""What a model's configuration asks of its cache."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from kvfold.errors import UnsupportedModel
from kvfold.hf.delta import delta_layers


@dataclass(frozen=True)
class LayerPlan:
    kind: str  # "attention", "recurrent", or "none" for a layer that stores nothing
    window: int = 0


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


def plan_layers(model: Any) -> tuple[LayerPlan, ...]:
    outer = outer_model(model)
    name = type(outer).__name__
    if outer.config.is_encoder_decoder:
        raise UnsupportedModel(f"{name} has an encoder, and kvfold is for decoder-only models. Use a stock cache.")
    try:
        layers = list(zip(*get_layer_types_and_kwargs(text_config(outer)), strict=True))
    except (AttributeError, TypeError, ValueError) as error:
        raise UnsupportedModel(f"{name} does not describe its layers ({error}). Use a stock cache.") from error
    plans: list[LayerPlan] = []
    is_hybrid = any(kind == "linear_attention" for kind, _ in layers)
    recurrent = {layer.layer_idx for layer in delta_layers(outer)} if is_hybrid else set()
    for kind, options in layers:
        if kind == "dummy":
            plans.append(LayerPlan("none"))
        elif kind in ("full_attention", "sliding_attention"):
            plans.append(LayerPlan("attention", options.get("sliding_window") or 0))
        elif kind == "linear_attention" and len(plans) in recurrent:
            plans.append(LayerPlan("recurrent"))
        else:
            raise UnsupportedModel(f"{name} has {kind} layers, which kvfold does not support. Use a stock cache.")
    return tuple(plans)


def context_length(config: Any) -> int | None:
    """The longest prompt that the model was made for, with any RoPE scaling that its config declares."""
    length: int | None = getattr(config, "max_position_embeddings", None)
    if length is None:
        return None
    for rope in _rope_settings(config):
        if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
            base = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            length = max(length, int(base * (rope.get("factor") or 1)))
    return length


def rope_switch(config: Any) -> int | None:
    """The length past which long RoPE changes its frequencies, and so outdates every cached key."""
    for rope in _rope_settings(config):
        if rope.get("rope_type") == "longrope":
            switch: int | None = rope.get("original_max_position_embeddings")
            return switch
    return None


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]
