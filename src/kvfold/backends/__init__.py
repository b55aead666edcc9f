"""Backends own page memory and run kernels. Each is imported when it is first asked for."""

import warnings
from functools import cache
from importlib import import_module

import torch

from kvfold.backends.base import Backend
from kvfold.errors import BackendUnavailable, InvalidInput

_MODULES = {"cpu": "native", "torch": "reference"}


def check_backend(name: str) -> None:
    if not isinstance(name, str) or (name != "auto" and name not in _MODULES):
        raise InvalidInput(f"Unknown backend {name!r}. Use auto, {', '.join(_MODULES)}.")


@cache
def load_backend(name: str, device: torch.device) -> Backend:
    """The backend called `name`, for tensors on `device`. Only "auto" ever falls back."""
    check_backend(name)
    if name == "auto":
        if device.type == "cpu":
            try:
                return load_backend("cpu", device)
            except BackendUnavailable as error:
                warnings.warn(f"{error} Using the much slower PyTorch backend.", stacklevel=2)
        return load_backend("torch", device)
    try:
        module = import_module(f"kvfold.backends.{_MODULES[name]}")
    except ImportError as error:
        raise BackendUnavailable(f"The {name} backend cannot be loaded ({error}). Reinstall kvfold.") from error
    backend: Backend = module.create(device)
    return backend
