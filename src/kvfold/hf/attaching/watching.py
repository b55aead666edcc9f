"""Shows each layer's queries, keys and values as the cache gets them: after RoPE and key norm."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from kvfold.errors import InvalidInput
from kvfold.hf import internals
from kvfold.hf.attaching import attention
from kvfold.hf.attaching.steps import IMPLEMENTATIONS
from kvfold.hf.model import check_context, checked_ids, is_latent, last_logits_only, outer_model, text_config


class LayerTensors(NamedTuple):
    """The real tokens of all rows, one row after another. Each tensor is [heads, tokens, width]."""

    layer: int
    queries: Tensor  # of fewer tokens than the keys, where a model skips queries that it does not need
    keys: Tensor
    values: Tensor
    latent: bool  # an MLA layer: the keys are its rotary key, and the values its latent


class _Watcher(DynamicCache):
    """Holds what a layer has just stored until the attention function adds the queries."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.stored: tuple[int, Tensor, Tensor] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self.stored = layer_idx, key_states, value_states
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)


# What to tell about each attention module of a model that is being observed.
_listeners: dict[nn.Module, Callable[[nn.Module, Tensor], None]] = {}


@torch.no_grad()
def observe(model: Any, input_ids: Tensor, mask: Tensor, see: Callable[[LayerTensors], object]) -> None:
    """Runs an attached model on one right-padded batch, uncompressed, and calls `see` for each layer with keys.

    Recurrent layers and layers that read another's keys store none, and are not shown.
    """
    outer, config = outer_model(model), text_config(model)
    if internals.attention_name(config) not in IMPLEMENTATIONS:
        raise InvalidInput("The model is not attached. Call kvfold.attach(model) first.")
    input_ids, mask = checked_ids(input_ids, outer).to(outer.device), mask.to(outer.device)
    check_context(config, input_ids.shape[1])
    watcher = _Watcher(outer.config)

    def listen(module: nn.Module, queries: Tensor) -> None:
        if watcher.stored is not None:
            (layer, keys, values), watcher.stored = watcher.stored, None
            tensors = (queries, values, keys) if is_latent(module) else (queries, keys, values)
            queries, keys, values = (_real_tokens(x, mask) for x in tensors)
            see(LayerTensors(layer, queries, keys, values, is_latent(module)))

    options = last_logits_only(outer)
    with _listening(outer, config, listen):
        model(input_ids=input_ids, attention_mask=mask.long(), cache=watcher, use_cache=True, **options)


def _real_tokens(x: Tensor, mask: Tensor) -> Tensor:
    """From [rows, heads, last tokens, width]."""
    return x.transpose(0, 1)[:, mask[:, -x.shape[2] :].to(x.device, torch.bool)]


@contextmanager
def _listening(model: nn.Module, config: Any, listen: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
    attached, modules = internals.attention_name(config), list(model.modules())
    eager, name = attached == "kvfold_eager", f"{attached}_observed"
    function = attention.paged_or_eager if eager else attention.paged_or_sdpa
    AttentionInterface.register(name, partial(_attend, function))
    AttentionMaskInterface.register(name, attention.mask_or_eager if eager else attention.mask_or_sdpa)
    # compressed-tensors would round and clip the keys by the checkpoint's old scales before they are seen.
    rounding: list[Any] = [m for m in modules if hasattr(m, "kv_cache") and getattr(m, "quantization_enabled", True)]
    try:
        _listeners.update(dict.fromkeys(modules, listen))
        internals.set_attention_name(config, name)
        for module in rounding:
            module.quantization_enabled = False
        yield
    finally:
        internals.set_attention_name(config, attached)
        for module in rounding:
            module.quantization_enabled = True
        for module in modules:
            _listeners.pop(module, None)


def _attend(function: Callable[..., Any], module: nn.Module, query: Tensor, *args: Any, **options: Any) -> Any:
    if listen := _listeners.get(module):
        listen(module, query)
    return function(module, query, *args, **options)
