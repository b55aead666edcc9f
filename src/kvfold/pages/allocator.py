"""Hands out page ids, counts their references, and opens and closes slabs as they fill and empty."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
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

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock:
            self._drain()
            yield
        self._drain_unless_busy()

    def release(self, allocator: "Allocator", ids: Ids) -> None:
        # Finalisers call this, at any moment: even on a thread that already holds the lock.
        self._released.append((allocator, ids))
        self._drain_unless_busy()

    def _drain_unless_busy(self) -> None:
        while self._released and self._lock.acquire(blocking=False):
            try:
                self._drain()
            finally:
                self._lock.release()

    def _drain(self) -> None:
        while self._released:
            allocator, ids = self._released.popleft()
            allocator._release(ids)


class Allocator:
    """Pages of one size and one number of tokens."""

    def __init__(self, page_bytes: int, page_tokens: int, slabs: Slabs, budget: Budget) -> None:
        self.page_bytes = page_bytes
        self.page_tokens = page_tokens
        self.budget = budget
        self._slabs = slabs
        self._references = np.zeros(0, np.int32)
        self._slab_use = np.zeros(0, np.int64)

    @property
    def pages_in_use(self) -> int:
        with self.budget.locked():
            return int(self._slab_use.sum())

    def allocate(self, count: int) -> Ids:
        """`count` pages with one reference each. The lowest come first, so that high slabs can empty."""
        budget, size = self.budget, self._slabs.slab_pages
        cost = count * (self.page_bytes + ID_BYTES)
        with budget.locked():
            if budget.limit is not None and budget.used + cost > budget.limit:
                raise OutOfPages(
                    f"The cache needs {cost:,} more bytes, and has {budget.limit - budget.used:,} of its "
                    f"{budget.limit:,} left. Raise max_bytes, use a smaller format, or free a sequence or a fork."
                )
            self._make_room(count)
            slabs = np.flatnonzero(self._slab_use < size)
            slabs = slabs[: np.searchsorted(np.cumsum(size - self._slab_use[slabs]), count) + 1]
            candidates = (slabs[:, None] * size + np.arange(size)).ravel()
            ids: Ids = candidates[self._references[candidates] == 0][:count].astype(np.int32)
            self._open(slabs[self._slab_use[slabs] == 0].tolist() if count else [])
            self._references[ids] = 1
            np.add.at(self._slab_use, ids // size, 1)
            budget.used += cost
            return ids

    def retain(self, ids: Ids) -> None:
        with self.budget.locked():
            np.add.at(self._references, ids, np.int32(1))

    def release(self, ids: Ids) -> None:
        self.budget.release(self, ids)

    def is_shared(self, ids: Ids) -> NDArray[np.bool_]:
        with self.budget.locked():
            return self._references[ids] > 1

    def check_integrity(self, tables: list[Ids]) -> None:
        """Asserts that the references are exactly those of `tables`."""
        with self.budget.locked():
            listed = np.concatenate([np.zeros(0, np.int32), *(ids[ids >= 0] for ids in tables)])
            assert np.array_equal(np.bincount(listed, minlength=len(self._references)), self._references)
            in_use = (self._references > 0).reshape(-1, self._slabs.slab_pages).sum(1)
            assert np.array_equal(in_use, self._slab_use)

    def _make_room(self, count: int) -> None:
        size = self._slabs.slab_pages
        missing = count - (len(self._references) - int(self._slab_use.sum()))
        if missing > 0:
            added = max(-(-missing // size), len(self._slab_use))
            self._references = np.concatenate([self._references, np.zeros(added * size, np.int32)])
            self._slab_use = np.concatenate([self._slab_use, np.zeros(added, np.int64)])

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
        freed = ids[self._references[ids] == 0]
        if len(freed):
            slabs = np.unique(freed) // self._slabs.slab_pages
            np.subtract.at(self._slab_use, slabs, 1)
            self.budget.used -= len(slabs) * (self.page_bytes + ID_BYTES)
            for slab in set(slabs[self._slab_use[slabs] == 0].tolist()):
                self._slabs.close_slab(slab)
