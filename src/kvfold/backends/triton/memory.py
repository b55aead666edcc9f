"""Slabs whose page tables are kept on the device, as addresses."""

import weakref
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import Counts, Ids
from kvfold.backends.memory import Memory, upload
from kvfold.formats import Layout


class DeviceTable(NamedTuple):
    source: "weakref.ref[Ids]"  # whose callback forgets this
    addresses: Tensor  # [streams, pages] int64
    rows: Counts  # [3, streams]: the address of each row, then the first and the last + 1 slot that has a page


class TritonMemory(Memory):
    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        self._tables: dict[int, DeviceTable] = {}

    def on_device(self, ids: Ids) -> DeviceTable:
        """Tables are never changed, so each is sent once and forgotten when it dies."""
        key, tables = id(ids), self._tables
        if (table := tables.get(key)) is None:
            slabs, places = np.divmod(ids.astype(np.int64), self.slab_pages)
            opened = {index: slab.data for index in np.unique(slabs).tolist() if (slab := self.opened(index))}
            bases = np.zeros(max(opened, default=0) + 2, np.int64)
            bases[list(opened)] = [slab.data_ptr() for slab in opened.values()]
            bases = bases[slabs.clip(-1, len(bases) - 1)]
            addresses = upload(bases + places * self.layout.page_bytes, self.device)
            before = (np.cumsum(bases != 0, 1) == 0).sum(1)
            end = (np.cumsum(bases == 0, 1) <= before[:, None]).sum(1)
            rows = addresses.data_ptr() + 8 * ids.shape[1] * np.arange(len(ids))
            size = self.layout.page_tokens
            rows = np.stack((rows, before * size, end * size))
            table = tables[key] = DeviceTable(weakref.ref(ids, partial(tables.pop, key)), addresses, rows)
        return table
