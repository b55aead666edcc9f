"""From scores to the tokens that stay."""

import torch
from torch import Tensor


def select(scores: Tensor, present: Tensor, protected: Tensor, secured: int, total: int) -> Tensor:
    """A mask like `scores` [heads, n]. Each head keeps its best `secured`; the best of any head fill up `total`."""
    ranked = scores.float().nan_to_num().masked_fill(protected, torch.inf).masked_fill(~present, -torch.inf)
    keep = _best(ranked, secured) & present
    if total > keep.sum():
        # Token by token, so that equal scores are shared evenly among the heads.
        keep = _best(ranked.masked_fill(keep, torch.inf).T.flatten(), total).view(-1, len(keep)).T & present
    return keep


def value_distances(values: Tensor, present: Tensor) -> Tensor:
    """[heads, n]: how far each value lies from its head's mean, where 1 is usual. The far ones are missed most."""
    shares = present / present.sum(1, True).clamp(min=1)
    distances: Tensor = (values - shares[:, None] @ values).norm(dim=-1)
    return (distances / (distances * shares).sum(1, True)).nan_to_num(1.0).clamp(min=1e-3)


def _best(scores: Tensor, count: int) -> Tensor:
    """Along the last axis. Among equals, the later wins."""
    best = scores.argsort(dim=-1, stable=True)[..., max(scores.shape[-1] - count, 0) :]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)
