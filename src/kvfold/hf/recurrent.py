"""A delta-rule layer's state, and the snapshots that let it go back."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvfold.checks import whole_number
from kvfold.errors import InvalidInput
from kvfold.pages import Counts

_DEFAULT_SNAPSHOT_BYTES = 8 << 20


class Snapshot(NamedTuple):
    """The state after `seen` columns. Its tensors are never written to."""

    seen: int
    convolution: Tensor  # [rows, kernel - 1, channels]: the last inputs
    state: Tensor  # [rows, heads, Dk, Dv] float32
    rows: Counts | None = None  # which of those rows, so that reordering beams copies no snapshot

    def select_rows(self, rows: Counts) -> "Snapshot":
        return self._replace(rows=rows if self.rows is None else self.rows[rows])

    def resolved(self) -> "Snapshot":
        if self.rows is None:
            return self
        rows = torch.from_numpy(self.rows).to(self.state.device)
        return Snapshot(self.seen, self.convolution[rows], self.state[rows])


class Recurrent(NamedTuple):
    now: Snapshot
    regular: tuple[Snapshot, ...] = ()  # at multiples of a stride
    turn: tuple[Snapshot, ...] = ()  # at most one: where the latest prompt began, or a prefill ended
    drafts: tuple[Snapshot, ...] = ()  # one for each token that assisted decoding may yet reject

    @property
    def snapshots(self) -> tuple[Snapshot, ...]:
        return self.now, *self.regular, *self.turn, *self.drafts

    @property
    def nbytes(self) -> int:
        tensors = {id(x): x for snapshot in self.snapshots for x in (snapshot.convolution, snapshot.state)}
        return sum(x.nbytes for x in tensors.values())

    def select_rows(self, rows: Counts) -> "Recurrent":
        kept = (tuple(snapshot.select_rows(rows) for snapshot in kind) for kind in self[1:])
        return Recurrent(self.now.select_rows(rows).resolved(), *kept)

    def rewind(self, seen: int) -> "Recurrent":
        target = next((snapshot for snapshot in self.snapshots if snapshot.seen == seen), None)
        if target is None:
            nearest = max((snapshot.seen for snapshot in self.snapshots if snapshot.seen < seen), default=0)
            raise InvalidInput(
                f"The recurrent state cannot go back to {seen:,} tokens: the last snapshot before that is at "
                f"{nearest:,}. Crop to there, fork beforehand, or raise snapshot_bytes and lower snapshot_interval."
            )
        regular, turn = (tuple(s for s in kind if s.seen <= seen) for kind in (self.regular, self.turn))
        return Recurrent(target.resolved(), regular, turn)


@dataclass(frozen=True)
class SnapshotRule:
    interval: int
    budget: int | None  # None is 8 MiB, or one snapshot if that is more
    row_bytes: int  # of one snapshot, over all layers

    @staticmethod
    def of(interval: int, budget: int | None, row_bytes: int) -> "SnapshotRule":
        budget = None if budget is None else whole_number("snapshot_bytes", budget, 0)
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


class RecurrentPass:
    """Builds the recurrent layers' next state while a forward pass runs them, piece by piece."""

    def __init__(self, rule: SnapshotRule, rows: int, seen: int, tokens: int, drafts: int | None) -> None:
        self.layers: dict[int, Recurrent] = {}
        self._start, self._end, self._drafts = seen, seen + tokens, drafts
        self._stride, self._keeps_turn = rule.stride(rows, self._end), rule.capacity(rows) > 0
        self._stop = self._end
        self._inputs = torch.empty(0), 0

    def begin(self, layer: int, before: Recurrent | None, starts_turn: bool) -> list[slice]:
        """The pieces to run the layer in: each ends where a snapshot is due."""
        if before is not None:
            turn = (before.now,) if starts_turn else before.turn
            regular = tuple(snapshot for snapshot in before.regular if snapshot.seen % self._stride == 0)
            self.layers[layer] = before._replace(regular=regular, turn=turn if self._keeps_turn else ())
        tokens = self._end - self._start
        stops = [*range(self._stride - self._start % self._stride, tokens, self._stride), tokens]
        return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]

    def enter(self, piece: slice) -> None:
        self._stop = self._start + piece.stop

    def states_to_keep(self) -> int:
        """How many of this piece's last tokens may be rejected."""
        return max((self._drafts or 0) - (self._end - self._stop), 0)

    def state(self, layer: int) -> Tensor | None:
        return self.layers[layer].now.state if layer in self.layers else None

    def with_context(self, layer: int, inputs: Tensor, context: int) -> Tensor:
        """The convolution's inputs [rows, tokens, channels], after the `context` that came before them."""
        if layer in self.layers:
            earlier = self.layers[layer].now.convolution
        else:
            earlier = inputs.new_zeros(len(inputs), context, inputs.shape[2])
        self._inputs = torch.cat([earlier, inputs], 1), context
        return self._inputs[0]

    def record(self, layer: int, states: list[Tensor]) -> None:
        """`states` are those after each of the piece's last tokens."""
        inputs, context = self._inputs
        snapshots = []
        for back, state in enumerate(reversed(states)):
            stop = inputs.shape[1] - back
            snapshots.append(
                Snapshot(self._stop - back, inputs[:, stop - context : stop].detach().clone(), state.detach())
            )
        now, before = snapshots[0], self.layers.get(layer)
        regular, turn = (before.regular, before.turn) if before else ((), ())
        drafts: tuple[Snapshot, ...] = ()
        if self._drafts is not None:
            earlier = (*before.drafts, before.now) if before else ()
            drafts = tuple(s for s in (*earlier, *snapshots[:0:-1]) if s.seen >= self._end - max(self._drafts, 1))
        self.layers[layer] = Recurrent(now, (*regular, now) if now.seen % self._stride == 0 else regular, turn, drafts)

    def mark_turn(self) -> None:
        if self._keeps_turn:
            self.layers = {layer: held._replace(turn=(held.now,)) for layer, held in self.layers.items()}
