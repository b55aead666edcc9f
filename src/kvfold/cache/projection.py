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
                f"{given}. Fit them for this model with kvfold calibrate --latent-ratio."
            )
        queries, keys = times_per_head(queries, self.query_basis), times_per_head(keys, self.key_basis)
        return queries, keys, times_per_head(values, self.value_down)

    def decode(self, output: Tensor) -> Tensor:
        """[rows, tokens, query heads, rank] to the values' own width."""
        return times_per_head(output.transpose(1, 2), self.value_up).transpose(1, 2)


Projections = Mapping[int, LayerProjection]


def times_per_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Each head of x [..., heads, tokens, a] by the matrix of its KV head, [KV heads, a, b], in float32."""
    *rows, heads, tokens, width = x.shape
    grouped = x.reshape(*rows, len(matrices), heads // len(matrices) * tokens, width).float()
    with torch.autocast(x.device.type, enabled=False):
        return (grouped @ matrices.to(x.device)).view(*rows, heads, tokens, matrices.shape[2]).to(x.dtype)
