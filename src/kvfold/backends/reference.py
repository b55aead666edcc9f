"""The `torch` backend: plain PyTorch on any device, a bounded number of pages at a time."""

from collections.abc import Sequence

import torch

from kvfold.backends.base import Counts, Ids, Job, Softmax, Write
from kvfold.backends.encoding import append_tokens
from kvfold.backends.logits import blocks_of, logits_of, query_blocks
from kvfold.backends.memory import Memory
from kvfold.formats import Layout
from kvfold.formats.rotation import unrotate


class TorchBackend:
    name = "torch"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def new_memory(self, layout: Layout) -> Memory:
        return Memory(layout, self.device)

    @torch.no_grad()
    def append(self, memory: Memory, table: Ids, stored: Counts, write: Write) -> int:
        return append_tokens(memory, table, stored, write)

    @torch.no_grad()
    def attend(self, jobs: Sequence[Job], softmax: Softmax) -> None:
        with torch.autocast(self.device.type, enabled=False):
            for job in jobs:
                if job.output.numel():
                    _attend(job, softmax)


def create(device: torch.device) -> TorchBackend:
    return TorchBackend(device)


def _attend(job: Job, softmax: Softmax) -> None:
    rows = len(job.queries)
    for queries in query_blocks(job, softmax):
        shape = (*queries.vectors.shape[:-1], 1)
        peak, total = queries.vectors.new_full(shape, -3e38), queries.vectors.new_zeros(shape)
        if softmax.sinks is not None:
            sinks = softmax.sinks.repeat(rows).view(*shape[:2], 1, 1)
            peak = torch.maximum(peak, sinks)
            total = (sinks - peak).exp()
        output = queries.vectors.new_zeros(*shape[:-1], job.output.shape[-1])
        for block in blocks_of(job, softmax, queries):
            logits = logits_of(queries, block, softmax)
            previous, peak = peak, torch.maximum(peak, logits.amax(-1, keepdim=True))
            decay, weights = (previous - peak).exp(), (logits - peak).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            mixed = (weights.flatten(1, 2) @ block.values).view_as(output)
            output = output * decay + (unrotate(mixed) if block.values_rotated else mixed)
        output = (output / total).masked_fill((total == 0) | ~queries.real, 0.0)
        job.output[:, :, queries.tokens] = output.view(rows, -1, *output.shape[2:])
