"""Where Triton can run, and starting a kernel there."""

import sys
import threading
from functools import cache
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
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device, wherever the tensors are
            return launch(kernel, grid, device, *arguments, **options)
    variant = kernel.fn, arguments[_first_constant(kernel.fn) :]
    try:
        if variant in _launched or INTERPRETED:
            start(kernel, grid, arguments, options)
        else:
            _start_first(kernel, grid, arguments, options)
            _launched.add(variant)
    except triton.OutOfResources as error:
        raise BackendUnavailable(
            f"This GPU has too little {error.name} for heads of this size and dtype. Use backend='torch'."
        ) from error


def start(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Apart from `launch`, so that a test can compile in its place."""
    if INTERPRETED:
        # Masked lanes compute with infinities, which a GPU does not remark on.
        with _interpreter, np.errstate(all="ignore"):
            kernel[grid](*arguments, **options)
    else:
        kernel[grid](*arguments, **options)


def _start_first(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    notice = f"kvfold is compiling its {kernel.__name__.replace('_', ' ')} for this GPU. Later runs reuse the result.\n"
    timer = threading.Timer(_NOTICE_SECONDS, print, [notice], {"end": "", "file": sys.stderr, "flush": True})
    try:
        timer.start()
        start(kernel, grid, arguments, options)
    finally:
        timer.cancel()


@cache
def _first_constant(function: Any) -> int:
    """A kernel's constants are its last parameters, and only they have annotations."""
    return int(function.__code__.co_argcount - len(function.__annotations__))


def triton_type(dtype: torch.dtype) -> Any:
    return getattr(triton.language, str(dtype).removeprefix("torch."))
