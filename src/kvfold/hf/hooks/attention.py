"""The attention function of an attached model. Only here are keys, values and rotated queries all present."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvfold.autograd import refuse_gradient
from kvfold.backends.base import Softmax
from kvfold.cache.compression import Observation
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.hooks.latent import attend_latent
from kvfold.hf.hooks.masks import paged_window
from kvfold.hf.passes.forward import Handle

# Tensors that models hand to every attention function, and that eager attention ignores too.
_IRRELEVANT = {
    "position_ids",
    "cache_position",
    "token_type_ids",
    "mm_token_type_ids",
    "labels",
    "shift_labels",
    "logits_to_keep",
    "num_items_in_batch",
}


def attention_or_eager(module: nn.Module, query: Tensor, key: Any, value: Any, *args: Any, **options: Any) -> Any:
    if isinstance(key, Handle):
        return _paged_attention(module, query, key, *args, **options)
    for owner in type(module).__mro__:
        if eager := getattr(sys.modules[owner.__module__], "eager_attention_forward", None):
            return eager(module, query, key, value, *args, **options)
    raise UnsupportedModel(f"{type(module).__name__} cannot use a stock cache while attached. Call kvfold.detach().")


def attention_or_sdpa(
    module: nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any = None, *args: Any, **options: Any
) -> Any:
    if isinstance(key, Handle):
        return _paged_attention(module, query, key, attention_mask, *args, **options)
    queries, keys = query.shape[2], key.shape[2]
    if attention_mask is None and 1 < queries < keys and getattr(module, "is_causal", True):
        # Gemma4 drops queries unless it sees SDPA's name, and SDPA would align them from the upper left.
        attention_mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)


def _paged_attention(
    module: nn.Module,
    query: Tensor,
    handle: Handle,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    forward, keys, values = handle.forward, handle.keys, handle.values
    window = forward.settings.plans[handle.layer].window
    if paged_window(attention_mask) != window:
        raise UnsupportedModel(
            f"The mask of layer {handle.layer} is not the causal one that its config describes. Use a stock cache."
        )
    _refuse_unknown(module, options)
    sinks = None if s_aux is None else s_aux.detach().float().flatten()
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    softmax = Softmax(keys.shape[1], False, float(scale), float(softcap or 0), window, sinks)
    if torch.is_grad_enabled():
        with torch.no_grad():
            output = _attend(handle, query.detach(), keys.detach(), values.detach(), softmax)
        return refuse_gradient(output, query, keys, values), None
    return _attend(handle, query, keys, values, softmax), None


def _attend(handle: Handle, query: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
    if handle.projection is not None:
        return attend_latent(handle, query, keys, values, softmax)
    forward = handle.forward
    settings, layer, device = forward.settings, handle.layer, query.device
    # A layer that shares another's keys may sit on another device.
    query = given_query = query.to(keys.device)
    given = keys, values
    projection = None if settings.projections is None else settings.projections[layer]
    if projection is not None:
        query, keys, values = projection.encode(query, keys, values)
    past = forward.past(layer, keys, values)
    if projection is None or past.is_empty:
        output = forward.attend(past, given_query, *given, softmax)
    else:
        output = projection.decode(forward.attend(past, query, keys, values, softmax))
    forward.write(layer, past, keys, values, Observation(query, softmax) if settings.compresses(layer) else None)
    return output.to(device)


def _refuse_unknown(module: nn.Module, options: dict[str, Any]) -> None:
    if options.get("dropout"):
        raise InvalidInput("A kvfold cache does not apply attention dropout. Call model.eval() first.")
    if options.get("output_attentions"):
        raise InvalidInput("A kvfold cache never forms attention weights. Use a stock cache for output_attentions.")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise UnsupportedModel(f"{type(module).__name__} is not causal, as a kvfold cache needs. Use a stock cache.")
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in _IRRELEVANT:
            raise UnsupportedModel(f"kvfold's attention does not take the argument {name!r}. Use a stock cache.")
