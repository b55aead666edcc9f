"""Blocks of queries and of decoded pages, and the logits between them, in plain PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import AttentionJob, Counts, Softmax, Span
from kvfold.formats.codecs import decode_stored
from kvfold.formats.packing import biases_of, unpack
from kvfold.formats.rotation import rotate

_BLOCK_QUERIES = 256
_BLOCK_TOKENS = 512


class Queries(NamedTuple):
    tokens: slice
    vectors: Tensor  # [streams, group, queries, width] float32, scaled
    positions: Counts  # [streams, queries]: each query's place among its stream's tokens
    real: Tensor  # [streams, 1, queries, 1]


class Block(NamedTuple):
    """Consecutive tokens of every stream, in the basis that they are stored in."""

    keys: Tensor  # [streams, tokens, key width]
    values: Tensor  # [streams, tokens, value width]; zeros where there is no token
    positions: Counts  # [streams, tokens]; -1 where there is no token
    keys_rotated: bool = False
    values_rotated: bool = False
    channels: Tensor | None = None
    biases: Tensor | None = None  # [streams, tokens]


def query_blocks(job: AttentionJob, softmax: Softmax) -> Iterator[Queries]:
    rows, _, count, _ = job.queries.shape
    tokens = sum((_length(span) for span in job.spans), _fresh_counts(job, softmax))
    counts = np.repeat(np.full(rows, count) if job.query_counts is None else job.query_counts, softmax.heads)
    for first in range(0, count, _BLOCK_QUERIES):
        index = np.arange(first, min(first + _BLOCK_QUERIES, count))
        block = slice(first, first + len(index))
        vectors = job.queries[:, :, block].float() * softmax.scale
        real = torch.from_numpy(index < counts[:, None]).to(vectors.device)[:, None, :, None]
        vectors = vectors.reshape(rows * softmax.heads, -1, *vectors.shape[2:])
        yield Queries(block, vectors, (tokens - counts)[:, None] + index, real)


def blocks_of(job: AttentionJob, softmax: Softmax, queries: Queries) -> Iterator[Block]:
    """The blocks that any of the queries can see."""
    newest = queries.positions[:, -1:]
    oldest = np.maximum(queries.positions[:, :1] - softmax.window + 1, 0) if softmax.window else 0
    offsets = np.zeros(len(newest), np.int64)
    for span in (*job.spans, None):
        starts = offsets * 0 if span is None or span.starts is None else span.starts
        stops = _fresh_counts(job, softmax) if span is None else span.stops
        for first in range(0, int(stops.max()), _BLOCK_TOKENS):
            slots = np.arange(first, min(first + _BLOCK_TOKENS, stops.max()))
            positions = (offsets - starts)[:, None] + slots
            wanted = (slots >= starts[:, None]) & (slots < stops[:, None])
            wanted &= (positions >= oldest) & (positions <= newest)
            if wanted.any():
                positions = np.where(wanted, positions, -1)
                block = _fresh_block(job, first, positions) if span is None else _page_block(span, first, positions)
                absent = torch.from_numpy(~wanted).to(block.values.device)[..., None]
                yield block._replace(values=block.values.masked_fill(absent, 0.0))
        offsets = offsets + stops - starts


def logits_of(queries: Queries, block: Block, softmax: Softmax) -> Tensor:
    """[streams, group, queries, tokens], with minus infinity where a key is hidden."""
    vectors = queries.vectors.flatten(1, 2)
    latent_width = block.values.shape[-1] if softmax.latent else 0
    latent, plain = vectors[..., :latent_width], vectors[..., latent_width:]
    if block.channels is not None:
        plain = plain.take_along_dim(block.channels[:, None], -1)
    logits = (rotate(plain) if block.keys_rotated else plain) @ block.keys.mT
    if softmax.latent:
        logits += (rotate(latent) if block.values_rotated else latent) @ block.values.mT
    if softmax.softcap:
        logits = softmax.softcap * (logits / softmax.softcap).tanh()
    if block.biases is not None:
        logits += block.biases[:, None]

    key_at = torch.from_numpy(block.positions).to(logits.device)[:, None, None]
    query_at = torch.from_numpy(queries.positions).to(logits.device)[:, None, :, None]
    hidden = (key_at < 0) | (key_at > query_at)
    if softmax.window:
        hidden |= key_at <= query_at - softmax.window
    return logits.view(*queries.vectors.shape[:3], -1).masked_fill(hidden, -torch.inf)


def _length(span: Span) -> Counts:
    return span.stops if span.starts is None else span.stops - span.starts


def _fresh_counts(job: AttentionJob, softmax: Softmax) -> Counts:
    tokens = 0 if job.keys is None else job.keys.shape[2]
    return np.repeat(np.full(len(job.queries), tokens) if job.counts is None else job.counts, softmax.heads)


def _fresh_block(job: AttentionJob, first: int, positions: Counts) -> Block:
    assert job.keys is not None
    assert job.values is not None
    keys, values = (x[:, :, first : first + positions.shape[1]].flatten(0, 1).float() for x in (job.keys, job.values))
    return Block(keys, values, positions)


def _page_block(span: Span, first: int, positions: Counts) -> Block:
    size = span.memory.layout.page_tokens
    ids = span.table[:, first // size : -(-(first + positions.shape[1]) // size)]
    return decoded_block(span, span.memory.read(ids.ravel()), positions)


def decoded_block(span: Span, pages: Tensor, positions: Counts) -> Block:
    """Of some pages of each stream of the span."""
    layout, (streams, tokens) = span.memory.layout, positions.shape
    keys, values = (
        decode_stored(plane, unpack(plane, pages)).reshape(streams, -1, plane.width)[:, :tokens]
        for plane in (layout.keys, layout.values)
    )
    channels = None if span.channels is None else torch.from_numpy(span.channels).to(keys.device, torch.int64)
    if (biases := biases_of(layout, pages)) is not None:
        biases = biases.reshape(streams, -1)[:, :tokens]
    rotated = layout.keys.codec.is_integer, layout.values.codec.is_integer
    return Block(keys, values, positions, *rotated, channels, biases)
