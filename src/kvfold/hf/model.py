"""What kvfold needs to know about a transformers model, through any wrappers."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvfold.cache.settings import Architecture, RecurrentShape
from kvfold.checks import check_tensor
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf import internals

_RECURRENT_KINDS = "linear_attention", "conv"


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
    return torch.device(internals.execution_device(model.get_input_embeddings()) or "cpu")


def last_logits_only(model: PreTrainedModel) -> dict[str, Any]:
    """Options for a bare forward pass, which would otherwise compute logits for every token."""
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}


def text_config(model: Any) -> Any:
    return outer_model(model).config.get_text_config(decoder=True)


def layer_devices(model: nn.Module) -> dict[int, torch.device]:
    """A model may be spread over several."""
    outer = outer_model(model)
    devices = dict.fromkeys(range(outer.config.get_text_config(decoder=True).num_hidden_layers), outer.device)
    if len(set(getattr(outer, "hf_device_map", {}).values())) > 1:
        for module in outer.get_decoder().modules():
            if type(index := getattr(module, "layer_idx", None)) is int:
                devices[index] = next(module.parameters(), outer).device
    return devices


def is_latent(module: Any) -> bool:
    """Whether this is an MLA module, which caches a latent and a rotary key."""
    return hasattr(type(module), internals.EXPAND_METHOD) and hasattr(module, "kv_b_proj")


def recurrent_layers(model: nn.Module) -> list[Any]:
    names = {*internals.DELTA_LAYERS, *internals.CONVOLUTION_LAYERS}
    return [x for x in model.modules() if any(kind.__name__ in names for kind in type(x).__mro__)]


def architecture(model: Any) -> Architecture:
    outer, config = outer_model(model), text_config(model)
    name = type(outer).__name__
    if outer.config.is_encoder_decoder:
        raise UnsupportedModel(f"{name} has an encoder, and kvfold is for decoder-only models. Use a stock cache.")
    try:
        layers = list(zip(*internals.get_layer_types_and_kwargs(config), strict=True))
    except (AttributeError, TypeError, ValueError) as error:
        raise UnsupportedModel(f"{name} does not describe its layers ({error}). Use a stock cache.") from error
    is_hybrid = any(kind in _RECURRENT_KINDS for kind, _ in layers)
    recurrent = {layer.layer_idx: _recurrent_shape(layer) for layer in recurrent_layers(outer)} if is_hybrid else {}
    windows = {}
    for index, (kind, options) in enumerate(layers):
        if kind in ("full_attention", "sliding_attention"):
            windows[index] = options.get("sliding_window") or 0
        elif kind != "dummy" and not (kind in _RECURRENT_KINDS and index in recurrent):
            raise UnsupportedModel(f"{name} has {kind} layers, which kvfold does not support. Use a stock cache.")
    sizes = context_length(config), rope_switch(config), _rope_base(config), getattr(config, "hidden_size", 1)
    return Architecture(len(layers), windows, recurrent, any(map(is_latent, outer.modules())), *sizes)


def _recurrent_shape(layer: Any) -> RecurrentShape:
    if hasattr(layer, "num_v_heads"):
        matrix = layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
    else:
        matrix = (layer.num_heads, layer.head_dim, layer.head_dim) if hasattr(layer, "conv1d") else (0, 0, 0)
    convolution = layer.conv1d if hasattr(layer, "conv1d") else layer.conv
    inputs = layer.conv_kernel_size - 1, convolution.in_channels
    return RecurrentShape(inputs, matrix, 4 * math.prod(matrix) + math.prod(inputs) * convolution.weight.element_size())


def refuse_prefix_tuning(model: Any) -> None:
    config = getattr(model, "active_peft_config", None)
    if getattr(config, "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE"):
        raise UnsupportedModel("Prefix tuning writes its own keys into the cache. Use a stock cache for this adapter.")


def invocations(model: PreTrainedModel) -> list[list[int]]:
    """The tokens that switch on each activated LoRA that is in use. It applies from where they last occur."""
    configs = getattr(model, "peft_config", None) or {}
    found = {name: ids for name, config in configs.items() if (ids := getattr(config, "alora_invocation_tokens", None))}
    layers = (x for x in model.modules() if hasattr(x, "lora_variant") and not x.disable_adapters) if found else ()
    active = {name for layer in layers for name in getattr(layer, "active_adapters", ())}
    return [list(ids) for name, ids in found.items() if name in active]


def checked_ids(input_ids: Tensor, model: Any) -> Tensor:
    if isinstance(input_ids, Tensor) and input_ids.ndim == 1:
        input_ids = input_ids[None]
    check_tensor("input_ids", input_ids, ["batch", "tokens"])
    if input_ids.dtype not in (torch.int32, torch.int64) or not len(input_ids):
        raise InvalidInput(
            f"input_ids must be at least one row of integers, not {len(input_ids)} of {input_ids.dtype}."
        )
    size = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if size and ((input_ids < 0) | (input_ids >= size)).any():
        raise InvalidInput(f"input_ids has an id outside the model's {size:,} tokens. Use the model's own tokenizer.")
    return input_ids


def check_context(config: Any, tokens: int) -> None:
    limit = context_length(config)
    if limit is not None and tokens > limit:
        raise InvalidInput(
            f"The prompt has {tokens:,} tokens, and the model's context is {limit:,} (max_position_embeddings). "
            "Shorten it, or use a model with a longer context."
        )


def context_length(config: Any) -> int | None:
    """The longest prompt that the model was made for, with any RoPE scaling that its config declares."""
    length: int | None = getattr(config, "max_position_embeddings", None)
    if length is None:
        return None
    # Gemma 3 was trained with its linear factor, and its length includes that.
    kinds = ("dynamic", "yarn") if config.model_type.startswith("gemma") else ("linear", "dynamic", "yarn")
    for rope in rope_settings(config):
        if rope.get("rope_type") in kinds:
            base = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            length = max(length, int(base * (rope.get("factor") or 1)))
    return length


def rope_switch(config: Any) -> int | None:
    """The length past which long RoPE changes its frequencies, and so outdates every cached key."""
    for rope in rope_settings(config):
        if rope.get("rope_type") == "longrope":
            switch: int | None = rope.get("original_max_position_embeddings")
            return switch
    return None


def _rope_base(config: Any) -> int | None:
    is_dynamic = any(rope.get("rope_type") == "dynamic" for rope in rope_settings(config))
    return config.max_position_embeddings if is_dynamic else None


def rope_settings(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def end_tokens(model: Any) -> frozenset[int]:
    """Those at which generate() stops."""
    ends = model.generation_config.eos_token_id
    return frozenset(() if ends is None else [ends] if isinstance(ends, int) else ends)
