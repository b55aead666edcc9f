"""Hands out page ids, and takes them back when no table lists them.

Python can be interrupted between any two bytecodes. So the only truth here is the register of live tables, which one
assignment changes. All else is derived from it, and is derived again after an interrupt.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvfold.errors import OutOfPages

Ids = NDArray[np.int32]
Counts = NDArray[np.int64]
Result = TypeVar("Result")

NEW = -2  # in a table that is being made: a page to allocate
ID_BYTES = 4
# Free pages stay resident up to this, and an eighth of those in use, since decoding takes them again at once.
_IDLE_BYTES = 1 << 20


class Slabs(Protocol):
    """The memory behind the ids: page `n` lies in slab `n // slab_pages`."""

    slab_pages: int

    def slab(self, index: int) -> object:
        """Opens it if need be. It goes back to the system with its last reference."""

    def discard(self, index: int, first: int, stop: int) -> None:
        """Gives some pages of a slab back to the system."""


class Budget:
    """The byte limit and the lock that a cache's allocators share, with those of its forks."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.peak = 0  # the most bytes that were in use at once
        self.allocators: list[weakref.ref[Allocator]] = []
        self._held: list[tuple[weakref.ref[Any], int]] = []
        self._lock = threading.RLock()

    @property
    def used(self) -> int:
        """Asking also takes back the pages of dead tables."""
        return self.locked(self._count)

    def hold(self, owner: object, nbytes: int, purpose: str, way_out: str) -> None:
        """Counts bytes that lie in no page, for as long as their `owner` lives."""

        def add() -> None:
            self.check_room(nbytes, f" for {purpose}", way_out)
            self._held.append((weakref.ref(owner), nbytes))
            self.peak = max(self.peak, self.used)

        self.locked(add)

    def check_room(self, cost: int, purpose: str = "", way_out: str = "use a smaller format") -> None:
        if (limit := self.limit) is not None and cost > (left := limit - self.used):
            raise OutOfPages(
                f"The cache needs {cost:,} more bytes{purpose}, and has {left:,} of its {limit:,} left. "
                f"Raise max_bytes, {way_out}, or free a sequence or a fork."
            )

    def locked(self, action: Callable[..., Result], *arguments: Any) -> Result:
        if self._lock._is_owned():  # type: ignore[attr-defined]
            return action(*arguments)
        try:
            with self._lock:
                return action(*arguments)
        except BaseException:
            # An interrupt can land between the end of the block and its release.
            if self._lock._is_owned():  # type: ignore[attr-defined]
                self._lock.release()
            raise

    def _count(self) -> int:
        self._held = [(owner, nbytes) for owner, nbytes in self._held if owner() is not None]
        pages = sum(each.collect() for reference in self.allocators if (each := reference()))
        return pages + sum(nbytes for _, nbytes in self._held)


class Allocator:
    """Pages of one size and one number of tokens. Its methods need the budget's lock."""

    def __init__(self, page_bytes: int, page_tokens: int, slabs: Slabs, budget: Budget) -> None:
        self.page_bytes, self.page_tokens, self.budget = page_bytes, page_tokens, budget
        self._slabs = slabs
        self._tables: dict[weakref.ref[Any], Ids] = {}
        self._dead: deque[weakref.ref[Any]] = deque()
        self._is_whole = True  # False while the rest may disagree with the tables
        self._references = np.zeros(1, np.int32)  # the last counts the -1 that pads a table
        self._is_idle = np.zeros(1, np.bool_)  # free, and perhaps resident
        self._free = np.zeros(0, np.int32)  # some of the free pages, lowest first
        self._in_use = 0
        budget.allocators.append(weakref.ref(self))

    def register(self, table: object, ids: Ids) -> list[object]:
        """Puts free pages in place of NEW. `table` then holds all of `ids` while it lives, and has to keep the
        slabs that this returns."""
        self.collect()
        if count := int(np.count_nonzero(new := ids == NEW)):
            ids[new] = fresh = self._lowest_free(count)
        size = self._slabs.slab_pages
        slabs = [self._slabs.slab(index) for index in np.bincount(ids.ravel() // size + 1)[1:].nonzero()[0].tolist()]
        self._is_whole = False
        # The callback is no Python code, in which an interrupt would be lost.
        self._tables[weakref.ref(table, self._dead.append)] = ids
        np.add.at(self._references, ids.ravel(), np.int32(1))
        if count:
            self._free, self._in_use, self._is_idle[fresh] = self._free[count:], self._in_use + count, False
        self._is_whole = True
        if count:
            self.budget.peak = max(self.budget.peak, self.budget.used)
        return slabs

    def is_shared(self, ids: Ids) -> NDArray[np.bool_]:
        self.collect()
        return self._references[ids] > 1

    def collect(self) -> int:
        """Frees what only dead tables listed. Returns the bytes in use."""
        if self._dead or not self._is_whole:
            was_whole, self._is_whole = self._is_whole, False
            dead = [self._tables.pop(self._dead.popleft(), None) for _ in range(len(self._dead))]
            if was_whole:
                released = _joined(ids for ids in dead if ids is not None)
                np.subtract.at(self._references, released, np.int32(1))
            else:
                released = self._recount()
            if len(freed := released[(self._references[released] == 0) & (released >= 0)]):
                self._in_use, self._free = int(np.count_nonzero(self._references[:-1])), self._free[:0]
                self._is_idle[freed] = True
                self._discard_idle_pages()
            self._is_whole = True
        return self._in_use * (self.page_bytes + ID_BYTES)

    def _recount(self) -> Ids:
        """After an interrupt. Returns every page, since any may have come free."""
        self._tables = {table: ids for table, ids in self._tables.items() if table() is not None}
        self._references[:], self._is_idle = 0, np.zeros(len(self._references), np.bool_)
        np.add.at(self._references, _joined(self._tables.values()), np.int32(1))
        self._in_use, self._free = int(np.count_nonzero(self._references[:-1])), self._free[:0]
        return np.arange(len(self._references) - 1, dtype=np.int32)

    def _lowest_free(self, count: int) -> Ids:
        self.budget.check_room(count * (self.page_bytes + ID_BYTES))
        if len(self._free) < count:
            if (known := len(self._references) - 1) < self._in_use + count:
                size, self._is_whole = self._slabs.slab_pages, False
                more = -(-max(known // 2, count) // size) * size + 1
                self._references = np.pad(self._references[:-1], (0, more))
                self._is_idle = np.pad(self._is_idle[:-1], (0, more))
                self._is_whole = True
            self._free = np.flatnonzero(self._references[:-1] == 0).astype(np.int32)
        return self._free[:count]

    def _discard_idle_pages(self) -> None:
        if np.count_nonzero(self._is_idle) > _IDLE_BYTES // self.page_bytes + self._in_use // 8:
            size = self._slabs.slab_pages
            for index in np.flatnonzero(self._is_idle[:-1].reshape(-1, size).any(1)).tolist():
                is_free = self._references[index * size : (index + 1) * size] == 0
                for first, stop in np.flatnonzero(np.diff(is_free, prepend=False, append=False)).reshape(-1, 2):
                    self._slabs.discard(index, int(first), int(stop))
            self._is_idle[:] = False


def _joined(tables: Iterable[Ids]) -> Ids:
    return np.concatenate([np.zeros(0, np.int32), *(ids.ravel() for ids in tables)])
