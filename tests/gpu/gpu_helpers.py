"""Drives a backend through its own interface, with tables made by hand."""

import os
from typing import NamedTuple

import numpy as np
import pytest
import torch
from oracle import dense_attention, relative_error

from kvfold.backends import load_backend
from kvfold.backends.base import AttentionJob, Backend, Span, Write
from kvfold.errors import BackendUnavailable
from kvfold.formats import CODECS, Layout
from kvfold.formats.codecs import decode
from kvfold.formats.packing import biases_of, unpack

BACKENDS = ["torch", "cpu", "triton", "webgpu"]


class Target(NamedTuple):
    backend: Backend
    device: torch.device

    @property
    def options(self):
        return {"backend": self.backend.name, "device": self.device}


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


def target_for(name):
    """Triton runs on the GPU where there is one."""
    on_gpu = name == "triton" and os.environ.get("TRITON_INTERPRET") != "1" and torch.cuda.is_available()
    device = torch.device("cuda:0" if on_gpu else "cpu")
    try:
        return Target(load_backend(name, device), device)
    except BackendUnavailable as error:
        unavailable(error)


def layout_of(keys, key_width, values=None, value_width=None, page_tokens=64):
    return Layout.of(CODECS[keys], key_width, CODECS[values or keys], value_width or key_width, page_tokens)


def counts(*numbers):
    return np.array(numbers, np.int64)


class Pages:
    """Streams whose pages are shuffled over two slabs, and start out full of NaN."""

    def __init__(self, target, layout, streams, tokens):
        self.target, self.memory = target, target.backend.new_memory(layout)
        self.stored = np.zeros(streams, np.int64)
        count = streams * -(-tokens // layout.page_tokens)
        order = np.random.default_rng(0).permutation(count)
        self.table = (order // 2 + order % 2 * self.memory.slab_pages).astype(np.int32).reshape(streams, -1)
        self.memory.held = [self.memory.slab(index) for index in (0, 1)]  # as a table would hold them
        self.fill(torch.full((count, layout.page_bytes), 255, dtype=torch.uint8))

    def fill(self, pages):
        self.memory.write(self.table.ravel(), pages.to(self.target.device))

    def bytes(self):
        """With zeros in the gaps that align the parts, which mean nothing."""
        layout = self.memory.layout
        used = torch.zeros(layout.page_bytes, dtype=torch.bool)
        for plane in (layout.keys, layout.values):
            for part in filter(None, (plane.codes, plane.scales, plane.centre, plane.page_scale, layout.biases)):
                used[part] = True
        return self.memory.read(self.table.ravel()).cpu() * used

    def append(self, keys, values, firsts=None, counts=None, **options):
        write = Write(keys.to(self.target.device), values.to(self.target.device), firsts, counts, **options)
        clipped = self.target.backend.append(self.memory, self.table, self.stored, write)
        self.stored = self.stored + (keys.shape[2] if counts is None else counts)
        return int(clipped)

    def span(self, starts=None, channels=None):
        return Span(self.memory, self.table, starts, self.stored, channels)


def random_span(target, layout, heads, lengths, starts=None, channels=None):
    """Written by the reference, so that attention is tested apart from the backend's encoder."""
    shape = len(lengths) // heads, heads, max(lengths)
    keys, values = (
        (torch.randn(*shape, plane.width) + plane.is_keys).to(plane.codec.dtype if plane.codec.is_exact else None)
        for plane in (layout.keys, layout.values)
    )
    source, pages = (Pages(one, layout, len(lengths), max(lengths)) for one in (target_for("torch"), target))
    source.append(keys, values, np.zeros(len(lengths), np.int64), counts(*lengths))
    content = source.bytes()
    if layout.biases is not None:
        biases_of(layout, content).uniform_(-3, 3)
    pages.fill(content)
    pages.stored = source.stored
    return pages.span(starts, channels)


def job_for(target, queries, value_width, spans, query_counts=None, keys=None, values=None, fresh_counts=None):
    rows, heads, count, _ = queries.shape
    output = torch.full((rows, count, heads, value_width), torch.nan, dtype=queries.dtype, device=target.device)
    queries, keys, values = (x if x is None else x.to(target.device) for x in (queries, keys, values))
    return AttentionJob(queries, output.transpose(1, 2), spans, query_counts, keys, values, fresh_counts)


def decoded(span, stream):
    layout, pages = span.memory.layout, span.memory.read(span.table[stream]).cpu()
    held = slice(None if span.starts is None else span.starts[stream], span.stops[stream])
    return [decode(plane, unpack(plane, pages)).flatten(0, 1)[held] for plane in (layout.keys, layout.values)]


def error_of(job, softmax):
    """The worst stream's distance from float64 attention over the decoded pages."""
    rows, query_heads, count, width = job.queries.shape
    group, value_width = query_heads // softmax.heads, job.output.shape[3]
    key_width, errors = width - softmax.latent * value_width, []
    for stream in range(rows * softmax.heads):
        row, head = divmod(stream, softmax.heads)
        parts = [(torch.zeros(0, key_width), torch.zeros(0, value_width))]
        for span in job.spans:
            keys, values = decoded(span, stream)
            if span.channels is not None:
                kept = torch.from_numpy(span.channels[stream]).long()
                keys = torch.zeros(len(keys), key_width).index_copy(1, kept, keys)
            parts.append((keys, values))
        if job.keys is not None:
            fresh = None if job.counts is None else job.counts[row]
            parts.append(tuple(x[row, head, :fresh].float().cpu() for x in (job.keys, job.values)))
        keys, values = (torch.cat(side)[None] for side in zip(*parts, strict=True))
        heads = slice(head * group, (head + 1) * group)
        real = row, heads, slice(count if job.query_counts is None else job.query_counts[row])
        expected = dense_attention(
            job.queries[real].cpu(),
            torch.cat((values, keys), -1) if softmax.latent else keys,
            values,
            softmax.scale,
            softmax.window,
            softmax.softcap,
            None if softmax.sinks is None else softmax.sinks[heads].cpu(),
        )
        errors.append(relative_error(job.output[real].cpu(), expected))
    return np.max(errors)


def tolerance(target, dtype=torch.float32, is_narrow=False):
    """The cpu backend rounds queries and weights for integer pages: to 16 bits, or to 8 for those that are narrow."""
    rounding = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 6e-3}[dtype]
    return rounding + (0 if target.backend.name != "cpu" else 3e-2 if is_narrow else 1e-3)
