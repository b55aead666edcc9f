"""Checks of the options of attention, sparse or not, and of FP8 scales."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import Softmax
from kvfold.checks import check_tensor, whole_number
from kvfold.errors import InvalidInput

FP8Scales = Mapping[int, tuple[Tensor | float, Tensor | float]]

SPARSE_THRESHOLD = 0.3
SPARSE_KEEPS_ALL = "Sparse attention keeps every token whole, so it rules out eviction and pruning. Choose one."

_LARGEST_WINDOW = 2**40
_LARGEST_THRESHOLD = 1000


def sparse_threshold(sparse: bool | float | None) -> float | None:
    """None stands for attention to everything."""
    if sparse is None or isinstance(sparse, bool):
        return SPARSE_THRESHOLD if sparse else None
    if not isinstance(sparse, Real) or not 0 <= sparse <= _LARGEST_THRESHOLD:
        raise InvalidInput(
            f"The threshold of sparse attention must be a number from 0 to {_LARGEST_THRESHOLD:,}, not {sparse!r:.80}. "
            f"The default is {SPARSE_THRESHOLD}."
        )
    return float(sparse)


def check_window(window: int | None) -> int:
    """0 stands for no window."""
    return 0 if window is None else whole_number("window", window, 1, _LARGEST_WINDOW)


def make_softmax(
    queries: Tensor, heads: int, scale: float | None, softcap: float | None, window: int, sinks: Tensor | None
) -> Softmax:
    """Checks the options of an attention call. `queries` is [..., query heads, tokens, width]."""
    query_heads, _, width = queries.shape[-3:]
    if query_heads == 0 or query_heads % heads:
        raise InvalidInput(f"The {query_heads} query heads must be a multiple of the {heads} KV heads.")
    if scale is not None and not (isinstance(scale, int | float) and abs(scale) < 1e30):
        raise InvalidInput(f"scale must be a finite number, not {scale!r}.")
    if softcap is not None and not (isinstance(softcap, int | float) and 1e-30 < softcap < 1e30):
        raise InvalidInput(f"softcap must be a positive number or None, not {softcap!r}.")
    if sinks is not None:
        check_tensor("sinks", sinks, [query_heads], device=queries.device)
        sinks = sinks.detach().resolve_neg().float().contiguous()
    return Softmax(
        heads, False, 1 / math.sqrt(width) if scale is None else float(scale), float(softcap or 0), window, sinks
    )


def layer_scales(scales: FP8Scales, layer: int, heads: int | None = None) -> NDArray[np.float32]:
    """A layer's FP8 scales as [2, heads]; with `heads` unknown, as many as were given."""
    pair = scales.get(layer) if isinstance(scales, Mapping) else None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidInput(f"scales needs a pair (key scale, value scale) for layer {layer}, as for every layer.")
    sides = []
    for name, scale in zip(("key", "value"), pair, strict=True):
        if not isinstance(scale, Tensor | int | float):
            raise InvalidInput(f"The {name} scale of layer {layer} must be a number or a tensor, not {scale!r}.")
        side = torch.as_tensor(scale).detach().float().flatten().cpu()
        if not (len(side) and (side > 0).all() and side.isfinite().all()):
            raise InvalidInput(f"The {name} scale of layer {layer} must be positive and finite, not {side.tolist()}.")
        sides.append(side)
    heads = max(map(len, sides)) if heads is None else heads
    if any(len(side) not in (1, heads) for side in sides):
        raise InvalidInput(f"The scales of layer {layer} must have one value, or one for each of {heads} KV heads.")
    return torch.stack([side.expand(heads) for side in sides]).numpy()


def check_scales(scales: FP8Scales, format: tuple[str, str], layers: Sequence[int]) -> None:
    if not any(name.startswith("fp8") for name in format):
        raise InvalidInput("scales apply only to the FP8 formats. Leave them out, or use format='fp8_e4m3'.")
    for layer in layers:
        layer_scales(scales, layer)
