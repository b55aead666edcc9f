"""Linear layers, for the cases where PyTorch's CPU kernels are slow."""

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from kvfold import _native

MAX_ROWS = 32
# Past this, arithmetic is the limit. PyTorch has kernels for that in float32, and in 16 bits only with AVX-512.
FEW_ROWS = 8
_WIDENED_WEIGHTS = 2**22
_NARROW = frozenset((torch.bfloat16, torch.float16))
_PLAIN_TYPES = frozenset((Tensor, nn.Parameter, type(None)))


def is_faster(rows: int) -> bool:
    """The other builds have not been timed against PyTorch on the processors that they are for."""
    build = _native.current_build()
    return build == "avx2" or (build == "avx512" and rows <= FEW_ROWS)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `torch.nn.functional.linear`, which gets every call that this is not made for."""
    is_plain = type(x) is Tensor and type(weight) in _PLAIN_TYPES and type(bias) in _PLAIN_TYPES
    if is_plain and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or x.is_neg()):
        try:
            shape, is_narrow = x.shape, x.dtype in _NARROW
            if x.numel() <= (MAX_ROWS if is_narrow else FEW_ROWS) * shape[-1]:
                output = x.new_empty((*shape[:-1], weight.shape[0]))
                shift = None if bias is None else to_dlpack(bias)
                _native.linear(to_dlpack(x), to_dlpack(weight), shift, to_dlpack(output))
                return output
            if is_narrow and x.is_cpu and weight.dtype is x.dtype and (bias is None or bias.dtype is x.dtype):
                return _in_float32(x, weight, bias)
        except (BufferError, IndexError, RuntimeError, TypeError, ValueError):
            pass  # the binding checks devices, dtypes, shapes and strides much faster than Python could
    return nn.functional.linear(x, weight, bias)


def _in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Widens a bounded part of the weight at a time."""
    outputs, inputs = weight.shape
    wide, output = x.float(), x.new_empty((*x.shape[:-1], outputs))
    step = max(1, _WIDENED_WEIGHTS // max(1, inputs))
    for first in range(0, outputs, step):
        part = slice(first, first + step)
        shift = None if bias is None else bias.expand(outputs)[part].float()
        output[..., part] = nn.functional.linear(wide, weight[part].float(), shift)
    return output
