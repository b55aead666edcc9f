"""Runs a step's plan on the device: one upload for all rows and layers, and three launches for each layer."""

from collections.abc import Hashable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvfold.backends.base import Asking, Plan, RowPlan, Slots, tokens_of
from kvfold.backends.memory import upload
from kvfold.backends.ranges import require
from kvfold.backends.triton.calls import Appending, Askers, Attending
from kvfold.backends.triton.memory import make_resident
from kvfold.backends.triton.records import Part, Records, arrays_of, read_records, write_records


class _Family(NamedTuple):
    """Layers that each row stores together. Their records start at these words of the plan."""

    layers: tuple[int, ...]
    heads: int
    reads: Records
    writes: Records
    reads_at: int
    writes_at: int


class TritonStep:
    """The plan is one array of int64: each row's queries, each row's count of clipped values, and the records."""

    def __init__(self, plan: Plan, device: torch.device, processors: int) -> None:
        self._device, self._processors, self._counts = device, processors, plan.counts
        self._askers, self._rows = Askers.packed(plan.counts), [row for row in plan.rows if plan.counts[row.row]]
        make_resident(x for row in self._rows for x in arrays_of(row.spans, row.slots))
        self._words = [self._askers.array(), np.zeros(len(plan.counts), np.int64)]
        self._families: list[_Family] = []
        self._places: dict[int, tuple[int, int]] = {}  # each layer's family, and its place there
        groups, alike = {row.layers for row in self._rows if row.spans or row.slots}, dict[Hashable, list[int]]()
        for layer in sorted({layer for group in groups for layer in group}):
            alike.setdefault(tuple([layer in group for group in groups]), []).append(layer)
        for layers in alike.values():
            self._add_family(tuple(layers))
        # A step that chooses centres does so as each layer comes.
        self._unset = [
            (row, x) for row in self._rows for x in row.slots if x.centres is not None and x.stored.min() <= 0
        ]
        self._plan: Tensor | None = None
        self._is_fixed = False
        self._calls: dict[Hashable, Any] = {}

    @property
    def structure(self) -> Hashable:
        """Two steps of one token a row that agree in this make the same launches, once they are fixed."""
        families = [(x.layers, x.heads, *x.reads.runs.items(), None, *x.writes.runs.items()) for x in self._families]
        return len(self._counts), *families

    def fix(self, buffer: Tensor | None) -> Tensor:
        """Puts the plan in the buffer that this gave for an earlier step of the same structure, or in a new one."""
        words = np.concatenate(self._words)
        self._plan, self._is_fixed = upload(words, self._device, buffer), True
        return self._plan

    def run(self, layer: int, keys: Tensor, values: Tensor, append: bool, asking: Asking | None = None) -> None:
        if not self._rows:
            return
        if layer not in self._places:  # it has no pages, so only its tensors tell its heads
            self._add_family((layer,), keys.shape[1])
            self._plan = self._plan if self._plan is None else self._extended(self._plan)
        index, place = self._places[layer]
        family = self._families[index]
        if asking is not None and (family.reads.runs or not self._attend_by_flash(keys, values, asking)):
            queries, output, counts, softmax = asking
            options = softmax.latent, softmax.window, tuple(counts or ())
            key = index, queries.shape, queries.dtype, keys.shape, keys.dtype, values.shape, values.dtype, options
            if (found := self._calls.get(key)) is None:
                found = self._calls[key] = self._attending(family, keys, values, asking)
            plan, (attending, askers), (batch, token, head, channel) = self._sent(), found, output.stride()
            at = family.reads_at + place * (family.reads.array.size // len(family.layers))
            attending.attend(plan, at, askers, queries, keys, values, output, (batch, head, token, channel), softmax)
        if append and family.writes.runs:
            if (appending := self._calls.get(shapes := (index, keys.shape, values.shape))) is None:
                self._check(family, keys, values)
                appending = self._calls[shapes] = Appending(family.writes, keys, values)
            for row, slots in self._unset:
                _send_centres(row, slots, layer)
            at = family.writes_at + place * (family.writes.array.size // len(family.layers))
            appending(self._sent(), at, 2 * len(self._counts), keys, values)

    def clipped(self) -> list[Any]:
        """With fixed FP8 scales the counts are tensors, because reading them would wait for the device."""
        rows = len(self._counts)
        if self._plan is None or not any(kind.has_fp8_scales for x in self._families for kind in x.writes.runs):
            return [0] * rows
        return list(self._plan[2 * rows : 3 * rows].clone())

    def _sent(self) -> Tensor:
        if self._plan is None:
            self._plan = upload(np.concatenate(self._words), self._device)
        return self._plan

    def _extended(self, plan: Tensor) -> Tensor:
        return torch.cat([plan, upload(np.concatenate(self._words)[len(plan) :], self._device)])

    def _add_family(self, layers: tuple[int, ...], heads: int = 0) -> None:
        parts, firsts = [], self._askers.firsts
        for row in self._rows:
            if layers[0] in row.layers and (some := row.spans or row.slots):
                heads = len(some[0].table) // len(row.layers)
                places = slice(None) if row.layers == layers else [row.layers.index(layer) for layer in layers]
                streams = slice(row.row * heads, (row.row + 1) * heads)
                parts.append(Part(streams, row.spans, row.slots, firsts[row.row], len(row.layers), places))
        reads = read_records(parts, len(layers), np.repeat(firsts, heads), np.repeat(self._counts, heads))
        writes, at = write_records(parts, len(layers), len(firsts) * heads), sum(map(len, self._words))
        self._places |= {layer: (len(self._families), place) for place, layer in enumerate(layers)}
        self._families.append(_Family(layers, heads, reads, writes, at, at + reads.array.size))
        self._words += reads.array.ravel(), writes.array.ravel()

    def _attending(self, family: _Family, keys: Tensor, values: Tensor, asking: Asking) -> tuple[Attending, Tensor]:
        queries, output, counts, softmax = asking
        self._check(family, keys, values)
        askers, on_device = self._askers, self._sent()
        if counts and counts != self._counts:
            on_device = upload((askers := Askers.packed(counts)).array(), self._device)
        batch, heads, tokens, width = queries.shape
        require(
            (batch * tokens, heads % family.heads, width, output.shape, queries.device)
            == (
                sum(askers.counts),
                0,
                keys.shape[3] + softmax.latent * values.shape[3],
                (batch, tokens, heads, values.shape[3]),
                self._device,
            ),
            "the queries do not match the keys",
        )
        options = values.shape[3], softmax, self._processors, self._is_fixed
        return Attending(family.reads, askers, queries, (keys, values), *options), on_device

    def _check(self, family: _Family, keys: Tensor, values: Tensor) -> None:
        batch, heads, tokens, width = keys.shape
        require(keys.device == values.device == self._device, "the tokens are not on the pool's device")
        is_planned = (batch * tokens, heads) == (sum(self._counts), family.heads) and values.shape[:3] == keys.shape[:3]
        require(is_planned, "the tokens are not those of the plan")
        for layout, is_pruned, *_ in (*family.reads.runs, *family.writes.runs):
            fits = layout.keys.width == width or (is_pruned and layout.keys.width < width)
            require(fits and layout.values.width == values.shape[3], "the head size differs from the pool's")

    def _attend_by_flash(self, keys: Tensor, values: Tensor, asking: Asking) -> bool:
        """For rows with no history. Returns False, having done nothing, where the flash kernel does not apply."""
        queries, output, counts, softmax = asking
        is_plain = not (softmax.latent or softmax.softcap or 0 < softmax.window < max(self._counts))
        if not is_plain or softmax.sinks is not None or (counts or self._counts) != self._counts:
            return False
        if not _has_flash(queries, keys, values):
            return False
        first = 0
        with torch.autocast(self._device.type, enabled=False):
            for count, alike in groupby(filter(None, self._counts)):
                place = first, count, len(list(alike))
                q, k, v = (tokens_of(x, *place) for x in (queries, keys, values))
                result = scaled_dot_product_attention(q, k, v, is_causal=True, scale=softmax.scale, enable_gqa=True)
                tokens_of(output.transpose(1, 2), *place).copy_(result)
                first += count * place[2]
        return True


def _has_flash(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Without it, SDPA may form all the logits at once."""
    if not queries.dtype == keys.dtype == values.dtype or keys.shape[3] != values.shape[3]:
        return False
    if queries.is_cpu:
        return queries.stride(3) == keys.stride(3) == values.stride(3) == 1
    cuda: Any = torch.backends.cuda
    return bool(cuda.can_use_flash_attention(cuda.SDPAParams(queries, keys, values, None, 0.0, False, True)))


def _send_centres(row: RowPlan, slots: Slots, layer: int) -> None:
    if layer in row.layers and slots.centres is not None:
        place, resident = row.layers.index(layer), slots.memory.resident  # type: ignore[attr-defined]
        own = slots.centres.reshape(len(row.layers), -1)[place].view(np.uint8)
        upload(own, slots.memory.device, resident[id(slots.centres)].data.view(len(row.layers), -1)[place])
