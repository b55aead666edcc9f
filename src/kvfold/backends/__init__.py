"""The registry of backends. A backend owns page memory and runs kernels, and is imported when first asked for."""

import warnings
from functools import cache
from importlib import import_module

import torch

from kvfold.backends.base import Backend
from kvfold.errors import BackendUnavailable, InvalidInput

_PACKAGES = {"cpu": "cpu", "torch": "pytorch", "triton": "triton", "webgpu": "webgpu"}
_FASTEST = {"cpu": "cpu", "cuda": "triton"}
_EXTRAS = ("triton", "webgpu")


def check_backend(name: str) -> None:
    if not isinstance(name, str) or (name != "auto" and name not in _PACKAGES):
        raise InvalidInput(f"Unknown backend {name!r}. Use auto, {', '.join(_PACKAGES)}.")


@cache
def load_backend(name: str, device: torch.device) -> Backend:
    """The backend called `name`, for tensors on `device`. Only "auto" ever falls back."""
    check_backend(name)
    if name == "auto":
        try:
            return load_backend(_FASTEST.get(device.type, "torch"), device)
        except BackendUnavailable as error:
            _warn_once(f"{error} Using the much slower PyTorch backend.")
            return load_backend("torch", device)
    try:
        backend: Backend = import_module(f"kvfold.backends.{_PACKAGES[name]}").create(device)
    except ImportError as error:
        remedy = f'Run pip install ".[{name}]" in a clone of kvfold' if name in _EXTRAS else "Reinstall kvfold"
        raise BackendUnavailable(f"The {name} backend cannot be loaded ({error}). {remedy}.") from error
    return backend


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)
