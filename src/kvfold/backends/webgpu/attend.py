"""Attention: the device reads the pages, and the host prepares the queries and merges the splits."""

import struct

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import AttentionJob, Counts, Softmax, Span, Write
from kvfold.backends.ranges import Batch, fresh_layout, require, window_of
from kvfold.backends.webgpu.append import append_tokens
from kvfold.backends.webgpu.device import open_device
from kvfold.backends.webgpu.memory import WebGPUMemory, buffer_bytes
from kvfold.backends.webgpu.shaders import pipeline, upload_words
from kvfold.formats import Layout
from kvfold.formats.codecs import saturated
from kvfold.formats.rotation import rotate, unrotate

_ROWS = 4  # for each workgroup
_WORKGROUPS = 1024  # enough to fill a GPU
_TURNS = 16  # pages for each workgroup and dispatch; see `Device.dispatch`


def attend_batch(batch: Batch, softmax: Softmax) -> None:
    first, streams, device = batch.jobs[0], len(batch.counts), open_device()
    spans = [_joined([job.spans[run] for job in batch.jobs]) for run in range(len(first.spans))]
    if first.keys is not None and batch.stops[-1].any():
        spans.append(_fresh_span(first, batch.stops[-1]))
    _, query_heads, _, width = batch.queries.shape
    group, value_width = query_heads // softmax.heads, first.output.shape[3]
    row_bytes = 4 * streams * max(width, value_width + 2)
    fits = streams <= device.max_workgroups and row_bytes * (group + _ROWS) <= device.max_binding_bytes
    require(fits, "there are too many streams for WebGPU")

    for piece in batch.pieces(max(1, min(buffer_bytes() // row_bytes - _ROWS, device.max_workgroups) // group)):
        count = piece.queries.shape[2]
        # [streams, rows, channels], with the heads of one query next to each other.
        queries = piece.queries.float().reshape(streams, group, count, width).transpose(1, 2).flatten(1, 2)
        peak = torch.full((streams, 1, count * group, 1), -3e38, dtype=torch.float32)
        total = torch.zeros_like(peak)
        if softmax.sinks is not None:
            sinks = softmax.sinks.view(softmax.heads, 1, group, 1).repeat(len(piece.queries), 1, count, 1)
            peak = sinks.maximum(peak)
            total = (sinks - peak).exp()
        parts: list[tuple[Tensor, ...]] = [(peak.new_zeros(*peak.shape[:3], value_width), peak, total)]
        parts += (_attend_span(span, piece, run, queries, softmax) for run, span in enumerate(spans))
        outputs, peaks, totals = (torch.cat(side, 1) for side in zip(*parts, strict=True))
        peaks = peaks.masked_fill(totals == 0, -3e38)
        weights = (peaks - peaks.amax(1, True)).exp()
        total = (totals * weights).sum(1)
        output = (outputs * weights).sum(1) / total.masked_fill(total == 0, 1.0)
        output = output.view(streams, count, group, -1).transpose(1, 2)
        output = output.reshape(len(batch.jobs), -1, query_heads, count, value_width)
        for job, result in zip(batch.jobs, output, strict=True):
            job.output[:, :, piece.first : piece.first + count] = saturated(result, job.output.dtype)


def _attend_span(span: Span, batch: Batch, run: int, queries: Tensor, softmax: Softmax) -> tuple[Tensor, ...]:
    """Each split's output in the caller's basis, its peak and its total: [streams, splits, rows, ...]."""
    memory, device, window = span.memory, open_device(), window_of(softmax)
    assert isinstance(memory, WebGPUMemory)
    layout, (streams, rows, _) = memory.layout, queries.shape
    size, width, blocks = layout.page_tokens, layout.values.width, -(-rows // _ROWS)
    starts = np.maximum(batch.starts[run], batch.reaches[run] - window + 1)
    stops = np.minimum(batch.stops[run], batch.reaches[run] + batch.counts)
    require(stops.max() <= span.table.shape[1] * size, "a token range is outside its page table")
    slots = np.arange(span.table.shape[1]) * size
    wanted = np.maximum(slots, starts[:, None]) < np.minimum(slots + size, stops[:, None])
    owners, columns = np.nonzero(wanted)

    split_bytes = 4 * streams * blocks * _ROWS * (width + 2)
    splits = max(
        1, min(int(wanted.sum(1).max()) // 2, _WORKGROUPS // (streams * blocks), buffer_bytes() // split_bytes)
    )
    states = device.zeros(splits * split_bytes)
    prepared = torch.nn.functional.pad(_in_stored_basis(queries, layout, span, softmax), (0, 0, 0, -rows % _ROWS))
    vectors = device.upload(prepared.view(streams, blocks, _ROWS, -1).mT)
    shader, group = pipeline("attend", layout, softmax.latent), rows // batch.queries.shape[2]
    for slab, which, pages in memory.locate(span.table[wanted]):
        edges = np.searchsorted(owners[which], np.arange(streams + 1))
        ranges = upload_words(np.stack((starts, stops, batch.reaches[run], edges[:-1], edges[1:]), 1))
        listed = upload_words(np.stack((pages, slots[columns[which]]), 1))
        for done in range(0, np.diff(edges).max(), _TURNS * splits):
            call = device.upload(struct.pack("<fi3I", softmax.softcap, window, group, _TURNS, done))
            device.dispatch(shader, [slab, call, ranges, listed, vectors, states], [splits, blocks, streams])

    state = device.download(states, torch.float32).view(streams, blocks, splits, width + 2, _ROWS)
    output, peak, total = state.permute(0, 2, 1, 4, 3).flatten(2, 3)[:, :, :rows].split((width, 1, 1), -1)
    return unrotate(output) if layout.values.codec.is_integer else output, peak, total


def _in_stored_basis(queries: Tensor, layout: Layout, span: Span, softmax: Softmax) -> Tensor:
    latent, plain = (queries * softmax.scale).tensor_split([layout.values.width * softmax.latent], -1)
    if span.channels is not None:
        plain = plain.take_along_dim(torch.from_numpy(span.channels).long()[:, None], -1)
    sides = [(layout.keys, plain), (layout.values, latent)][: 1 + softmax.latent]
    return torch.cat([rotate(x) if plane.codec.is_integer else x for plane, x in sides], -1)


def _joined(spans: list[Span]) -> Span:
    """The tables and the channels of several jobs, end to end. The batch has their ranges."""
    if len(spans) == 1:
        return spans[0]
    table = np.full((len(spans), len(spans[0].table), max(span.table.shape[1] for span in spans)), -1, np.int32)
    for rows, span in zip(table, spans, strict=True):
        rows[:, : span.table.shape[1]] = span.table
    kept = [span.channels for span in spans if span.channels is not None]
    return spans[0]._replace(table=np.concatenate(table), channels=np.concatenate(kept) if kept else None)


def _fresh_span(job: AttentionJob, counts: Counts) -> Span:
    """The fresh tokens, in exact pages that last for the call."""
    assert job.keys is not None
    assert job.values is not None
    layout = fresh_layout(job.keys, job.values)
    table = np.arange(len(counts) * -(-int(counts.max()) // layout.page_tokens), dtype=np.int32)
    memory = WebGPUMemory(layout, len(table))
    memory.scratch = [memory.slab(index) for index in range(-(-len(table) // memory.slab_pages))]
    span = Span(memory, table.reshape(len(counts), -1), None, counts)
    append_tokens(memory, span.table, np.zeros_like(counts), Write(job.keys, job.values, None, counts))
    return span
