"""Linear layers and embeddings, on the C++ kernels."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from kvfold import _native
from kvfold.backends.cpu.program import exported
from kvfold.backends.matrices import Matrix

try_linear = partial(_native.try_linear, to_dlpack, (Tensor, nn.Parameter, type(None)))


def multiply(matrix: Matrix, x: Tensor) -> Tensor:
    output = x.new_empty(*x.shape[:-1], matrix.outputs)
    _native.linear(to_dlpack(x), exported(matrix), to_dlpack(output))
    return output


def look_up(matrix: Matrix, ids: Tensor, dtype: torch.dtype) -> Tensor:
    output = ids.new_empty(*ids.shape, matrix.inputs, dtype=dtype)
    _native.decode_rows(exported(matrix), to_dlpack(ids), to_dlpack(output))
    return output


def round_weights(weight: Tensor, bits: int, to: Tensor) -> bool:
    """As `formats.weights.pack_weight` does. False if a weight or a scale is not finite."""
    return _native.round_weights(to_dlpack(weight.resolve_neg().contiguous()), bits, to_dlpack(to))
