"""A linear layer for the few rows of a decoding step, where PyTorch's CPU kernels are far from the speed of memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from kvfold import _native

MAX_ROWS = 32
# Past this, arithmetic is the limit. PyTorch has kernels for that in float32, and in 16 bits only with AVX-512.
_FEW_ROWS = 8
# The other builds have not been timed against PyTorch on the processors that they are for.
_ROWS_OF_BUILD = {"avx2": MAX_ROWS, "avx512": _FEW_ROWS}
_MAX_INPUTS = 2**20
_DTYPES = frozenset((torch.float32, torch.bfloat16, torch.float16))
_PLAIN_TYPES = frozenset((Tensor, nn.Parameter))


def is_faster(rows: int) -> bool:
    return rows <= _ROWS_OF_BUILD.get(_native.current_build(), 0)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `torch.nn.functional.linear`, which gets every call that the kernel is not made for."""
    if not _suits_kernel(x, weight, bias):
        return nn.functional.linear(x, weight, bias)
    output = x.new_empty((*x.shape[:-1], weight.shape[0]))
    _native.linear(to_dlpack(x), to_dlpack(weight), None if bias is None else to_dlpack(bias), to_dlpack(output))
    return output


def _suits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or type(weight) not in _PLAIN_TYPES:
        return False
    dtype = weight.dtype
    if not (dtype in _DTYPES and _is_plain(weight, dtype) and _is_plain(x, dtype) and weight.ndim == 2 and x.ndim):
        return False
    outputs, inputs = weight.shape
    return (
        x.shape[-1] == inputs <= _MAX_INPUTS
        and 0 < x.numel() <= (_FEW_ROWS if dtype is torch.float32 else MAX_ROWS) * inputs
        and outputs > 0
        and (bias is None or (_is_plain(bias, dtype) and bias.shape == (outputs,)))
    )


def _is_plain(x: Any, dtype: torch.dtype) -> bool:
    return (
        type(x) in _PLAIN_TYPES
        and x.dtype is dtype
        and x.is_cpu
        and x.layout is torch.strided
        and not x.is_nested
        and x.is_contiguous()
        and not x.is_neg()
    )
