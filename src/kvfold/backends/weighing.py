"""How much attention each token receives. No matrix of queries by tokens is ever held."""

import torch
from torch import Tensor

from kvfold.backends.base import Backend, Job, Softmax
from kvfold.backends.logits import blocks_of, logits_of, query_blocks


def weigh(backend: Backend, job: Job, softmax: Softmax, by_maximum: bool) -> None:
    """Fills `job.output`, float32 zeros [rows, heads, 1, tokens], with each token's attention weights,
    summed or maximised over the real queries and their group."""
    getattr(backend, "weigh", weigh_in_blocks)(job, softmax, by_maximum)


@torch.no_grad()
def weigh_in_blocks(job: Job, softmax: Softmax, by_maximum: bool) -> None:
    """The reference, and the way for backends with no kernel of their own."""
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
