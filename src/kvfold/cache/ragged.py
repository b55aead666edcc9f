"""A number for each token of each stream, stored without padding."""

from collections.abc import Sequence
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

    @staticmethod
    def stack(parts: Sequence["Ragged | None"], streams: int) -> "Ragged | None":
        """Each part has so many streams. None stands for one with no numbers."""
        if not (flats := [part.flat for part in parts if part]):
            return None
        lengths = [part.lengths if part else np.zeros(streams, np.int64) for part in parts]
        return Ragged(np.concatenate(flats), np.concatenate(lengths))

    def select(self, streams: slice) -> "Ragged":
        start, lengths = self.lengths[: streams.start].sum(), self.lengths[streams]
        return Ragged(self.flat[start : start + lengths.sum()], lengths)

    def truncate(self, lengths: Counts) -> "Ragged":
        if (lengths >= self.lengths).all():
            return self
        dense = self.over(np.zeros((len(lengths), self.lengths.max()), self.flat.dtype))
        return Ragged.of(dense, first(np.minimum(lengths, self.lengths), dense.shape[1]))


def first(counts: Counts, width: int | None = None) -> Mask:
    """[len(counts), width]: True at the first `counts` entries of each row."""
    mask: Mask = np.arange(counts.max() if width is None else width) < counts[:, None]
    return mask


def to_front(mask: Mask) -> Counts:
    """For each row, the places of its True entries in order, and then other places up to the fullest row's count."""
    return np.argsort(~mask, axis=1, kind="stable")[:, : mask.sum(1).max()]
