"""Turns moments into bases, and shares one budget of channels among them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvfold.cache.projection import LayerProjection
from kvfold.calibration.moments import Moments
from kvfold.errors import InvalidInput

RANK_STEP = 4  # pages pad their widths to this
_RIDGE = 1e-3  # of the mean eigenvalue: directions that the text never used still get a usable scale


class Basis(NamedTuple):
    """`x @ forth @ back.mT` is x. The first channels matter most."""

    forth: Tensor  # [heads, width, width]
    back: Tensor
    errors: Tensor  # [heads, width]: the squared error that losing each channel adds to attention's output


def fit_projections(moments: Mapping[int, Moments], ratio: float) -> dict[int, LayerProjection]:
    """Removes at least `ratio` of all key and value channels: those that change their layer's output least."""
    bases, errors = [], []
    for layer in moments.values():
        keys, values = key_basis(layer.queries, layer.keys / layer.key_weight), value_basis(layer.values)
        bases.append((keys, values))
        errors += [basis.errors / values.errors.sum() for basis in (keys, values)]
    ranks = share_ranks(errors, ratio)
    return {
        layer: LayerProjection(
            keys.forth.float(),
            keys.back.float(),
            key_rank,
            values.forth[..., :value_rank].float(),
            values.back[..., :value_rank].mT.float(),
        )
        for layer, (keys, values), key_rank, value_rank in zip(moments, bases, ranks[::2], ranks[1::2], strict=True)
    }


def key_basis(queries: Tensor, keys: Tensor) -> Basis:
    """Each leading set of channels gives the least squared error in the logits that its rank allows.

    Each channel is as large in the keys as in the queries. That suits quantisation, and the condition
    number is about the fourth root of the product of the two moments'.
    """
    root = torch.linalg.cholesky(_with_ridge(queries))
    errors, directions = _spectrum(root.mT @ _with_ridge(keys) @ root)
    forth = root @ directions * errors[:, None] ** -0.25
    forth = forth / forth.norm(dim=1, keepdim=True).mean(2, keepdim=True)  # keeps float16 in range
    return Basis(forth, torch.linalg.inv(forth).mT, errors)


def value_basis(values: Tensor) -> Basis:
    errors, directions = _spectrum(_with_ridge(values))
    return Basis(directions, directions, errors)


def share_ranks(errors: Sequence[Tensor], ratio: float) -> list[int]:
    """A rank for each [heads, width] of falling errors. Channels go to where they remove the most error."""
    total = sum(x.numel() for x in errors)
    ranks = [min(RANK_STEP, x.shape[1]) for x in errors]
    least = sum(rank * len(x) for rank, x in zip(ranks, errors, strict=True))
    room = int(total * (1 - ratio) + 1e-6) - least
    if room < 0:
        most = (total - least) * 100 // total / 100
        raise InvalidInput(f"Each layer keeps {RANK_STEP} key and value channels, so use a ratio of at most {most}.")
    steps = [
        (-float(part.mean()), number * RANK_STEP, index, part.shape[1])
        for index, x in enumerate(errors)
        for number, part in enumerate(x.split(RANK_STEP, 1))
        if number
    ]
    for _, start, index, channels in sorted(steps):
        if ranks[index] == start and (cost := channels * len(errors[index])) <= room:
            ranks[index] += channels
            room -= cost
    return ranks


def _with_ridge(moment: Tensor) -> Tensor:
    mean = moment.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)
    return moment + _RIDGE * mean[:, None, None] * torch.eye(moment.shape[1], dtype=moment.dtype, device="cpu")


def _spectrum(moment: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, largest first, and their vectors as columns."""
    values, vectors = torch.linalg.eigh(moment)
    return values.flip(1), vectors.flip(2)
