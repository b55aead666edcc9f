"""Turns spans and slots into the flat arrays that the kernels read, and checks that they stay inside their pages."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfold.backends.base import Counts, Slots, Span
from kvfold.backends.ranges import NO_WINDOW, require
from kvfold.backends.triton.variants import Kind

# The fields of a record. `TABLE`, `CHANNELS`, `CENTRES` and `FP8_SCALES` are addresses on the device.
TABLE, CHANNELS = range(2)
START, STOP, BEFORE, TOTAL, READ_FIELDS = range(2, 7)  # `BEFORE` and `TOTAL` count the stream's tokens
STORED, FIRST, COUNT, CENTRES, FP8_SCALES, WRITE_FIELDS = range(2, 8)


class Part(NamedTuple):
    """Some streams of a call. Its arrays cover so many `layers`, of which the call takes those at `places`."""

    streams: slice
    spans: Sequence[Span] = ()
    slots: Sequence[Slots] = ()
    first_token: Any = 0  # what the slots' `start` counts from
    layers: int = 1
    places: slice | list[int] = slice(None)

    def pick(self, x: Counts) -> Counts:
        return x.reshape(self.layers, -1)[self.places]


class Records(NamedTuple):
    """A run is one span, or one set of slots, of each stream. A stream that lacks a run has zeros there."""

    array: Counts  # [layers, runs, streams, fields]
    runs: dict[Kind, range]  # those of larger pages first


def arrays_of(spans: Sequence[Span], slots: Sequence[Slots]) -> Iterator[tuple[Any, NDArray[Any], bool]]:
    """What has to be on the device, as `make_resident` takes it."""
    for span in spans:
        yield span.memory, span.table, True
        if span.channels is not None:
            yield span.memory, span.channels, False
    for each in slots:
        yield each.memory, each.table, True
        yield from ((each.memory, x, False) for x in (each.channels, each.centres, each.fp8_scales) if x is not None)


def read_records(parts: list[Part], layers: int, fresh_firsts: Counts, fresh_counts: Counts) -> Records:
    """The last run is the fresh tokens. It has the place of each stream's first one for a table."""
    kinds = [[Kind(span.memory.layout, span.channels is not None) for span in part.spans] for part in parts]
    runs, placed = _place_runs(kinds)
    array = np.zeros((layers, sum(map(len, runs.values())) + 1, len(fresh_counts), READ_FIELDS), np.int64)
    room = np.zeros(array.shape[:3], np.int64)
    for part, places in zip(parts, placed, strict=True):
        before: Any = 0
        for span, run in zip(part.spans, places, strict=True):
            record, resident = array[:, run, part.streams], span.memory.resident  # type: ignore[attr-defined]
            table, stops = resident[id(span.table)], part.pick(span.stops)
            record[..., TABLE], record[..., STOP], record[..., BEFORE] = part.pick(table.rows), stops, before
            room[:, run, part.streams], before = part.pick(table.room), before + stops
            if span.starts is not None:
                record[..., START], before = part.pick(span.starts), before - part.pick(span.starts)
            if span.channels is not None:
                record[..., CHANNELS] = part.pick(resident[id(span.channels)].rows)
        array[:, -1, part.streams, BEFORE] = before
    starts, stops = array[..., START], array[..., STOP]
    require(not ((stops > room) & (starts < stops)).any(), "a page id is not in the pool")
    array[:, -1, :, TABLE], array[:, -1, :, STOP] = fresh_firsts, fresh_counts
    array[..., TOTAL] = (totals := array[:, -1:, :, BEFORE] + fresh_counts)
    require(totals.max(initial=0) < NO_WINDOW, "there are too many tokens")
    return Records(array, runs)


def write_records(parts: list[Part], layers: int, streams: int) -> Records:
    runs, placed = _place_runs([[_written_kind(slots) for slots in part.slots] for part in parts])
    array = np.zeros((layers, sum(map(len, runs.values())), streams, WRITE_FIELDS), np.int64)
    room = np.zeros(array.shape[:3], np.int64)
    for part, places in zip(parts, placed, strict=True):
        for slots, run in zip(part.slots, places, strict=True):
            record, resident = array[:, run, part.streams], slots.memory.resident  # type: ignore[attr-defined]
            table = resident[id(slots.table)]
            record[..., TABLE], room[:, run, part.streams] = part.pick(table.rows), part.pick(table.room)
            record[..., STORED], record[..., COUNT] = part.pick(slots.stored), slots.stop - slots.start
            record[..., FIRST] = part.first_token + slots.start
            for field, x in ((CHANNELS, slots.channels), (CENTRES, slots.centres), (FP8_SCALES, slots.fp8_scales)):
                if x is not None:
                    record[..., field] = part.pick(resident[id(x)].rows)
    counts = array[..., COUNT]
    require(not ((array[..., STORED] + counts > room) & (counts > 0)).any(), "a page id is not in the pool")
    return Records(array, runs)


def _written_kind(slots: Slots) -> Kind:
    layout = slots.memory.layout
    is_fixed = slots.fp8_scales is not None and (layout.keys.codec.is_fp8 or layout.values.codec.is_fp8)
    return Kind(layout, slots.channels is not None, slots.centres is not None, is_fixed)


def _place_runs(kinds: list[list[Kind]]) -> tuple[dict[Kind, range], list[list[int]]]:
    """The runs of each kind, and the run of each of a part's entries."""
    distinct, most = dict.fromkeys(map(tuple, kinds)), dict[Kind, int]()
    for own in distinct:
        most |= {kind: max(most.get(kind, 0), own.count(kind)) for kind in own}
    runs, first = {}, 0
    for kind in sorted(most, key=lambda kind: -kind.layout.page_tokens):
        runs[kind], first = range(first, first + most[kind]), first + most[kind]
    placed = {own: [runs[kind][own[:i].count(kind)] for i, kind in enumerate(own)] for own in distinct}
    return runs, [placed[tuple(own)] for own in kinds]
