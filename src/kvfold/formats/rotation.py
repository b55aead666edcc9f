"""The orthonormal basis of the integer codecs, which spreads an outlying channel over all of them.

It is a fixed pattern of signs and then a Hadamard transform, on the first 2^n channels and, if there
are more, again on the last 2^n. So it exists for every width.
"""

from functools import cache

import torch
from torch import Tensor


def rotate(x: Tensor) -> Tensor:
    """[..., width] float32, from the caller's basis into the stored one."""
    x = x.clone()
    for block in _blocks(x):
        block.copy_(_hadamard(block * _signs(block.shape[-1], x.device)))
    return x


def unrotate(x: Tensor) -> Tensor:
    """The inverse of `rotate`."""
    x = x.clone()
    for block in reversed(_blocks(x)):
        block.copy_(_hadamard(block) * _signs(block.shape[-1], x.device))
    return x


def _blocks(x: Tensor) -> list[Tensor]:
    width = x.shape[-1]
    size = 1 << (width.bit_length() - 1)
    return [x] if size == width else [x[..., :size], x[..., -size:]]


@cache
def _signs(size: int, device: torch.device) -> Tensor:
    """The top bits of a linear congruential generator, with the transform's normalisation."""
    state, signs = 1, []
    for _ in range(size):
        state = (state * 1664525 + 1013904223) % 2**32
        signs.append((-1 if state >> 31 else 1) / size**0.5)
    return torch.tensor(signs, dtype=torch.float32, device=device)


def _hadamard(x: Tensor) -> Tensor:
    # Butterflies and not a matrix product, so that every backend can round the same way.
    span = 1
    while span < x.shape[-1]:
        low, high = x.unflatten(-1, (-1, 2, span)).unbind(-2)
        x = torch.stack((low + high, low - high), -2).flatten(-3)
        span *= 2
    return x
