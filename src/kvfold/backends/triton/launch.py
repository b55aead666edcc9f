"""Where Triton can run, and starting a kernel there."""

import threading
from typing import Any

import numpy as np
import torch
import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]

from kvfold.errors import BackendUnavailable

INTERPRETED: bool = triton.knobs.runtime.interpret if hasattr(triton, "knobs") else False

_OLDEST_TRITON = (3, 7)
_interpreter = threading.Lock()  # it keeps the running program's id in a global

if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
    raise ImportError(f"it needs Triton 3.7 or later, not {triton.__version__}")


def check_device(device: torch.device) -> None:
    if isinstance(triton.language.sum, triton.JITFunction) == INTERPRETED:
        raise BackendUnavailable("TRITON_INTERPRET changed after Triton was imported. Set it before Python starts.")
    if INTERPRETED:
        if device.type != "cpu":
            raise BackendUnavailable(f"Triton's interpreter cannot read pages on {device}. Unset TRITON_INTERPRET.")
    elif device.type != "cuda":
        raise BackendUnavailable(
            f"The triton backend needs CUDA tensors, not ones on {device}. Use backend='auto', or set "
            "TRITON_INTERPRET=1 before Python starts to run the kernels slowly on the CPU."
        )
    elif torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        raise BackendUnavailable(
            "The triton backend needs an NVIDIA GPU of compute capability 8.0 or later. Use backend='torch'."
        )


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any) -> None:
    if INTERPRETED:
        # Masked lanes compute with infinities, which a GPU does not remark on.
        with _interpreter, np.errstate(all="ignore"):
            start(kernel, grid, arguments, options)
        return
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        try:
            start(kernel, grid, arguments, options)
        except triton.OutOfResources as error:
            raise BackendUnavailable(
                f"This GPU has too little {error.name} for heads of this size and dtype. Use backend='torch'."
            ) from error


def start(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Apart from `launch`, so that a test can compile in its place."""
    kernel[grid](*arguments, **options)


def triton_type(dtype: torch.dtype) -> Any:
    return getattr(triton.language, str(dtype).removeprefix("torch."))
