"""The table of delta-rule backends. Each is imported when it is first asked for."""

from functools import cache
from typing import Protocol, cast

import torch
from torch import Tensor

from kvfold.backends import fastest, import_backend
from kvfold.delta.call import Call
from kvfold.errors import InvalidInput

_MODULES = {"cpu": "native", "torch": "reference", "triton": "triton_kernel", "webgpu": "webgpu"}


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
    if name == "auto":
        return fastest(load, device)
    backend = cast(DeltaBackend, import_backend(name, f"kvfold.delta.{_MODULES[name]}"))
    backend.prepare(device)
    return backend
