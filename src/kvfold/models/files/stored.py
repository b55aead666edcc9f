"""A weight that is still in its file. It is read, and never mapped, so that no later change to the file reaches it."""

import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.matrices import Matrix
from kvfold.errors import InvalidInput

_LEAST_SHARE = 2 << 20


def damaged(path: object, cause: str) -> InvalidInput:
    return InvalidInput(f"Cannot read {path}: {cause}. Copy or download it again.")


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            status = path.stat()
        except OSError as error:
            raise damaged(path, str(error.strerror)) from error
        self.size, self._version = status.st_size, _version(status)
        self._spare = deque[NDArray[np.uint8]](maxlen=1)

    def read(self, offset: int, size: int) -> Tensor:
        data, step = self._buffer(size), max(-(-size // torch.get_num_threads()), _LEAST_SHARE)

        def fill(start: int) -> bool:
            part = data[start : start + step]
            with self.path.open("rb") as file:
                file.seek(offset + start)
                return file.readinto(part.data) == len(part) and _version(os.fstat(file.fileno())) == self._version

        try:
            with ThreadPoolExecutor() as pool:  # one core copies from the system's cache at half the speed of two
                others = pool.map(fill, range(step, size, step))
                is_whole = fill(0) and all(others)
        except OSError as error:
            raise damaged(self.path, str(error.strerror)) from error
        if not is_whole:
            raise InvalidInput(f"{self.path} changed while it was being read. Try again when it is complete.")
        return torch.from_numpy(data) if size else torch.empty(0, dtype=torch.uint8)

    def _buffer(self, size: int) -> NDArray[np.uint8]:
        """New memory can take longer to get than to fill, so that of the last weight that was dropped is used again."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) != size:
            memory = np.empty(size, np.uint8)  # NumPy asks for huge pages
        weakref.finalize(view := memory[:], _keep, weakref.ref(self._spare), memory)
        return view


def _keep(spare: Callable[[], deque[NDArray[np.uint8]] | None], memory: NDArray[np.uint8]) -> None:
    if (place := spare()) is not None:
        place.append(memory)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Stored:
    """`values` reads it as a tensor. If it is quantised, `matrices` reads it as it is, for the kernels.

    That is one matrix, except for experts' `gate_up_proj`, which is two.
    """

    shape: tuple[int, ...]
    bits: float  # that a value takes in the file
    values: Callable[[], Tensor]
    matrices: Callable[[], tuple[Matrix, ...]] | None = None
    dtype: torch.dtype | None = None  # if it is not quantised
    widened: str | None = None  # the name of its type, if no kernel takes that

    def __getitem__(self, everything: object) -> Tensor:
        """transformers reads a lazy tensor as `tensor[...]`."""
        return self.values()

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def changed(self, change: Callable[[Tensor], Tensor], shape: Sequence[int] | None = None) -> "Stored":
        """A function of its values, as floats."""
        return Stored(tuple(shape or self.shape), self.bits, lambda: change(self.values()), dtype=self.dtype)


def gate_and_up(gate: Stored, up: Stored) -> Stored:
    """transformers holds the two halves of its experts in one tensor."""
    experts, outputs, inputs = gate.shape
    first, second = gate.matrices, up.matrices
    return Stored(
        (experts, outputs + up.shape[1], inputs),
        (gate.bits + up.bits) / 2,
        lambda: torch.cat([gate.values(), up.values()], 1),
        (lambda: first() + second()) if first and second else None,
        gate.dtype and up.dtype,
        gate.widened or up.widened,
    )
