"""A number for each token of each stream, stored without padding."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfold.pages import Counts

Mask = NDArray[np.bool_]


class Ragged(NamedTuple):
    """It may cover only the first tokens of a stream."""

    flat: NDArray[Any]
    lengths: Counts

    @staticmethod
    def of(dense: NDArray[Any], mask: Mask) -> "Ragged":
        return Ragged(dense[mask], mask.sum(1))

    def over(self, dense: NDArray[Any]) -> NDArray[Any]:
        """Writes the numbers over the first entries of each row of `dense`, and returns it."""
        dense[first(self.lengths, dense.shape[1])] = self.flat
        return dense

    def select(self, streams: Counts) -> "Ragged":
        parts = np.split(self.flat, self.lengths.cumsum()[:-1])
        return Ragged(np.concatenate([parts[stream] for stream in streams]), self.lengths[streams])

    def truncate(self, lengths: Counts) -> "Ragged":
        if (lengths >= self.lengths).all():
            return self
        dense = self.over(np.zeros((len(lengths), self.lengths.max()), self.flat.dtype))
        return Ragged.of(dense, first(np.minimum(lengths, self.lengths), dense.shape[1]))


def first(counts: Counts, width: int | None = None) -> Mask:
    """[len(counts), width]: True at the first `counts` entries of each row."""
    mask: Mask = np.arange(counts.max() if width is None else width) < counts[:, None]
    return mask


def true_first(mask: Mask) -> Counts:
    """For each row, the places of its True entries in order, and then the other places."""
    return np.argsort(~mask, axis=1, kind="stable")


def to_front(mask: Mask) -> Counts:
    """`true_first`, only as wide as the fullest row needs."""
    return true_first(mask)[:, : mask.sum(1).max()]
