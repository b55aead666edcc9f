"""Page memory in slabs: growing copies nothing, and an empty slab goes back to the system."""

import mmap
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.errors import OutOfPages
from kvfold.formats import Layout

_HUGE_PAGE = 2 << 20
_DEVICE_SLAB = 16 << 20
_SLACK = 64  # vector loads may run past the last page


class Memory:
    """The pages of one layout on one device, as uint8 tensors."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        self._slab_bytes = _HUGE_PAGE if device.type == "cpu" else _DEVICE_SLAB
        self.slab_pages = (self._slab_bytes - _SLACK) // layout.page_bytes
        self.slabs: dict[int, Tensor] = {}

    def open_slab(self, index: int) -> None:
        try:
            # A slab made during inference mode has to stay writable after it.
            with torch.inference_mode(False):
                if self.device.type == "cpu":
                    # The first slab takes small pages, so that a small cache stays small.
                    self.slabs[index] = _map_slab(huge=index > 0)
                else:
                    self.slabs[index] = torch.empty(self._slab_bytes, dtype=torch.uint8, device=self.device)
        except (OSError, MemoryError, torch.OutOfMemoryError) as error:
            raise OutOfPages(
                f"There is no memory left on {self.device} for the cache. Use a smaller format or a shorter text."
            ) from error

    def close_slab(self, index: int) -> None:
        del self.slabs[index]

    def read(self, ids: NDArray[np.int32]) -> Tensor:
        """A copy of the pages, [len(ids), page_bytes]. An id of -1 reads as zeros."""
        pages = torch.zeros(len(ids), self.layout.page_bytes, dtype=torch.uint8, device=self.device)
        for slab, places, positions in self._by_slab(ids):
            _copy_rows(slab, places, pages, positions)
        return pages

    def write(self, ids: NDArray[np.int32], pages: Tensor) -> None:
        for slab, places, positions in self._by_slab(ids):
            _copy_rows(pages, positions, slab, places)

    def copy(self, sources: NDArray[np.int32], targets: NDArray[np.int32]) -> None:
        self.write(targets, self.read(sources))

    def _by_slab(self, ids: NDArray[np.int32]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        slabs, places = np.divmod(ids.astype(np.int64), self.slab_pages)
        for index in set(slabs.tolist()) - {-1}:
            positions = np.flatnonzero(slabs == index)
            slab = self.slabs[index][: self.slab_pages * self.layout.page_bytes].view(self.slab_pages, -1)
            on_device = upload(np.stack((places[positions], positions)), self.device)
            yield slab, on_device[0], on_device[1]


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """The array on `device`. A copy to CUDA goes through pinned memory, so that the host does not wait for it."""
    x = torch.from_numpy(np.ascontiguousarray(array))
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def _copy_rows(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    if source.is_cpu and target.is_cpu:  # NumPy copies whole rows, where PyTorch goes byte by byte
        target.numpy()[target_rows.numpy()] = source.numpy()[source_rows.numpy()]
    else:
        target[target_rows] = source[source_rows]


def _map_slab(huge: bool) -> Tensor:
    """Straight from the system, because malloc would keep freed slabs resident."""
    region = mmap.mmap(-1, 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    with suppress(AttributeError, OSError):  # only Linux takes this advice
        region.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return whole[start : start + _HUGE_PAGE]
