"""Attention with a running softmax, and the attention that each token receives, a block of pages at a time."""

import torch
from torch import Tensor

from kvfold.backends.base import AttentionJob, Softmax
from kvfold.backends.pytorch.logits import Block, Queries, blocks_of, logits_of, query_blocks
from kvfold.backends.pytorch.sparse import cluster_logits
from kvfold.formats.codecs import saturated
from kvfold.formats.rotation import unrotate


class _Running:
    """A softmax over blocks of tokens, for some queries."""

    def __init__(self, queries: Queries, sinks: Tensor | None, width: int) -> None:
        shape = (*queries.vectors.shape[:-1], 1)
        self.peak, self.total = queries.vectors.new_full(shape, -3e38), queries.vectors.new_zeros(shape)
        if sinks is not None:
            sinks = sinks.view(*shape[:2], 1, 1)
            self.peak = torch.maximum(self.peak, sinks)
            self.total = (sinks - self.peak).exp()
        self.output = queries.vectors.new_zeros(*shape[:-1], width)

    def add(self, logits: Tensor, block: Block) -> None:
        previous, self.peak = self.peak, torch.maximum(self.peak, logits.amax(-1, keepdim=True))
        decay, weights = (previous - self.peak).exp(), (logits - self.peak).exp()
        self.total = self.total * decay + weights.sum(-1, keepdim=True)
        mixed = (weights.flatten(1, 2) @ block.values).view_as(self.output)
        self.output = self.output * decay + (unrotate(mixed) if block.values_rotated else mixed)


def attend_in_blocks(job: AttentionJob, softmax: Softmax) -> None:
    rows, _, count, _ = job.queries.shape
    for queries in query_blocks(job, softmax):
        running = _Running(queries, None if softmax.sinks is None else softmax.sinks.repeat(rows), job.output.shape[-1])
        for block in blocks_of(job, softmax, queries):
            running.add(logits_of(queries, block, softmax), block)
        if job.clusters:
            elsewhere, share = running.peak + running.total.log(), queries.vectors.shape[2] / count
            for logits, block in cluster_logits(job.clusters, queries, softmax, elsewhere, share):
                running.add(logits, block)
        output = (running.output / running.total).masked_fill((running.total == 0) | ~queries.real, 0.0)
        job.output[:, :, queries.tokens] = saturated(output.view(rows, -1, *output.shape[2:]), job.output.dtype)


def weigh_in_blocks(job: AttentionJob, softmax: Softmax, by_maximum: bool) -> None:
    output = job.output.view(-1, job.output.shape[-1])
    for queries in query_blocks(job, softmax):
        shape = (*queries.vectors.shape[:-1], 1)
        normaliser: Tensor = queries.vectors.new_full(shape, -3e38)
        if softmax.sinks is not None:
            normaliser = normaliser.logaddexp(softmax.sinks.repeat(len(job.queries)).view(*shape[:2], 1, 1))
        for block in blocks_of(job, softmax, queries):
            normaliser = normaliser.logaddexp(logits_of(queries, block, softmax).logsumexp(-1, keepdim=True))
        for block in blocks_of(job, softmax, queries):
            weights = (logits_of(queries, block, softmax) - normaliser).exp().masked_fill(~queries.real, 0.0)
            # Absent tokens weigh nothing, so they can land anywhere.
            places = torch.from_numpy(block.positions.clip(0)).to(output.device)
            pooled = weights.amax((1, 2)) if by_maximum else weights.sum((1, 2))
            output.scatter_reduce_(1, places, pooled.to(output.dtype), "amax" if by_maximum else "sum")
