"""The recurrent layers' part of a step. They run in pieces, each of which ends where a snapshot is due."""

from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from kvfold.cache.recurrent import LayerState, Recurrent, Snapshot
from kvfold.cache.sequence import TOKEN_BYTES
from kvfold.errors import UnsupportedModel
from kvfold.runtime.feed import Feed

_NO_STATE = Recurrent(Snapshot(0, {}))
_as_state = partial(tuple.__new__, LayerState)  # runs no Python code, which a step would pay for in each layer

Stretch = tuple[int, int, int, int, int, int]


class Piece(NamedTuple):
    """Equally many tokens of several rows, which run as one batch."""

    length: int
    drafts: int  # how many of the last may be rejected, so that the states before them are wanted too
    firsts: list[int]  # of each row's tokens, among those of the step
    sources: list[Snapshot]
    results: list[dict[int, LayerState]]  # for the layers to fill: after the last token, the one before it, and so on

    def state(self, layer: int) -> LayerState | None:
        """Before the piece. None is all zeros."""
        sources, layers = self.sources, self.sources[0].layers
        if all(source.layers is layers for source in sources):
            state, rows = layers.get(layer), [source.row for source in sources]
            if state is None or rows == list(range(len(state.matrix))):
                return state
            return LayerState(state.convolution[rows], state.matrix[rows])
        rows_of = [source.layers[layer].row(source.row) if source.layers else None for source in sources]
        if (some := next(filter(None, rows_of), None)) is None:
            return None
        zeros = LayerState(*map(torch.zeros_like, some))
        return LayerState(*map(torch.cat, zip(*(row or zeros for row in rows_of), strict=True)))

    def record(self, layer: int, inputs: Tensor, matrices: list[Tensor]) -> None:
        """`inputs` are the convolution's, with those before the piece. `matrices` follow each of the last tokens."""
        context = inputs.shape[1] - self.length
        for back, layers in enumerate(self.results):
            stop = inputs.shape[1] - back
            layers[layer] = LayerState(inputs[:, stop - context : stop].detach().clone(), matrices[-1 - back].detach())


class RecurrentStep:
    def __init__(self, feeds: list[Feed]) -> None:
        self._layers, self._states = feeds[0].sequence.settings.model.recurrent, []
        self._pieces: dict[tuple[int, int, int], Piece] = {}
        self._rows: list[list[tuple[Piece, int]]] = []  # each row's pieces, and its place in them
        first = 0
        for feed in feeds:
            self._rows.append([])
            self._states.append(self._plan_row(feed, first))
            first += len(feed.ids) // TOKEN_BYTES
        self.pieces = [self._pieces[key] for key in sorted(self._pieces)]

    def commit(self) -> list[Recurrent]:
        for piece in self.pieces:
            if missing := self._layers.keys() - piece.results[0].keys():
                raise UnsupportedModel(f"Layer {min(missing)} did not go through the cache. Use a stock cache.")
        return self._states

    def states(self, layers: list[int], like: Tensor) -> tuple[list[list[Tensor]], list[list[Stretch]]]:
        """Makes room for these layers' new states, and returns `Inputs.states` and `Inputs.stretches` for a program."""
        shapes, sets = [self._layers[layer] for layer in layers], list[list[Tensor]]()
        numbers: dict[int, int] = {}

        def number(states: dict[int, LayerState]) -> int:
            if states and id(states) not in numbers:
                numbers[id(states)] = len(sets)
                sets.append([*map(Tensor.contiguous, chain.from_iterable(map(states.__getitem__, layers)))])
            return numbers.get(id(states), -1)

        for piece in self.pieces:
            rows = len(piece.firsts)
            for result in piece.results:
                inputs = [like.new_empty(rows, *shape.convolution) for shape in shapes]
                matrices = [like.new_empty(rows, *shape.matrix, dtype=torch.float32) for shape in shapes]
                result.update(zip(layers, map(_as_state, zip(inputs, matrices, strict=True)), strict=True))
        stretches: list[list[Stretch]] = []
        for places in self._rows:
            stretches.append([])
            for piece, row in places:
                first, count, source = piece.firsts[row], piece.length + 1 - len(piece.results), piece.sources[row]
                before = number(source.layers), source.row
                for result in reversed(piece.results):
                    after = number(result), row
                    stretches[-1].append((first, count, *before, *after))
                    first, count, before = first + count, 1, after
        return sets, stretches

    def _plan_row(self, feed: Feed, first: int) -> Recurrent:
        before, rule, ticks = feed.sequence.recurrent or _NO_STATE, feed.sequence.settings.snapshots, feed.ticks
        now, most = before.now, feed.drafting.most
        start, end = now.mark, now.mark + (len(feed.ids) // TOKEN_BYTES if ticks is None else len(ticks))
        stride = rule.stride(feed.peers, end)
        stops = [*range(start + stride - start % stride, end, stride), end]
        if most and ticks is not None:  # a layer gives the states after tokens, and not after ticks
            stops = sorted({*stops, *range(max(end - most, start + 1), end)})
        regular = [snapshot for snapshot in before.regular if snapshot.mark % stride == 0]
        passed = list(before.drafts)
        for turn, stop in enumerate(stops):
            length = stop - now.mark if ticks is None else int(ticks[now.mark - start : stop - start].sum())
            passed.append(now)
            if length:
                drafts = max((most or 0) - (end - stop), 0) if ticks is None else 0
                if (piece := self._pieces.get((turn, length, drafts))) is None:
                    results: list[dict[int, LayerState]] = [{} for _ in range(min(drafts + 1, length))]
                    piece = self._pieces[turn, length, drafts] = Piece(length, drafts, [], [], results)
                self._rows[-1].append((piece, len(piece.firsts)))
                piece.firsts.append(first)
                piece.sources.append(now)
                now, *earlier = [
                    Snapshot(stop - back, x, len(piece.firsts) - 1) for back, x in enumerate(piece.results)
                ]
                first, passed = first + length, passed + earlier[::-1]
            else:
                now = now._replace(mark=stop)
            if stop % stride == 0 and stop > start:
                regular.append(now)
        at_turn = (
            (now,)
            if feed.chunk and feed.chunk.is_last
            else (before.now,)
            if start and feed.starts_turn
            else before.turn
        )
        kept = () if most is None else tuple(x for x in passed if x.mark >= max(end - max(most, 1), 1))
        return Recurrent(now, tuple(regular), at_turn if at_turn and rule.capacity(feed.peers) else (), kept)
