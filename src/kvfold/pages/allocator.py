"""Hands out page ids, counts their references, and opens and closes slabs as they fill and empty."""

import heapq
import threading
from collections import deque
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvfold.errors import OutOfPages

Ids = NDArray[np.int32]
Counts = NDArray[np.int64]

ID_BYTES = 4


class Slabs(Protocol):
    """The memory behind the ids: page `n` lies in slab `n // slab_pages`."""

    slab_pages: int

    def open_slab(self, index: int) -> None: ...

    def close_slab(self, index: int) -> None: ...


class Budget:
    """The byte limit and the lock that a cache's allocators share, with those of its forks."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.used = 0
        self._lock = threading.Lock()
        self._released: deque[tuple[Allocator, Ids]] = deque()

    def __enter__(self) -> None:
        self._drain_unless_busy()
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        self._drain_unless_busy()

    def release(self, allocator: "Allocator", ids: Ids) -> None:
        # Finalisers call this, at any moment: even on a thread that already holds the lock.
        self._released.append((allocator, ids))
        self._drain_unless_busy()

    def _drain_unless_busy(self) -> None:
        while self._released and self._lock.acquire(blocking=False):
            try:
                while self._released:
                    allocator, ids = self._released.popleft()
                    allocator._release(ids)
            finally:
                self._lock.release()


class Allocator:
    """Pages of one size and one number of tokens."""

    def __init__(self, page_bytes: int, page_tokens: int, slabs: Slabs, budget: Budget) -> None:
        self.page_bytes = page_bytes
        self.page_tokens = page_tokens
        self.budget = budget
        self._slabs = slabs
        self._references = np.zeros(0, np.int32)
        self._slab_use: list[int] = []
        self._free: list[int] = []  # a heap

    @property
    def pages_in_use(self) -> int:
        with self.budget:
            return sum(self._slab_use)

    def allocate(self, count: int) -> Ids:
        """`count` pages with one reference each. The lowest come first, so that high slabs can empty."""
        budget, size = self.budget, self._slabs.slab_pages
        cost = count * (self.page_bytes + ID_BYTES)
        with budget:
            if budget.limit is not None and budget.used + cost > budget.limit:
                raise OutOfPages(
                    f"The cache needs {cost:,} more bytes, and has {budget.limit - budget.used:,} of its "
                    f"{budget.limit:,} left. Raise max_bytes, use a smaller format, or free a sequence or a fork."
                )
            while len(self._free) < count:
                self._add_slab()
            pages = [heapq.heappop(self._free) for _ in range(count)]
            try:
                self._open([slab for slab in sorted({page // size for page in pages}) if not self._slab_use[slab]])
            except BaseException:
                for page in pages:
                    heapq.heappush(self._free, page)
                raise
            for page in pages:
                self._slab_use[page // size] += 1
            ids = np.array(pages, np.int32)
            self._references[ids] = 1
            budget.used += cost
            return ids

    def retain(self, ids: Ids) -> None:
        with self.budget:
            np.add.at(self._references, ids, np.int32(1))

    def release(self, ids: Ids) -> None:
        self.budget.release(self, ids)

    def is_shared(self, ids: Ids) -> NDArray[np.bool_]:
        with self.budget:
            return self._references[ids] > 1

    def check_integrity(self, tables: list[Ids]) -> None:
        """Asserts that the references are exactly those of `tables`."""
        with self.budget:
            listed = np.concatenate([np.zeros(0, np.int32), *(ids[ids >= 0] for ids in tables)])
            assert np.array_equal(np.bincount(listed, minlength=len(self._references)), self._references)
            in_use = (self._references > 0).reshape(-1, self._slabs.slab_pages).sum(1)
            assert in_use[: len(self._slab_use)].tolist() == self._slab_use
            assert len(set(self._free)) + in_use.sum() == len(self._slab_use) * self._slabs.slab_pages

    def _add_slab(self) -> None:
        size = self._slabs.slab_pages
        first = len(self._slab_use) * size
        if first == len(self._references):
            self._references = np.concatenate([self._references, np.zeros(max(first, size), np.int32)])
        self._free.extend(range(first, first + size))  # larger than all the rest, so still a heap
        self._slab_use.append(0)

    def _open(self, slabs: list[int]) -> None:
        for done, slab in enumerate(slabs):
            try:
                self._slabs.open_slab(slab)
            except BaseException:
                for opened in slabs[:done]:
                    self._slabs.close_slab(opened)
                raise

    def _release(self, ids: Ids) -> None:
        np.subtract.at(self._references, ids, np.int32(1))
        for page in set(ids[self._references[ids] == 0].tolist()):
            slab = page // self._slabs.slab_pages
            heapq.heappush(self._free, page)
            self.budget.used -= self.page_bytes + ID_BYTES
            self._slab_use[slab] -= 1
            if not self._slab_use[slab]:
                self._slabs.close_slab(slab)
