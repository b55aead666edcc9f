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


def check_tensor(
    name: str,
    x: Any,
    shape: Sequence[int | str],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> None:
    """An axis that `shape` names, and does not number, may have any size."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested or x.is_meta:
        raise InvalidInput(f"{name} must be a dense tensor with data, not {type(x).__name__}.")
    if x.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != size for wanted, size in zip(shape, x.shape, strict=True)
    ):
        raise InvalidInput(f"{name} must have the shape [{', '.join(map(str, shape))}], not {list(x.shape)}.")
    if dtype is not None and x.dtype != dtype:
        raise InvalidInput(f"{name} must have the dtype {dtype}, not {x.dtype}.")
    if device is not None and x.device != device:
        raise InvalidInput(f"{name} must be on the device {device}, not {x.device}.")
