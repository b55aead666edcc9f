"""Fitted bases in which an ordinary model's keys and values are stored narrow."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.errors import InvalidInput


@dataclass(frozen=True, eq=False)
class LayerProjection:
    """Float32 matrices, one for each KV head.

    Keys move to a complete basis whose first `key_rank` channels matter most. Old keys keep only those,
    as pruned keys do, while the first and the recent ones stay whole. Values are narrowed throughout.
    """

    key_basis: Tensor  # [heads, D, D]
    query_basis: Tensor  # [heads, D, D]: the inverse transpose of the keys', so logits do not change
    key_rank: int
    value_down: Tensor  # [heads, Dv, rank]
    value_up: Tensor  # [heads, rank, Dv]

    def encode(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each is [rows, heads, tokens, width]."""
        fitted = *self.key_basis.shape[:2], self.value_down.shape[1]
        if (given := (keys.shape[1], keys.shape[3], values.shape[3])) != fitted:
            raise InvalidInput(
                f"The latent projections are for (KV heads, key size, value size) {fitted}, and the model has "
                f"{given}. Fit them for this model with kvfold calibrate."
            )
        return _times(queries, self.query_basis), _times(keys, self.key_basis), _times(values, self.value_down)

    def decode(self, output: Tensor) -> Tensor:
        """[rows, tokens, query heads, rank] to the values' own width."""
        return _times(output.transpose(1, 2), self.value_up).transpose(1, 2)


Projections = Mapping[int, LayerProjection]


def _times(x: Tensor, matrices: Tensor) -> Tensor:
    """Each head of x by the matrix of its KV head."""
    grouped = x.reshape(len(x), len(matrices), -1, x.shape[3]).float()
    with torch.autocast(x.device.type, enabled=False):
        return (grouped @ matrices.to(x.device)).view(*x.shape[:3], -1).to(x.dtype)
