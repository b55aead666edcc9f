"""A number for each row that stands for its tokens, so that a prompt can be checked against a cache of any length."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvfold.cache.ragged import Mask

Digest = NDArray[np.uint64]  # [rows]

_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


def digest_of(ids: Tensor, real: Mask | None = None, first_column: int = 0) -> Digest:
    """The digests of adjoining columns add up to that of the whole. Padding does not count."""
    columns = np.arange(first_column + 1, first_column + 1 + ids.shape[1], dtype=np.uint64)
    mixed = (ids.detach().cpu().numpy().astype(np.uint64) + (columns << np.uint64(32))) * _ODD
    mixed = (mixed ^ (mixed >> np.uint64(29))) * _ODD
    mixed ^= mixed >> np.uint64(32)
    digest: Digest = (mixed if real is None else mixed * real).sum(1)
    return digest
