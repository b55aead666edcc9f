"""Page memory in slabs: growing copies nothing, and free memory goes back to the system."""

import math
import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.errors import OutOfPages
from kvfold.formats import Layout

_HUGE_PAGE = 2 << 20
_DEVICE_SLAB = 16 << 20
_SLACK = 64  # vector loads may run past the last page


class Slab:
    """The tables that list its pages keep it alive."""

    def __init__(self, data: Any, region: mmap.mmap | None = None, offset: int = 0) -> None:
        self.data, self.region, self.offset = data, region, offset


class Memory:
    """The pages of one layout on one device, as uint8 tensors."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        self.slab_pages = ((_HUGE_PAGE if device.type == "cpu" else _DEVICE_SLAB) - _SLACK) // layout.page_bytes
        self._slabs: dict[int, weakref.ref[Slab]] = {}

    def opened(self, index: int) -> Slab | None:
        return self._slabs[index]() if index in self._slabs else None

    def slab(self, index: int) -> Slab:
        if (slab := self.opened(index)) is None:
            try:
                # A slab made during inference mode has to stay writable after it.
                with torch.inference_mode(False):
                    slab = self._new_slab(index)
            except (OSError, MemoryError, torch.OutOfMemoryError) as error:
                raise OutOfPages(
                    f"There is no memory left on {self.device} for the cache. Use a smaller format or a shorter text."
                ) from error
            self._slabs[index] = weakref.ref(slab, self._bind(index, slab))
        return slab

    def discard(self, index: int, first: int, stop: int) -> None:
        if (slab := self.opened(index)) and slab.region:
            start = -(-first * self.layout.page_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            end = stop * self.layout.page_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            if start < end:
                _advise(slab.region, "MADV_NOHUGEPAGE")  # or the system would fill the holes again
                _advise(slab.region, "MADV_DONTNEED", slab.offset + start, end - start)

    def _new_slab(self, index: int) -> Slab:
        if self.device.type == "cpu":
            return _map_slab(huge=index > 0)  # the first takes small pages, so that a small cache stays small
        return Slab(torch.empty(_DEVICE_SLAB, dtype=torch.uint8, device=self.device))

    def _bind(self, index: int, slab: Slab) -> Callable[[Any], object] | None:
        """Tells the kernels of a slab. Returns what to call at its end, which must not be Python code."""
        return None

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
            slab = self.slab(index).data[: self.slab_pages * self.layout.page_bytes].view(self.slab_pages, -1)
            on_device = upload(np.stack((places[positions], positions)), self.device)
            yield slab, on_device[0], on_device[1]


def upload(array: NDArray[np.generic], device: torch.device, into: Tensor | None = None) -> Tensor:
    """The array on `device`. A copy to CUDA goes through pinned memory, so that the host does not wait for it."""
    x, is_cuda = torch.from_numpy(np.ascontiguousarray(array)), device.type == "cuda"
    x = x.pin_memory() if is_cuda else x
    return x.to(device, non_blocking=is_cuda) if into is None else into.copy_(x, non_blocking=is_cuda)


def _copy_rows(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    if source.is_cpu and target.is_cpu:  # NumPy copies whole rows, where PyTorch goes byte by byte
        target.numpy()[target_rows.numpy()] = source.numpy()[source_rows.numpy()]
    else:
        target[target_rows] = source[source_rows]


def map_bytes(shape: tuple[int, ...]) -> Tensor:
    """For what every step reads from end to end. In huge pages where it fills them, since that is faster."""
    size = math.prod(shape)
    with torch.inference_mode(False):
        slab = _map_slab(False, size)
        assert slab.region is not None
        if size >= _HUGE_PAGE:
            _advise(slab.region, "MADV_HUGEPAGE", slab.offset, size // _HUGE_PAGE * _HUGE_PAGE)
        return torch.frombuffer(slab.region, dtype=torch.uint8, count=size, offset=slab.offset).view(shape)


def _map_slab(huge: bool, size: int = _HUGE_PAGE) -> Slab:
    """Straight from the system, because malloc would keep freed slabs resident."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    _advise(region, "MADV_HUGEPAGE" if huge else "MADV_NOHUGEPAGE")
    return Slab(whole[start : start + size], region, start)


def _advise(region: mmap.mmap, advice: str, *extent: int) -> None:
    with suppress(AttributeError, OSError):  # not every system takes it
        region.madvise(getattr(mmap, advice), *extent)
