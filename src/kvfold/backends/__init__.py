"""Backends own page memory and run kernels. Each is imported when it is first asked for."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TypeVar

import torch

from kvfold.backends.base import Backend
from kvfold.errors import BackendUnavailable, InvalidInput

Loaded = TypeVar("Loaded")

_MODULES = {"cpu": "native", "torch": "reference", "triton": "triton_kernels", "webgpu": "webgpu"}
_FASTEST = {"cpu": "cpu", "cuda": "triton"}
_EXTRAS = ("triton", "webgpu")


def check_backend(name: str) -> None:
    if not isinstance(name, str) or (name != "auto" and name not in _MODULES):
        raise InvalidInput(f"Unknown backend {name!r}. Use auto, {', '.join(_MODULES)}.")


@cache
def load_backend(name: str, device: torch.device) -> Backend:
    """The backend called `name`, for tensors on `device`."""
    check_backend(name)
    if name == "auto":
        return fastest(load_backend, device)
    backend: Backend = import_backend(name, f"kvfold.backends.{_MODULES[name]}").create(device)
    return backend


def fastest(load: Callable[[str, torch.device], Loaded], device: torch.device) -> Loaded:
    """What "auto" stands for. Nothing else ever falls back."""
    if device.type in _FASTEST:
        try:
            return load(_FASTEST[device.type], device)
        except BackendUnavailable as error:
            _warn_once(f"{error} Using the much slower PyTorch backend.")
    return load("torch", device)


def import_backend(name: str, module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        remedy = f'Run pip install ".[{name}]" in a clone of kvfold' if name in _EXTRAS else "Reinstall kvfold"
        raise BackendUnavailable(f"The {name} backend cannot be loaded ({error}). {remedy}.") from error


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)
