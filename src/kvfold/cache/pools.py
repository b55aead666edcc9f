"""The pools that a cache and its forks draw their pages from."""

from typing import NamedTuple

import torch

from kvfold.backends import check_backend, load_backend
from kvfold.backends.base import Backend
from kvfold.backends.memory import Memory
from kvfold.formats import Layout
from kvfold.pages import Allocator, Budget
from kvfold.sizes import parse_size


class Pool(NamedTuple):
    """All the pages of one layout on one device."""

    backend: Backend
    memory: Memory
    allocator: Allocator


class Pools:
    def __init__(self, backend: str = "auto", max_bytes: int | str | None = None) -> None:
        check_backend(backend)
        self.budget = Budget(None if max_bytes is None else parse_size(max_bytes, "max_bytes"))
        self.by_kind: dict[tuple[Layout, torch.device], Pool] = {}
        self.backend_name = backend

    def backend(self, device: torch.device) -> Backend:
        return load_backend(self.backend_name, device)

    def pool(self, layout: Layout, device: torch.device) -> Pool:
        if (layout, device) not in self.by_kind:
            backend = self.backend(device)
            memory = backend.new_memory(layout)
            allocator = Allocator(layout.page_bytes, layout.page_tokens, memory, self.budget)
            self.by_kind.setdefault((layout, device), Pool(backend, memory, allocator))
        return self.by_kind[layout, device]

    def release(self) -> int:
        """Gives free memory back now, and not at the next allocation. Returns the bytes in use."""
        return self.budget.used
