"""Refuses a model that cannot fit in memory, before its weights are read, and tidies up after one that does."""

import ctypes
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from kvfold.errors import InvalidInput
from kvfold.sizes import readable_bytes

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory(device: torch.device) -> int:
    """Weights pass through the host's memory on their way to a GPU."""
    memory = psutil.virtual_memory()
    # macOS makes room by compressing and swapping other programs, without a limit that is known beforehand.
    free: int = memory.total if sys.platform == "darwin" else memory.available + psutil.swap_memory().free
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = min(free, torch.cuda.mem_get_info(device)[0] + unused)
    return free


def release_heap() -> None:
    """glibc keeps what was freed while a tokenizer was built and weights were read, which is a few hundred MB."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def check_room(name: str, needs: Mapping[str | None, float], weights: str | None, device: torch.device) -> None:
    """`needs` has the bytes for each value of `weights`, from the widest down."""
    if needs[weights] <= (free := free_memory(device)):
        return
    if fitting := [format for format, size in needs.items() if format and size <= free]:
        way_out = f"It fits with --weights {fitting[0]}, in {readable_bytes(needs[fitting[0]])}."
    else:
        way_out = "No --weights would make it fit. Use a smaller model or file."
    raise InvalidInput(
        f"The weights of {name} need {readable_bytes(needs[weights])} of memory, and "
        f"{readable_bytes(max(free, 0))} is free. {way_out}"
    )
