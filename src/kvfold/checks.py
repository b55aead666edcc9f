"""Checks of what callers pass in."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvfold.errors import InvalidInput


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (most is not None and number > most):
        limits = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise InvalidInput(f"{name} must be a whole number {limits}, not {value!r}.")
    return number


def resolve_device(device: torch.device | str) -> torch.device:
    """With its index, as tensors report it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise InvalidInput(f"The device {device!r} is not available: {str(error).splitlines()[0]}") from error


def has_data(x: Any) -> bool:
    """Fake tensors, and those whose storage was freed, have shapes and addresses with no memory behind them."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested or x._is_zerotensor():
        return False
    try:
        storage = x.untyped_storage()
        if not x.numel() or storage.device.type == "meta":
            return storage.device.type != "meta"
        extent = x.numel() if x.is_contiguous() else 1 + sum(map(operator.mul, x.shape, x.stride())) - sum(x.stride())
        return storage.data_ptr() != 0 and (x.storage_offset() + extent) * x.element_size() <= storage.nbytes()
    except RuntimeError:  # a wrapper, as of vmap
        return False


def is_tracing() -> bool:
    """A trace records PyTorch's operations, and would replay an empty output in the place of a kernel's."""
    return bool(torch._C._get_tracing_state() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY))


def refuse_tracing() -> None:
    if is_tracing():
        raise InvalidInput("kvfold's kernels cannot be traced. Call them outside torch.jit.trace and make_fx.")


def check_tensor(
    name: str,
    x: Any,
    shape: Sequence[int | str],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> None:
    """An axis that `shape` names, and does not number, may have any size."""
    refuse_tracing()
    if not has_data(x):
        raise InvalidInput(f"{name} must be a dense tensor with data, not {type(x).__name__}.")
    if x.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != size for wanted, size in zip(shape, x.shape, strict=True)
    ):
        raise InvalidInput(f"{name} must have the shape [{', '.join(map(str, shape))}], not {list(x.shape)}.")
    if dtype is not None and x.dtype != dtype:
        raise InvalidInput(f"{name} must have the dtype {dtype}, not {x.dtype}.")
    if device is not None and x.device != device:
        raise InvalidInput(f"{name} must be on the device {device}, not {x.device}.")
