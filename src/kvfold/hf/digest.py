"""A number for each row that stands for its tokens, so that a prompt can be checked against a cache of any length."""

import torch
from torch import Tensor

from kvfold.cache.ragged import Mask

_ODD = 0x9E3779B97F4A7C15 - 2**64  # 2**64 over the golden ratio, as an int64


def digest_of(ids: Tensor, real: Mask | None = None, first_column: int = 0) -> Tensor:
    """[rows], on the device of `ids`, so that a step does not wait for it.

    The digests of adjoining columns add up to that of the whole. Padding does not count.
    """
    columns = torch.arange(first_column + 1, first_column + 1 + ids.shape[1], device=ids.device)
    mixed = _folded(_folded((ids + (columns << 32)) * _ODD, 29) * _ODD, 32)
    return (mixed if real is None else mixed * torch.from_numpy(real).to(ids.device)).sum(1)


def _folded(x: Tensor, shift: int) -> Tensor:
    return x ^ (x >> shift & (1 << 64 - shift) - 1)
