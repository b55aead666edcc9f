"""Padding never takes a slot: each row's real tokens move to its front for the kernels, and back after."""

import torch
from torch import Tensor

from kvfold.cache.ragged import Mask, true_first
from kvfold.pages import Counts


class RealTokens:
    """The real tokens of a pass. A tensor with fewer tokens than the pass holds its last ones."""

    def __init__(self, real: Mask) -> None:
        self._real = real
        self._orders: dict[tuple[int, torch.device], Tensor] = {}

    def counts(self, last: int = 0) -> Counts:
        """[rows]: among the `last` columns, or all."""
        counts: Counts = self._real[:, -last:].sum(1)
        return counts

    def to_front(self, x: Tensor) -> Tensor:
        """[rows, heads, tokens, width]"""
        rows = torch.arange(len(x), device=x.device)[:, None]
        return x.transpose(1, 2)[rows, self._order(x.shape[2], x.device)].transpose(1, 2)

    def to_place(self, x: Tensor) -> Tensor:
        """[rows, tokens, heads, width]"""
        rows = torch.arange(len(x), device=x.device)[:, None]
        return torch.empty_like(x).index_put_((rows, self._order(x.shape[1], x.device)), x)

    def _order(self, tokens: int, device: torch.device) -> Tensor:
        if (tokens, device) not in self._orders:
            self._orders[tokens, device] = torch.from_numpy(true_first(self._real[:, -tokens:])).to(device)
        return self._orders[tokens, device]
