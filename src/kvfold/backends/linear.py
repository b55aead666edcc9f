"""A linear layer for the few rows of a decoding step, where PyTorch's CPU kernels are far from the speed of memory."""

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from kvfold import _native

MAX_ROWS = 32
# Past this, arithmetic is the limit. PyTorch has kernels for that in float32, and in 16 bits only with AVX-512.
_FEW_ROWS = 8
# The other builds have not been timed against PyTorch on the processors that they are for.
_ROWS_OF_BUILD = {"avx2": MAX_ROWS, "avx512": _FEW_ROWS}
_PLAIN_TYPES = frozenset((Tensor, nn.Parameter, type(None)))


def is_faster(rows: int) -> bool:
    return rows <= _ROWS_OF_BUILD.get(_native.current_build(), 0)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `torch.nn.functional.linear`, which gets every call that the kernel is not made for."""
    is_plain = type(x) is Tensor and type(weight) in _PLAIN_TYPES and type(bias) in _PLAIN_TYPES
    if is_plain and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or x.is_neg()):
        try:
            shape = x.shape
            if x.dtype is not torch.float32 or x.numel() <= _FEW_ROWS * shape[-1]:
                output = x.new_empty((*shape[:-1], weight.shape[0]))
                shift = None if bias is None else to_dlpack(bias)
                _native.linear(to_dlpack(x), to_dlpack(weight), shift, to_dlpack(output))
                return output
        except (BufferError, IndexError, RuntimeError, TypeError, ValueError):
            pass  # the binding checks devices, dtypes, shapes and strides much faster than Python could
    return nn.functional.linear(x, weight, bias)
