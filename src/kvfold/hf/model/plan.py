"""What a model's configuration asks of its cache."""

from dataclasses import dataclass
from typing import Any

from transformers.cache_utils import get_layer_types_and_kwargs

from kvfold.errors import UnsupportedModel
from kvfold.hf.model.parts import delta_layers, outer_model, text_config


@dataclass(frozen=True)
class LayerPlan:
    kind: str  # "attention", "recurrent", or "none" for a layer that stores nothing
    window: int = 0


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
