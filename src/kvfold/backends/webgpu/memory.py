"""Slabs as WebGPU buffers. A dispatch binds one at a time, so a pool may be far larger than a binding."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import Ids
from kvfold.backends.memory import Memory, Slab
from kvfold.backends.ranges import require
from kvfold.backends.webgpu.device import Buffer, open_device
from kvfold.formats import Layout

_LARGEST_BUFFER = 16 << 20


def buffer_bytes() -> int:
    """The size of a slab, and the most that one step of a call uploads or downloads."""
    return min(_LARGEST_BUFFER, open_device().max_binding_bytes)


class WebGPUMemory(Memory):
    def __init__(self, layout: Layout, most_pages: int | None = None) -> None:
        super().__init__(layout, torch.device("cpu"))
        fitting = buffer_bytes() // layout.page_bytes
        self.slab_pages = min(fitting, most_pages or fitting)
        self.scratch: list[Slab] = []  # slabs that no table holds

    def _new_slab(self, index: int) -> Slab:
        return Slab(open_device().zeros(self.slab_pages * self.layout.page_bytes))

    def read(self, ids: Ids) -> Tensor:
        device, size = open_device(), self.layout.page_bytes
        pages = torch.zeros(len(ids), size, dtype=torch.uint8)
        for first in range(0, len(ids), self.slab_pages):
            some = ids[first : first + self.slab_pages]
            # Gathered on the device, because each download waits for it.
            gathered, commands = device.zeros(len(some) * size), device.raw.create_command_encoder()
            for slab, place, run in self._runs(some):
                commands.copy_buffer_to_buffer(slab, place * size, gathered, run.start * size, len(run) * size)
            device.raw.queue.submit([commands.finish()])
            pages[first : first + len(some)] = device.download(gathered, torch.uint8).view(-1, size)
        return pages

    def write(self, ids: Ids, pages: Tensor) -> None:
        for slab, place, run in self._runs(ids):
            open_device().write(slab, pages[run.start : run.stop], place * self.layout.page_bytes)

    def locate(self, ids: Ids) -> list[tuple[Buffer, NDArray[np.intp], Ids]]:
        """For each slab with some of the pages: which of `ids` those are, and the word at which each starts."""
        slabs, places = np.divmod(ids, self.slab_pages)
        used = np.unique(slabs).tolist()
        require(all(map(self.opened, used)), "a page id is not in the pool")
        found = [(self.slab(slab).data, np.flatnonzero(slabs == slab)) for slab in used]
        return [(slab, which, places[which] * (self.layout.page_bytes // 4)) for slab, which in found]

    def _runs(self, ids: Ids) -> Iterator[tuple[Buffer, int, range]]:
        """Pages that follow each other both in `ids` and in a slab."""
        starts = np.flatnonzero((np.diff(ids, prepend=-3) != 1) | (ids % self.slab_pages == 0)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(ids)], strict=False):
            slab, place = divmod(int(ids[start]), self.slab_pages)
            if slab >= 0:
                yield self.slab(slab).data, place, range(start, stop)
