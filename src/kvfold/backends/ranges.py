"""The slots that a call touches, checked on the host because a GPU kernel cannot refuse anything."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import AttentionJob, Counts, Ids, Softmax, Write
from kvfold.backends.memory import Memory
from kvfold.errors import InvalidInput
from kvfold.formats import PAGE_TOKENS, Layout, codec_for

NO_WINDOW = 2**30  # positions are 32 bits wide in the kernels


class Batch(NamedTuple):
    """Jobs of one shape, with their streams laid end to end. A run is a span, or the fresh tokens after them."""

    jobs: list[AttentionJob]
    queries: Tensor
    first: int  # the place of `queries` among the jobs' own
    counts: Counts  # [streams]: real queries
    starts: Counts  # [runs, streams]
    stops: Counts
    reaches: Counts  # query i sees the slots up to `reaches + i`

    def pieces(self, size: int) -> Iterator["Batch"]:
        """At most `size` queries at a time, which bounds the partial results."""
        if self.queries.shape[2] <= size:
            yield self
            return
        for first in range(0, int(self.counts.max()), size):
            yield self._replace(
                queries=self.queries[:, :, first : first + size],
                first=first,
                counts=np.clip(self.counts - first, 0, size),
                reaches=self.reaches + first,
            )


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidInput(f"The kernels cannot run this call: {problem}.")


def window_of(softmax: Softmax) -> int:
    return min(softmax.window or NO_WINDOW, NO_WINDOW)


def fresh_layout(keys: Tensor, values: Tensor) -> Layout:
    """Pages that would hold these tokens as they are."""
    key_codec, value_codec = (codec_for("exact", x.dtype) for x in (keys, values))
    return Layout.of(key_codec, keys.shape[3], value_codec, values.shape[3], PAGE_TOKENS)


def written_range(memory: Memory, table: Ids, stored: Counts, write: Write) -> tuple[Counts, Counts]:
    """The first token that each stream takes from `write`, and how many."""
    layout, (rows, heads, tokens, width) = memory.layout, write.keys.shape
    for plane, x in ((layout.keys, write.keys), (layout.values, write.values)):
        require(x.shape == (rows, heads, tokens, plane.width), "the head size differs from the pool's")
        require(x.device == memory.device, "the tokens are not on the pool's device")
        require(not plane.codec.is_exact or x.dtype == plane.codec.dtype, "the dtype differs from the pool's")
    firsts = np.zeros_like(stored) if write.firsts is None else write.firsts
    counts = tokens - firsts if write.counts is None else write.counts
    require(len(table) == len(stored) == len(firsts) == len(counts) == rows * heads, "the streams differ in number")
    require(np.min((stored, firsts, counts, tokens - firsts - counts), initial=0) == 0, "a count is out of range")
    require(write.fp8_scales is None or write.fp8_scales.shape == (2, heads), "scales must be [2, heads]")
    require(write.centres is None or write.centres.shape == (len(table), width), "centres must be [streams, width]")
    return firsts, counts


def batches(jobs: Sequence[AttentionJob], softmax: Softmax) -> list[Batch]:
    alike: dict[object, list[AttentionJob]] = {}
    for job in jobs:
        queries, output = job.queries, job.output
        if output.numel():
            spans = tuple((span.memory, span.channels is None) for span in job.spans)
            kind = queries.shape, queries.dtype, output.shape, output.dtype, output.stride(), output.device, spans
            alike.setdefault(kind if job.keys is None else id(job), []).append(job)
    return [_batch(group, softmax) for group in alike.values()]


def _batch(jobs: list[AttentionJob], softmax: Softmax) -> Batch:
    job = jobs[0]
    _check_shapes(job, softmax)
    rows, _, queries, _ = job.queries.shape
    streams, runs = rows * softmax.heads, len(job.spans) + (job.keys is not None)
    starts, stops = np.zeros((2, runs, len(jobs), streams), np.int64)
    counts = np.full((len(jobs), streams), queries)
    key_width = job.queries.shape[3] - softmax.latent * job.output.shape[3]
    for index, one in enumerate(jobs):
        for run, (memory, table, first, last, channels) in enumerate(one.spans):
            require(len(table) == len(last) == streams, "a span needs one row for each KV head")
            stops[run, index] = last
            if first is not None:
                starts[run, index] = first
            if channels is not None:
                require(channels.shape == (streams, memory.layout.keys.width), "channels must be [streams, width]")
                require(channels.min() >= 0 and channels.max() < key_width, "a channel is out of range")
        if one.query_counts is not None:
            counts[index] = _per_stream(one.query_counts, rows, queries, softmax)
    if job.keys is not None:
        tokens = job.keys.shape[2]
        stops[-1] = tokens if job.counts is None else _per_stream(job.counts, rows, tokens, softmax)
    starts, stops = starts.reshape(runs, counts.size), stops.reshape(runs, counts.size)
    lengths = stops - starts
    require(starts.min(initial=0) == 0 == lengths.min(initial=0), "a token range is outside its page table")
    reaches = starts + lengths[::-1].cumsum(0)[::-1] - counts.ravel()
    require(reaches.max(initial=0) + queries < NO_WINDOW, "there are too many tokens")
    joined = job.queries if len(jobs) == 1 else torch.cat([one.queries for one in jobs])
    return Batch(jobs, joined, 0, counts.ravel(), starts, stops, reaches)


def _per_stream(counts: Counts, rows: int, most: int, softmax: Softmax) -> Counts:
    require(len(counts) == rows and counts.min() >= 0 and counts.max() <= most, "a count is out of range")
    return counts.repeat(softmax.heads)


def _check_shapes(job: AttentionJob, softmax: Softmax) -> None:
    (rows, query_heads, _, width), value_width = job.queries.shape, job.output.shape[3]
    key_width, device = width - softmax.latent * value_width, job.queries.device
    require(query_heads % softmax.heads == 0, "query heads must be a multiple of KV heads")
    require(job.output.shape[:3] == job.queries.shape[:3], "the output has the wrong shape")
    require(softmax.sinks is None or softmax.sinks.shape == (query_heads,), "each query head needs one sink")
    for x in (job.output, job.keys, job.values, softmax.sinks, *(span.memory for span in job.spans)):
        require(x is None or x.device == device, "the tensors and the pages are not on one device")
    for span in job.spans:
        layout = span.memory.layout
        fits = layout.keys.width == key_width or (span.channels is not None and layout.keys.width < key_width)
        require(fits and layout.values.width == value_width, "the head size differs from the pool's")
    if job.keys is not None:
        shape = rows, softmax.heads, job.keys.shape[2]
        require(job.keys.shape == (*shape, key_width), "keys and queries differ in shape")
        require(job.values is not None and job.values.shape == (*shape, value_width), "values and keys differ in shape")
