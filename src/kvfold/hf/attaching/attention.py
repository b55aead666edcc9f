"""The attention and mask functions of an attached model. Only here are keys, values and rotated queries all present."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from kvfold.autograd import refuse_gradient
from kvfold.backends.base import Softmax
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.attaching.latent import attend_latent
from kvfold.hf.attaching.running import Handle, PagedLength, TracedLength, running
from kvfold.hf.internals import causal_mask_function, eager_attention, eager_mask, sdpa_attention_forward, sdpa_mask

_ROWS_AT_ONCE = 256
# Tensors that models hand to every attention function, and that eager attention ignores too.
IRRELEVANT_TENSORS = {
    "position_ids",
    "cache_position",
    "token_type_ids",
    "mm_token_type_ids",
    "labels",
    "shift_labels",
    "logits_to_keep",
    "num_items_in_batch",
}


def paged_or_eager(module: nn.Module, query: Tensor, key: Any, value: Any, *args: Any, **options: Any) -> Any:
    if isinstance(key, Handle):
        return _paged_attention(module, query, key, *args, **options)
    if (eager := eager_attention(module)) is None:
        raise UnsupportedModel(
            f"{type(module).__name__} cannot use a stock cache while attached. Call kvfold.detach()."
        )
    return eager(module, query, key, value, *args, **options)


def paged_or_sdpa(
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
    step, packing, layer = handle.forward.step, handle.forward.packing, handle.layer
    window = step.settings.model.windows[layer]
    if not isinstance(attention_mask, Tensor) or attention_mask.shape[1::2] != (1 + window, 0):
        raise UnsupportedModel(
            f"The mask of layer {layer} is not the causal one that its config describes. Use a stock cache."
        )
    if options.get("dropout"):
        raise InvalidInput("A kvfold cache does not apply attention dropout. Call model.eval() first.")
    if options.get("output_attentions"):
        raise InvalidInput("A kvfold cache never forms attention weights. Use a stock cache for output_attentions.")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise UnsupportedModel(f"{type(module).__name__} is not causal, as a kvfold cache needs. Use a stock cache.")
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in IRRELEVANT_TENSORS:
            raise UnsupportedModel(f"kvfold's attention does not take the argument {name!r}. Use a stock cache.")

    sinks = None if s_aux is None else s_aux.detach().float().flatten()
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    given = queries, keys, values = query, handle.keys, handle.values
    softmax = Softmax(keys.shape[1], False, float(scale), float(softcap or 0), window, sinks)
    if has_gradients := torch.is_grad_enabled():
        queries, keys, values = queries.detach(), keys.detach(), values.detach()
    if queries.device != keys.device:  # a layer that shares another's keys may sit on another device
        queries = queries.to(keys.device)
    asked = None if queries.shape[2] == keys.shape[2] else [queries.shape[2]] * len(queries)
    if packing is not None:
        keys, values = (packing.pack(x.transpose(1, 2)).transpose(1, 2) for x in (keys, values))
        packing = packing.last(queries.shape[2])
        queries, asked = packing.pack(queries.transpose(1, 2)).transpose(1, 2), packing.counts
    if handle.projection is None:
        output = step.attend(layer, queries, keys, values, softmax, asked)
    else:
        output = attend_latent(step, layer, handle.projection, queries, keys, values, softmax)
    output = (output if packing is None else packing.unpack(output)).to(query.device)
    return refuse_gradient(output, *given) if has_gradients else output, None


def mask_or_eager(**options: Any) -> Any:
    is_paged = isinstance(options["kv_length"], (PagedLength, TracedLength))
    return _checked_mask(**options) if is_paged else eager_mask(**options)


def mask_or_sdpa(**options: Any) -> Any:
    if isinstance(options["kv_length"], (PagedLength, TracedLength)):
        return _checked_mask(**options)
    # With this, a missing mask always means causal from the lower right.
    if options["q_length"] not in (1, options["kv_length"]):
        options["allow_is_causal_skip"] = False
    return sdpa_mask(**options)


def _checked_mask(
    batch_size: int,
    q_length: int,
    mask_function: Callable[..., Any] = causal_mask_function,
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor:
    window = local_size or 0
    is_plain = options.get("allow_is_causal_skip", True) and (
        local_size is not None or mask_function is causal_mask_function
    )
    if not is_plain:
        window = options["kv_length"].window
        _require_causal(batch_size, q_length, window, mask_function, device, options)
    return paged_mask(batch_size, q_length, window, device)


def paged_mask(rows: int, queries: int, window: int, device: torch.device | str = "cpu") -> Tensor:
    """A 4-D mask with no elements, which survives slicing and moving. Its shape carries the window."""
    return torch.empty(rows, 1 + window, queries, 0, dtype=torch.bool, device=device)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _require_causal(
    rows: int, queries: int, window: int, mask_function: Any, device: torch.device | str, options: dict[str, Any]
) -> None:
    """Models overlay their masks for images and more; on plain text the overlay often changes nothing."""
    if isinstance(options["kv_length"], TracedLength) and running.forward is not None:
        options = options | {"kv_length": running.forward.columns + queries, "q_offset": running.forward.columns}
    held, offset = int(options["kv_length"]), options.get("q_offset", 0)
    # An overlay made of a pass's own token types counts them from 0, wherever the pass begins.
    spans = {(int(offset), held), (0, queries)} if queries > 1 else {(int(offset), held)}
    parts = [(x, start + queries, keys) for start, keys in spans for x in range(start, start + queries, _ROWS_AT_ONCE)]
    for first, end, keys in parts:
        count = min(_ROWS_AT_ONCE, end - first)
        mask = sdpa_mask(
            rows,
            count,
            keys,
            q_offset=first,
            mask_function=mask_function,
            allow_is_causal_skip=False,
            use_vmap=options.get("use_vmap", False),
            device=device,
        )
        age = torch.arange(first, first + count, device=device)[:, None] - torch.arange(keys, device=device)
        if mask is None or (mask != ((age >= 0) & (age < (window or keys)))).any():
            raise UnsupportedModel(
                "This input needs a mask that is not causal (bidirectional or in blocks, as for images). "
                "Use a stock cache for it."
            )


# On import, which unpickling an attached model also does.
AttentionInterface.register("kvfold_sdpa", paged_or_sdpa)
AttentionInterface.register("kvfold_eager", paged_or_eager)
AttentionMaskInterface.register("kvfold_sdpa", mask_or_sdpa)
AttentionMaskInterface.register("kvfold_eager", mask_or_eager)
