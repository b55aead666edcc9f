"""Slabs, and the device's copies of the arrays that describe their pages."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import Counts, Ids
from kvfold.backends.memory import Memory, Slab, upload
from kvfold.formats import Layout


class Resident(NamedTuple):
    """An array [streams, n] on the device. A page table is there as the addresses of its pages."""

    source: "weakref.ref[Any]"  # whose callback forgets this
    data: Tensor  # its bytes
    rows: Counts  # [streams]: the address of each row
    room: Counts | None  # [streams], for a table: the slots before the first that has no page


class TritonMemory(Memory):
    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        self.resident: dict[int, Resident] = {}  # by the id of the array
        self._bases: dict[int, int] = {}

    def _bind(self, index: int, slab: Slab) -> Callable[[Any], object]:
        self._bases[index] = slab.data.data_ptr()
        return partial(self._bases.pop, index)

    def addresses(self, ids: Ids) -> tuple[Counts, Counts]:
        """Of the pages, and the room in each stream."""
        opened, size = self._bases.copy(), self.layout.page_bytes
        bases = np.zeros(max(opened, default=0) + 3, np.int64)  # with 0 at both ends, for ids outside the pool
        bases[1:][list(opened)] = list(opened.values())
        slabs = ids // self.slab_pages
        found = bases.take(slabs + 1, mode="clip")
        pages = np.pad(found != 0, ((0, 0), (0, 1))).argmin(1)
        return found + (ids - slabs * self.slab_pages) * np.int64(size), pages * self.layout.page_tokens


def make_resident(arrays: Iterable[tuple[Any, NDArray[Any], bool]]) -> None:
    """Each is a memory, an array, and whether that is a page table. Those that are new go in one upload.

    They are never changed, so each is sent once and forgotten when it dies.
    """
    new = {(memory, id(x)): (memory, x, is_table) for memory, x, is_table in arrays if id(x) not in memory.resident}
    if not new:
        return
    contents = [memory.addresses(x) if is_table else (x, None) for memory, x, is_table in new.values()]
    starts = np.cumsum([0, *(-(-x.nbytes // 16) * 16 for x, _ in contents)]).tolist()
    whole = np.zeros(starts[-1] + 16, np.uint8)
    for start, (x, _) in zip(starts, contents, strict=False):
        whole[start : start + x.nbytes].view(x.dtype)[:] = x.ravel()
    with torch.inference_mode(False):
        sent = upload(whole, next(iter(new))[0].device)
    for start, (x, room), (memory, source, _) in zip(starts, contents, new.values(), strict=False):
        rows = sent.data_ptr() + start + x.shape[1] * x.itemsize * np.arange(len(x))
        reference = weakref.ref(source, partial(memory.resident.pop, id(source)))
        memory.resident[id(source)] = Resident(reference, sent[start : start + x.nbytes], rows, room)
