"""Everything that a cache holds, as one immutable value. Replacing it is the only way to change a cache."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfold.cache.history import History
from kvfold.errors import InvalidInput
from kvfold.pages import Counts, held_bytes

Mask = NDArray[np.bool_]


class State(NamedTuple):
    layers: tuple[History | None, ...]
    seen: int = 0  # columns of the input so far, padding included
    rows: int = 0
    padding: Mask | None = None  # [rows, columns up to the last pad]: True at real tokens

    @property
    def histories(self) -> list[History]:
        return [layer for layer in self.layers if layer is not None]

    @property
    def nbytes(self) -> int:
        pages = held_bytes(table for history in self.histories for table in history.tables())
        return pages + (0 if self.padding is None else self.padding.nbytes)

    def mask(self) -> Mask:
        """[rows, seen]: True at real tokens."""
        mask = np.ones((self.rows, self.seen), np.bool_)
        if self.padding is not None:
            mask[:, : self.padding.shape[1]] = self.padding
        return mask

    def real_tokens(self) -> Counts:
        """[rows]"""
        tokens: Counts = np.full(self.rows, self.seen)
        return tokens if self.padding is None else tokens - (~self.padding).sum(1)

    def repeats_for(self, rows: int) -> int:
        """generate() repeats its inputs for beams and samples, but not a warm cache."""
        if rows % self.rows:
            raise InvalidInput(f"The cache holds {self.rows} rows and the input has {rows}. Use a new cache.")
        return rows // self.rows

    def cleared(self) -> "State":
        return State((None,) * len(self.layers))

    def fork(self) -> "State":
        return self._replace(layers=tuple(None if layer is None else layer.fork() for layer in self.layers))

    def select_rows(self, rows: Counts) -> "State":
        layers = tuple(None if layer is None else layer.select_rows(rows) for layer in self.layers)
        return State(layers, self.seen, len(rows), None if self.padding is None else padding_of(self.padding[rows]))

    def crop(self, columns: int) -> "State":
        """Without the last `columns`, and without what was kept only to make that possible."""
        seen = self.seen - columns
        if seen == 0:
            return self.cleared()
        mask = self.mask()
        counts = mask[:, seen:].sum(1)
        layers = tuple(
            None if layer is None else (layer.drop_last(counts) if columns else layer).trim() for layer in self.layers
        )
        return State(layers, seen, self.rows, padding_of(mask[:, :seen]))


def padding_of(mask: Mask) -> Mask | None:
    padded = np.flatnonzero(~mask.all(0))
    return mask[:, : padded[-1] + 1].copy() if len(padded) else None
