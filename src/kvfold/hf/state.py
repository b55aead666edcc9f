"""Everything that a cache holds, as one immutable value. Replacing it is the only way to change a cache."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvfold.cache.compression import Observation
from kvfold.cache.history import History
from kvfold.cache.ragged import Mask
from kvfold.errors import InvalidInput
from kvfold.hf.recurrent import Recurrent
from kvfold.pages import Counts, held_bytes

Layer = History | Recurrent | None


class Pending(NamedTuple):
    """A pass that the policies have yet to act on. Drafted tokens wait like this until a crop commits them."""

    counts: Counts  # [rows]: its real tokens
    prompted: Mask  # [rows]
    final: bool
    observations: Mapping[int, Observation]  # those that are not recorded yet
    replay: list[list[int]] | None  # for KVzip: each row's last tokens
    may_prune: bool = True

    def without_last(self, removed: Counts) -> "Pending":
        replay = self.replay and [ids[: max(len(ids) - cut, 0)] for ids, cut in zip(self.replay, removed, strict=True)]
        return self._replace(counts=np.maximum(self.counts - removed, 0), replay=replay)


class State(NamedTuple):
    layers: tuple[Layer, ...]
    seen: int = 0  # columns of the input so far, padding included
    rows: int = 0
    padding: Mask | None = None  # [rows, columns up to the last pad]: True at real tokens
    pending: Pending | None = None
    uncommitted: int = 0  # columns drafted since the last crop
    reused: int = 0  # columns that came from a prefix store
    digest: Tensor | None = None  # [rows], of the tokens seen; unknown after a crop, a load or embeddings

    @property
    def histories(self) -> list[History]:
        return [layer for layer in self.layers if isinstance(layer, History)]

    @property
    def recurrents(self) -> list[Recurrent]:
        return [layer for layer in self.layers if isinstance(layer, Recurrent)]

    @property
    def unpaged_bytes(self) -> int:
        observations = self.pending.observations.values() if self.pending else ()
        return (
            sum(history.record_bytes for history in self.histories)
            + sum(recurrent.nbytes for recurrent in self.recurrents)
            + sum(observation.queries.nbytes for observation in observations)
            + (0 if self.padding is None else self.padding.nbytes)
        )

    @property
    def nbytes(self) -> int:
        return held_bytes(table for history in self.histories for table in history.tables()) + self.unpaged_bytes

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

    def with_layers(self, changed: Mapping[int, Layer]) -> "State":
        return self._replace(layers=tuple(changed.get(index, layer) for index, layer in enumerate(self.layers)))

    def fork(self) -> "State":
        return self._replace(layers=tuple(x.fork() if isinstance(x, History) else x for x in self.layers))

    def select_rows(self, rows: Counts) -> "State":
        """Nothing may be pending."""
        layers = tuple(None if layer is None else layer.select_rows(rows) for layer in self.layers)
        padding = None if self.padding is None else padding_of(self.padding[rows])
        digest = None if self.digest is None else self.digest[rows.tolist()]
        return self._replace(layers=layers, rows=len(rows), padding=padding, digest=digest)

    def crop(self, columns: int) -> "State":
        """Without the last `columns`, and without what was kept only to make that possible."""
        seen = self.seen - columns
        if seen == 0:
            return self.cleared()
        mask = self.mask()
        counts = mask[:, seen:].sum(1)

        def cropped(layer: Layer) -> Layer:
            if isinstance(layer, History):
                return (layer.drop_last(counts) if columns else layer).trim()
            return layer and layer.rewind(seen)

        layers, pending = tuple(map(cropped, self.layers)), self.pending and self.pending.without_last(counts)
        digest = None if columns else self.digest
        return State(layers, seen, self.rows, padding_of(mask[:, :seen]), pending, 0, min(self.reused, seen), digest)


def padding_of(mask: Mask) -> Mask | None:
    padded = np.flatnonzero(~mask.all(0))
    return mask[:, : padded[-1] + 1].copy() if len(padded) else None
