"""A program: a model as a flat list of operations on a few buffers. It is built once, and runs a whole step."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from kvfold.backends import operations as op
from kvfold.backends.base import Softmax
from kvfold.backends.operations import Buffer, Inputs, Interpreter, Operation, Run, Value, values_in
from kvfold.cache.spec import Geometry
from kvfold.models.builder import Builder, Target, Unknown, Weights
from kvfold.models.family import Family
from kvfold.runtime.step import Step

Tables = list[tuple[Tensor, Tensor]]


class Batch(Protocol):
    """A step's tokens, as the model's own code would get them."""

    @property
    def ids(self) -> Tensor | None:
        """With no padding."""

    @property
    def positions(self) -> Tensor: ...

    def packed(self, x: Tensor) -> Tensor:
        """From [rows, columns, width], with no padding and contiguous. Rows that are all alike may stay one."""

    def call(self, target: Target, inputs: list[Tensor], tables: Tables) -> Tensor:
        """Runs a module on [tokens, width] each, which it may change in place."""


class Program:
    def __init__(
        self,
        family: Family,
        decoder: Any,
        head: nn.Module | None,
        weights: Weights,
        windows: Mapping[int, int],
        refused: Mapping[nn.Module, Unknown],
        interpreter: Interpreter,
        dtype: torch.dtype,
    ) -> None:
        """Raises `Unknown` if the decoder's own code is not the family's. Without a plain head it has no logits."""
        p, hidden = _describe(family, decoder, weights, windows, refused)
        self.hidden, self.dtype, self.targets, self._interpreter = hidden, dtype, p.targets, interpreter
        p.mark(hidden)
        body, self.vocabulary = len(p.operations), 0
        try:
            if head is not None:
                logits = family.finish(p, decoder.config, p.product(weights.matrix(head), hidden))
                p.operations.append(op.Emit(logits))
                self.vocabulary = logits.width
        except (Unknown, ValueError):
            pass  # its own code then runs it, as it does under a wrapper
        self._operations = operations = _narrowed(p.operations)
        self._body, self._tables, self._recurrent = body + 1, p.tables, p.recurrent
        self._bound = interpreter.bind(operations, *_place(operations, p.widths), dtype)

        def places(kind: type) -> list[int]:
            return [index for index, operation in enumerate(operations) if type(operation) is kind]

        self._calls, self._attends, self.marks = places(op.Call), places(op.Attend), places(op.Mark)[:-1]
        made = {getattr(operation, "to", None): index for index, operation in enumerate(operations)}
        self.embeddings = {keyword: made[value] for keyword, value in p.embeddings.items()}
        attends, cpu = [operations[index] for index in self._attends], torch.device("cpu")
        self.windows = {x.layer: x.window for x in attends}
        self.geometries = {
            x.layer: Geometry(x.kv_heads, x.keys.width // x.kv_heads, x.values.width // x.kv_heads, dtype, dtype, cpu)
            for x in attends
        }
        self.is_quantised = any(x.matrix.bits for x in operations if type(x) is op.Product)
        self._like = torch.empty(0, dtype=dtype, device=cpu)

    def run(
        self,
        step: Step,
        batch: Batch,
        wanted: Sequence[int] | None,
        has_head: bool = True,
        given: Mapping[int, Tensor] = {},
        at_mark: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """The logits, or else the last hidden states, of the `wanted` among the step's tokens. None is all of them.

        `given` has, by its operation's place, the result of an embedding. `at_mark` may change each marked value.
        """
        tokens, like = step.firsts[-1], self._like
        kept, chosen = ([], None) if wanted is None else _suffixes(step.firsts, wanted)
        output = like.new_empty(sum(kept) if kept else tokens, self.vocabulary if has_head else self.hidden.width)
        tables = [table(like, batch.positions) for table in self._tables]
        packed = [(batch.packed(cos), batch.packed(sin)) for cos, sin in tables]
        prepared = step.prepared[next(iter(self.windows))] if self.windows and step.is_plain else None
        gains = step.settings.key_gains
        states = step.recurrent.states(self._recurrent, like) if step.recurrent and self._recurrent else ([], [])
        inputs = Inputs(
            tokens, step.counts, batch.ids, packed, prepared, gains.arrays if gains else {}, *states, kept, output
        )
        run, place = self._interpreter.start(self._bound, inputs), 0
        stops = {*self._calls, *given, *(() if step.is_plain else self._attends), *(self.marks if at_mark else ())}
        for stop in [*sorted(stops), end := len(self._operations) if has_head else self._body]:
            while place < stop:
                place = run.advance(place, stop)
            if stop == end:
                break
            operation, place = self._operations[stop], stop + 1
            if stop in given:
                run.write(operation.to, given[stop])
            elif type(operation) is op.Attend:
                self._attend(run, step, operation, kept)
            elif at_mark and type(operation) is op.Mark:
                run.write(operation.x, at_mark(self._read(run, operation.x, run.rows)))
            else:
                values = [self._read(run, x, tokens) for x in operation.inputs]
                result = batch.call(self.targets[operation.target], values, tables)
                for value, tensor in zip((*operation.inputs, operation.to), (*values, result), strict=True):
                    run.write(value, tensor.reshape(tokens, value.width).contiguous())
        step.written.update(self.windows)
        if not has_head:
            run.read(self.hidden, output)
        return output if chosen is None else output[chosen]

    def _read(self, run: Run, value: Value, rows: int) -> Tensor:
        run.read(value, tensor := self._like.new_empty(rows, value.width))
        return tensor

    def _attend(self, run: Run, step: Step, x: op.Attend, kept: list[int]) -> None:
        """For a step whose policies, or whose fitted latents, have to see the queries."""
        tokens = step.firsts[-1]
        queries, keys, values = (
            self._read(run, value, rows).view(1, rows, heads, value.width // heads).transpose(1, 2)
            for value, rows, heads in (
                (x.queries, run.rows, x.heads),
                (x.keys, tokens, x.kv_heads),
                (x.values, tokens, x.kv_heads),
            )
        )
        if run.rows:
            sinks = None if x.sinks is None else x.sinks.detach().float()
            softmax = Softmax(x.kv_heads, x.is_latent, x.scale, x.softcap, x.window, sinks)
            output = step.attend(x.layer, queries, keys, values, softmax, None if run.rows == tokens else kept)
            run.write(x.to, output.contiguous())


def _describe(
    family: Family, decoder: Any, weights: Weights, windows: Mapping[int, int], refused: Mapping[nn.Module, Unknown]
) -> tuple[Builder, Value]:
    p = Builder(weights, windows, refused)
    p.norm_offset = family.norm_offset
    hidden = family.decoder(p, decoder)
    # Modules that hand each other keys cannot be some native and some called.
    called = {part: target for target in p.targets for part in target.module.modules()}
    first = next((called[x] for x in p.entangled if x in called), None)
    if first and (others := [x for x in p.entangled if x not in called]):
        return _describe(
            family, decoder, weights, windows, {**refused, **dict.fromkeys(others, Unknown(*first.unknown))}
        )
    return p, hidden


def _narrowed(operations: list[Operation]) -> list[Operation]:
    """After the last operation that keeps state or calls a module, only the wanted tokens need go on."""
    keeps_state = (op.Embed, op.Convolve, op.Delta, op.Call)
    split = 1 + max(n for n, x in enumerate(operations) if isinstance(x, keeps_state) or getattr(x, "appends", False))
    made = {x.to.number: x.to for x in operations[:split] if hasattr(x, "to")}
    read = (y for x in operations[split:] for y in ([x.queries] if type(x) is op.Attend else values_in(x)))
    live = tuple({x.number: made[x.number] for x in read if x.number in made}.values())
    return [*operations[:split], op.Narrow(live), *operations[split:]]


def _place(operations: list[Operation], widths: list[int]) -> tuple[list[int], list[Buffer]]:
    """A buffer for each value. One that is no longer read is used again."""
    uses, tiles = defaultdict(list), list(accumulate(isinstance(x, op.STEP_OPERATIONS) for x in operations))
    for index, operation in enumerate(operations):
        for value in values_in(operation):
            uses[value.number].append(index)
    homes, buffers, free = [0] * len(widths), list[Buffer](), defaultdict[Buffer, list[int]](list)
    for index, operation in enumerate(operations):
        if to := getattr(operation, "to", None):
            is_local = not isinstance(operation, op.STEP_OPERATIONS) and tiles[index] == tiles[uses[to.number][-1]]
            if not free[wanted := Buffer(to.width, is_local)]:
                free[wanted].append(len(buffers))
                buffers.append(wanted)
            homes[to.number] = free[wanted].pop()
        for number in {x.number for x in values_in(operation) if uses[x.number][-1] == index}:
            free[buffers[homes[number]]].append(homes[number])
    return homes, buffers


def _suffixes(firsts: list[int], wanted: Sequence[int]) -> tuple[list[int], list[int] | None]:
    """How many of each row's last tokens cover the wanted ones, and which of those they are, unless they are all."""
    if len(wanted) == firsts[-1] and list(wanted) == list(range(len(wanted))):
        return [], None
    ends, places = np.array(firsts[1:]), np.asarray(wanted, np.int64) % firsts[-1]
    rows, kept = np.searchsorted(ends, places, "right"), np.zeros(len(ends), np.int64)
    np.maximum.at(kept, rows, from_end := ends[rows] - places)
    chosen = (kept.cumsum()[rows] - from_end).tolist()
    return kept.tolist(), None if chosen == list(range(kept.sum())) else chosen
