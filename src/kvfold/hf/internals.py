"""Every name of transformers that kvfold relies on and that is not its public interface."""

import sys
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor, nn

from kvfold.errors import UnsupportedModel

TESTED_VERSION = "5.27.1"


def _changed(what: object) -> UnsupportedModel:
    return UnsupportedModel(
        f"transformers {transformers.__version__} lacks what kvfold relies on ({what}). "
        f"Install the version that it was tested with: pip install transformers=={TESTED_VERSION}"
    )


try:
    from transformers.cache_utils import CacheLayerMixin, DummyLayer, LinearAttentionLayer, get_layer_types_and_kwargs
    from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL as MEDIA_INPUTS
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask
except ImportError as error:
    raise _changed(error) from error

__all__ = [
    "MEDIA_INPUTS",
    "CacheLayerMixin",
    "DummyLayer",
    "LinearAttentionLayer",
    "causal_mask_function",
    "eager_mask",
    "get_layer_types_and_kwargs",
    "sdpa_attention_forward",
    "sdpa_mask",
]

POSITIONS_METHOD = "_prepare_position_ids_for_generation"
EXPAND_METHOD = "expand_kv"  # of an MLA layer
DELTA_LAYERS = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "KimiLinearDeltaAttention")
DELTA_RULES = ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "chunk_kda", "fused_recurrent_kda")
DELTA_CONVOLUTION = "causal_conv1d_forward"


def check_internals(model: Any, config: Any) -> None:
    for owner, names in (
        (type(model), ("_can_set_attn_implementation", "_supports_sdpa")),
        (config, ("_attn_implementation", "_attn_implementation_internal")),
        (transformers.GenerationMixin, (POSITIONS_METHOD,)),
    ):
        if missing := [name for name in names if not hasattr(owner, name)]:
            raise _changed(missing[0])


def attention_name(config: Any) -> str | None:
    name: str | None = config._attn_implementation
    return name


def set_attention_name(config: Any, name: str | None) -> None:
    """For this config alone: the public setter would reach a vision tower's too."""
    config._attn_implementation_internal = name


def has_attention_interface(model: Any) -> bool:
    return bool(type(model)._can_set_attn_implementation())


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def eager_attention(module: nn.Module) -> Callable[..., Any] | None:
    functions = (
        getattr(sys.modules[kind.__module__], "eager_attention_forward", None) for kind in type(module).__mro__
    )
    return next(filter(None, functions), None)


def routed_functions(layer: nn.Module) -> dict[str, Any]:
    """The functions that one layer calls through a table of its own, which can be changed."""
    return getattr(layer, "_kernel_funcs", {})


def routed_name(function: Any) -> str:
    return getattr(function, "kernel_layer_name", "")


def execution_device(module: nn.Module) -> Any:
    """Where accelerate runs an offloaded module."""
    return getattr(getattr(module, "_hf_hook", None), "execution_device", None)


def has_image_positions(module: nn.Module) -> bool:
    """Qwen's multimodal models give an image fewer positions than tokens, and keep the difference on themselves."""
    return "rope_deltas" in vars(module) and hasattr(module, "get_rope_index")


def text_positions(model: Any, inputs: Tensor, options: dict[str, Any]) -> Tensor:
    """What generate() would use for a model with no images."""
    positions: Tensor = getattr(transformers.GenerationMixin, POSITIONS_METHOD)(model, inputs, options)
    return positions
