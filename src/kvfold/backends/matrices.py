"""A matrix of weights, as a backend is told of it."""

from typing import NamedTuple

from torch import Tensor


class Matrix(NamedTuple):
    weight: Tensor  # [outputs, inputs], or as `formats.weights` packs it
    bias: Tensor | None
    bits: int  # 0 for floats
    outputs: int
    inputs: int
