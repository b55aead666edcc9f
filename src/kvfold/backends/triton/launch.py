"""Where Triton can run, and starting a kernel there."""

import sys
import threading
from typing import Any

import numpy as np
import torch
import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]

from kvfold.errors import BackendUnavailable

INTERPRETED: bool = triton.knobs.runtime.interpret if hasattr(triton, "knobs") else False

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
_NOTICE_SECONDS = 0.5  # a launch that takes longer is compiling, and not just reading Triton's cache
_launched: set[tuple[Any, ...]] = set()
_interpreter = threading.Lock()  # it keeps the running program's id in a global

if VERSION < (3, 7):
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
        if (variant := (kernel.fn, *arguments[kernel.constexprs[0] :])) in _launched:
            start(kernel, grid, arguments, options)
        else:
            _start_first(kernel, grid, arguments, options)
            _launched.add(variant)


def _start_first(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    notice = f"kvfold is compiling its {kernel.__name__.replace('_', ' ')} for this GPU. Later runs reuse the result.\n"
    timer = threading.Timer(_NOTICE_SECONDS, print, [notice], {"end": "", "file": sys.stderr, "flush": True})
    try:
        timer.start()
        start(kernel, grid, arguments, options)
    except triton.OutOfResources as error:
        raise BackendUnavailable(
            f"This GPU has too little {error.name} for heads of this size and dtype. Use backend='torch'."
        ) from error
    finally:
        timer.cancel()


def start(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Apart from `launch`, so that a test can compile in its place."""
    kernel[grid](*arguments, **options)


def triton_type(dtype: torch.dtype) -> Any:
    return getattr(triton.language, str(dtype).removeprefix("torch."))
