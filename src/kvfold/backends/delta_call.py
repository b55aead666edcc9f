"""The arguments of one call of the delta rule, checked once so that every backend can trust them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvfold.checks import check_tensor, has_data, refuse_tracing
from kvfold.errors import InvalidInput

# Added to the sum of squares when q and k are normalised, as transformers does.
NORM_EPSILON = 1e-6
MAX_WIDTH = 1024

_DTYPES = frozenset((torch.float32, torch.bfloat16, torch.float16))


class DeltaCall(NamedTuple):
    q: Tensor  # [key rows, tokens, key heads, key width]
    k: Tensor  # as q
    v: Tensor  # [rows, tokens, heads, value width]
    g: Tensor  # [rows, tokens, heads], or [rows, tokens, heads, key width]
    beta: Tensor  # [rows, tokens, heads]
    scale: float
    modulo: bool
    normalize: bool

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.q, self.k, self.v, self.g, self.beta

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        rows, _, heads, value_width = self.v.shape
        return rows, heads, self.q.shape[3], value_width


def check_floats(name: str, x: Any, shape: tuple[int | str, ...], device: torch.device | None) -> None:
    # A decoding step takes tens of microseconds, so the usual case skips the general check.
    if not has_data(x) or x.shape != shape or x.device != device:
        check_tensor(name, x, shape, device=device)
    if x.dtype not in _DTYPES:
        raise InvalidInput(f"{name} must be float32, bfloat16 or float16, not {x.dtype}.")


def make_call(q: Any, k: Any, v: Any, g: Any, beta: Any, scale: Any, head_map: Any, normalize: Any) -> DeltaCall:
    refuse_tracing()
    if not (isinstance(q, Tensor) and isinstance(v, Tensor) and has_data(q) and q.ndim == v.ndim == 4):
        check_tensor("q", q, ("batch", "tokens", "key heads", "key width"))
        check_tensor("v", v, ("batch", "tokens", "heads", "value width"))
    device, shape = q.device, q.shape
    key_rows, tokens, key_heads, key_width = shape
    rows, _, heads, value_width = v.shape
    check_floats("q", q, shape, device)
    check_floats("k", k, shape, device)
    check_floats("v", v, (rows, tokens, heads, value_width), device)
    gates = rows, tokens, heads
    check_floats("g", g, (*gates, key_width) if isinstance(g, Tensor) and g.ndim == 4 else gates, device)
    check_floats("beta", beta, gates, device)
    if not (0 < key_width <= MAX_WIDTH and 0 < value_width <= MAX_WIDTH):
        raise InvalidInput(f"Keys and values need 1 to {MAX_WIDTH:,} channels, not {key_width} and {value_width}.")
    if not (heads and key_heads) or heads % key_heads:
        raise InvalidInput(f"The {heads} heads of v must be a positive multiple of the {key_heads} heads of q and k.")
    if rows != key_rows and (not key_rows or rows % key_rows):
        raise InvalidInput(f"The batch size of v, {rows}, must be a multiple of that of q and k, {key_rows}.")
    if scale is None:
        scale = key_width**-0.5
    elif not (isinstance(scale, int | float) and abs(scale) < 1e30):
        raise InvalidInput(f"scale must be a finite number, not {scale!r}.")
    if not isinstance(head_map, str) or head_map not in ("grouped", "modulo"):
        raise InvalidInput(f"head_map must be 'grouped' or 'modulo', not {head_map!r}.")
    if not isinstance(normalize, bool):
        raise InvalidInput(f"normalize_qk must be True or False, not {normalize!r}.")
    return DeltaCall(q, k, v, g, beta, float(scale), head_map == "modulo", normalize)
