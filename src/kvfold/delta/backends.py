"""The table of delta-rule backends. Each is imported when it is first asked for."""

import warnings
from functools import cache
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from kvfold.delta.call import Call
from kvfold.errors import BackendUnavailable, InvalidInput

_MODULES = {"cpu": "native", "torch": "reference", "triton": "triton_kernel", "webgpu": "webgpu"}
# What "auto" tries first on each type of device.
_PREFERRED = {"cpu": "cpu", "cuda": "triton"}


class DeltaBackend(Protocol):
    """What each module in the table provides."""

    def prepare(self, device: torch.device) -> None:
        """Raises BackendUnavailable unless it can serve tensors on `device`."""

    def run(self, call: Call, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output in v's dtype and a new float32 state, both contiguous. The call has rows and tokens."""


def check_name(name: str) -> None:
    if not isinstance(name, str) or (name != "auto" and name not in _MODULES):
        raise InvalidInput(f"Unknown backend {name!r} for the delta rule. Use auto, {', '.join(_MODULES)}.")


@cache
def load(name: str, device: torch.device) -> DeltaBackend:
    """Only "auto" ever falls back."""
    if name == "auto":
        try:
            return load(_PREFERRED.get(device.type, "torch"), device)
        except BackendUnavailable as error:
            warnings.warn(f"{error} Using the much slower PyTorch backend.", stacklevel=3)
            return load("torch", device)
    try:
        backend = cast(DeltaBackend, import_module(f"kvfold.delta.{_MODULES[name]}"))
    except ImportError as error:
        raise BackendUnavailable(f"The {name} backend cannot be loaded ({error}).") from error
    backend.prepare(device)
    return backend
