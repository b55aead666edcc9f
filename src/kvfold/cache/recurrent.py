"""A sequence's state in the delta-rule layers, and the snapshots that let it go back."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from kvfold.checks import whole_number
from kvfold.errors import InvalidInput
from kvfold.sizes import parse_size

_DEFAULT_SNAPSHOT_BYTES = 8 << 20


class LayerState(NamedTuple):
    """Never written to. Rows that ran together share one, so that a batch is not copied at each step."""

    convolution: Tensor  # [rows, kernel - 1, channels]: the last inputs
    matrix: Tensor  # [rows, heads, Dk, Dv] float32

    def row(self, index: int) -> "LayerState":
        return LayerState(self.convolution[index : index + 1], self.matrix[index : index + 1])


class Snapshot(NamedTuple):
    mark: int  # where it was taken: the sequence's length, unless the steps gave other marks
    layers: dict[int, LayerState]  # empty before the first token
    row: int = 0

    @property
    def is_shared(self) -> bool:
        """Whether its tensors hold other rows too."""
        return any(len(state.matrix) != 1 for state in self.layers.values())

    def alone(self) -> "Snapshot":
        """In tensors of its own."""
        if not self.is_shared:
            return self
        copies = {layer: LayerState(*(x.clone() for x in state.row(self.row))) for layer, state in self.layers.items()}
        return Snapshot(self.mark, copies)


class Recurrent(NamedTuple):
    now: Snapshot
    regular: tuple[Snapshot, ...] = ()  # at multiples of a stride
    turn: tuple[Snapshot, ...] = ()  # at most one: where the latest prompt began, or a prefill ended
    drafts: tuple[Snapshot, ...] = ()  # one for each token that assisted decoding may yet reject

    @property
    def snapshots(self) -> dict[int, Snapshot]:
        """By mark. The kinds overlap."""
        return {snapshot.mark: snapshot for snapshot in (*self.drafts, *self.turn, *self.regular, self.now)}

    def tensors(self) -> Iterator[Tensor]:
        # The engine counts these at each step, and a generator would cost a Python call for each.
        return chain.from_iterable([state for x in self.snapshots.values() for state in x.layers.values()])

    def alone(self) -> "Recurrent":
        """For a sequence that outlives its batch."""
        own = {mark: snapshot.alone() for mark, snapshot in self.snapshots.items()}
        kinds = (tuple(own[x.mark] for x in kind) for kind in (self.regular, self.turn, self.drafts))
        return Recurrent(own[self.now.mark], *kinds)

    def mark_before(self, most: int) -> int:
        return max((mark for mark in self.snapshots if mark <= most), default=0)

    def rewind(self, mark: int) -> "Recurrent":
        if (target := self.snapshots.get(mark) if mark else Snapshot(0, {})) is None:
            raise InvalidInput(
                f"The recurrent state cannot go back to {mark:,} tokens: the last snapshot before that is at "
                f"{self.mark_before(mark):,}. Crop to there, fork beforehand, or raise snapshot_bytes and lower "
                "snapshot_interval."
            )
        regular, turn = (tuple(x for x in kind if x.mark <= mark) for kind in (self.regular, self.turn))
        return Recurrent(target, regular, turn)


@dataclass(frozen=True)
class SnapshotRule:
    interval: int
    budget: int | None  # None is 8 MiB, or one snapshot if that is more
    row_bytes: int  # of one snapshot, over all layers

    @staticmethod
    def of(interval: int, budget: int | str | None, row_bytes: int) -> "SnapshotRule":
        budget = None if budget is None else parse_size(budget, "snapshot_bytes")
        return SnapshotRule(whole_number("snapshot_interval", interval, 1), budget, row_bytes)

    def capacity(self, rows: int) -> int:
        size = max(rows * self.row_bytes, 1)
        return max(_DEFAULT_SNAPSHOT_BYTES // size, 1) if self.budget is None else self.budget // size

    def stride(self, rows: int, seen: int) -> int:
        """The interval, doubled until the snapshots fit beside the one for the latest turn."""
        stride, room = self.interval, max(self.capacity(rows) - 1, 0)
        while seen // stride > room:
            stride *= 2
        return stride
