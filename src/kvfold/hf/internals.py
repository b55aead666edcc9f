"""Every name of transformers that kvfold relies on and that is not its public interface."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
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
    from transformers.generation.utils import _slice_mm_encoder_output
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask
    from transformers.utils import output_capturing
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
CONVOLUTION_LAYERS = ("Lfm2ShortConv", "Lfm2MoeShortConv")
DELTA_RULES = ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "chunk_kda", "fused_recurrent_kda")
DELTA_CONVOLUTION = "causal_conv1d_forward"

HALF_TURN_FUNCTION = "rotate_half"  # beside an attention class


def check_internals(model: Any, config: Any) -> None:
    for owner, names in (
        (type(model), ("_can_set_attn_implementation", "_supports_sdpa")),
        (config, ("_attn_implementation", "_attn_implementation_internal")),
        (output_capturing, ("_active_collector",)),
        (transformers.GenerationMixin, (POSITIONS_METHOD,)),
    ):
        if missing := [name for name in names if not hasattr(owner, name)]:
            raise _changed(missing[0])


def attention_name(config: Any) -> str | None:
    name: str | None = object.__getattribute__(config, "_attn_implementation_internal")  # a tenth of the usual time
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


def code_namespace(module: nn.Module) -> dict[str, Any]:
    namespace: dict[str, Any] = inspect.unwrap(type(module).forward).__globals__
    return namespace


def is_capturing_hook(hook: Any) -> bool:
    """transformers leaves these on the layers after the first call that asks for hidden states."""
    return getattr(hook, "__module__", None) == output_capturing.__name__


def is_capturing_outputs() -> bool:
    return bool(output_capturing._active_collector.get())


def model_output(kind: Any, **fields: Any) -> Any:
    """Its constructor takes as long as a small model's layer."""
    output = kind.__new__(kind)
    for name, value in fields.items():
        OrderedDict.__setitem__(output, name, value)
    vars(output).update(fields)
    return output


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


def image_tokens(processor: Any, images: list[Any]) -> int:
    """Their placeholders, judged by their sizes alone. It is 0 if the processor cannot tell."""
    try:
        return int(
            sum(processor._get_num_multimodal_tokens(image_sizes=[x.size[::-1] for x in images]).num_image_tokens)
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return 0


def count_features(output: Any) -> int:
    """Of what a model's encoder of images gave."""
    return sum(x.numel() // x.shape[-1] for x in output["pooler_output"])


def some_features(output: Any, start: int, stop: int) -> Any:
    return _slice_mm_encoder_output(output, torch.arange(start, stop))  # type: ignore[arg-type]


def joined_features(outputs: list[Any]) -> Any:
    """Of several results of `some_features`."""

    def join(parts: Any) -> Any:
        if isinstance(parts[0], Tensor):
            return torch.cat(parts, -2)
        return [join(each) for each in zip(*parts, strict=True)] if isinstance(parts[0], list | tuple) else parts[0]

    return type(outputs[0])(**{name: join([x[name] for x in outputs]) for name in outputs[0]})
