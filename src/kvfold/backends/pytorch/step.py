"""Runs a step's plan through a backend's `attend` and `append`, with like rows in one call."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import (
    Asking,
    AttentionJob,
    Backend,
    ClusterSpan,
    Ids,
    Plan,
    RowPlan,
    Slots,
    Span,
    Write,
    stack_tables,
    tokens_of,
)
from kvfold.backends.memory import upload


class LayerwiseStep:
    def __init__(self, backend: Backend, plan: Plan) -> None:
        self._backend, self._counts = backend, plan.counts
        self._clipped = [0] * len(plan.counts)
        self._rows: dict[int, list[RowPlan]] = {}
        for row in plan.rows:
            for layer in row.layers if plan.counts[row.row] else ():
                self._rows.setdefault(layer, []).append(row)

    def run(self, layer: int, keys: Tensor, values: Tensor, append: bool, asking: Asking | None = None) -> None:
        counts, heads, jobs = self._counts, keys.shape[1], []
        asked = asking.counts if asking and asking.counts else counts
        firsts, first_queries = [0, *accumulate(counts)], [0, *accumulate(asked)]
        for _, alike in groupby(self._rows.get(layer, ()), lambda x: (counts[x.row], asked[x.row], _shape(x))):
            row = (rows := list(alike))[0].row
            streams = [slice((place := each.layers.index(layer)) * heads, (place + 1) * heads) for each in rows]
            fresh = [tokens_of(x, firsts[row], counts[row], len(rows)) for x in (keys, values)]
            if asking and asked[row]:
                both = asking.queries, asking.output.transpose(1, 2)
                queries, output = (tokens_of(x, first_queries[row], asked[row], len(rows)) for x in both)
                spans = [_joined(parts, streams) for parts in zip(*(each.spans for each in rows), strict=True)]
                clusters = rows[0].clusters and _of_streams(rows[0].clusters, streams[0])
                jobs.append(AttentionJob(queries, output, spans, None, fresh[0], fresh[1], None, clusters))
            for parts in zip(*(each.slots for each in rows), strict=True) if append else ():
                self._clipped[row] += self._append(_joined(parts, streams), fresh[0], fresh[1])
        if asking and jobs:
            self._backend.attend(jobs, asking.softmax)

    def clipped(self) -> Sequence[int]:
        return self._clipped

    def _append(self, slots: Slots, keys: Tensor, values: Tensor) -> int:
        stored = np.maximum(slots.stored, 0)
        firsts = slots.start + stored - slots.stored
        scales = None if slots.fp8_scales is None else np.ascontiguousarray(slots.fp8_scales[: keys.shape[1]].T)
        write = Write(kept_channels(keys, slots.channels), values, firsts, slots.stop - firsts, scales, slots.centres)
        return self._backend.append(slots.memory, slots.table, stored, write)


def kept_channels(keys: Tensor, channels: Ids | None) -> Tensor:
    """Of [rows, heads, tokens, width], by `channels` [streams, narrower width]."""
    if channels is None:
        return keys
    index = upload(channels, keys.device).view(*keys.shape[:2], 1, -1).to(torch.int64)
    return keys.gather(3, index.expand(-1, -1, keys.shape[2], -1))


def _shape(row: RowPlan) -> list[Any]:
    """What the rows of one call have in common. One with clusters has a call of its own."""
    if row.clusters:
        return [row.row]
    return [(span.memory, span.channels is None) for span in row.spans] + [
        (x.memory, x.start, x.stop, x.channels is None, x.centres is None, x.fp8_scales is None or x.fp8_scales.data)
        for x in row.slots
    ]


def _of_streams(clusters: ClusterSpan, streams: slice) -> ClusterSpan:
    clusters.skipped[streams] = 0
    pages, summaries = (_joined([span], [streams]) for span in (clusters.pages, clusters.summaries))
    return ClusterSpan(pages, summaries, clusters.threshold, clusters.skipped[streams])


def _joined(parts: Sequence[Span] | Sequence[Slots], streams: list[slice]) -> Any:
    """One span, or one set of slots, with some streams of each part."""
    arrays = {}
    for name, value in parts[0]._asdict().items():
        if isinstance(value, np.ndarray):
            pieces = [getattr(part, name)[some] for part, some in zip(parts, streams, strict=True)]
            arrays[name] = stack_tables(pieces) if name == "table" else np.concatenate(pieces)
    return parts[0]._replace(**arrays)  # type: ignore[arg-type]
