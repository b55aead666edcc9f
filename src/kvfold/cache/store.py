"""The pools that a cache and its forks draw their pages from."""

import threading
from typing import NamedTuple

import torch

from kvfold.backends import check_backend, load_backend
from kvfold.backends.base import Backend
from kvfold.backends.memory import Memory
from kvfold.checks import whole_number
from kvfold.formats import Layout
from kvfold.pages import Allocator, Budget


class Pool(NamedTuple):
    """All the pages of one layout on one device."""

    backend: Backend
    memory: Memory
    allocator: Allocator


class Store:
    def __init__(self, backend: str = "auto", max_bytes: int | None = None) -> None:
        check_backend(backend)
        self.budget = Budget(None if max_bytes is None else whole_number("max_bytes", max_bytes, 0))
        self.pools: dict[tuple[Layout, torch.device], Pool] = {}
        self.backend_name = backend
        self._lock = threading.Lock()

    def backend(self, device: torch.device) -> Backend:
        return load_backend(self.backend_name, device)

    def pool(self, layout: Layout, device: torch.device) -> Pool:
        with self._lock:
            if (layout, device) not in self.pools:
                backend = self.backend(device)
                memory = backend.new_memory(layout)
                allocator = Allocator(layout.page_bytes, layout.page_tokens, memory, self.budget)
                self.pools[layout, device] = Pool(backend, memory, allocator)
            return self.pools[layout, device]
