"""Immutable page tables. A table holds its pages for as long as it lives, so undoing a change is keeping the old
table, a fork is the same table, and nothing has to be freed by hand."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvfold.pages.allocator import ID_BYTES, Allocator, Ids


class PageTable:
    """`ids[stream]` lists the pages of one KV head in order, padded with -1. A stream's last page is its tail."""

    __slots__ = ("__weakref__", "_slabs", "_writers", "allocator", "has_own_tails", "ids")

    def __init__(self, allocator: Allocator, ids: Ids, sources: Iterable["PageTable"] = ()) -> None:
        """Each of `ids` is -1, NEW, or a page of one of the `sources`."""
        self.allocator, self.ids = allocator, ids
        self.has_own_tails = False  # True while the partly filled pages are known to be in no other table
        self._writers: dict[weakref.ref[Any], int] = {}
        if ids.size:
            allocator.budget.locked(self._register, sources)

    def claim(self, holder: object, writer: object, generation: int) -> bool:
        """Whether `writer` may go on in the tails where `holder`, the result of `generation` appends to them, ends.

        It may unless something else that lives has gone further. So of two forks, the second to write copies.
        """
        # Entered before looking, so that two threads cannot both see nobody.
        self.enter(writer, generation + 1)
        for other, reached in self._writers.copy().items():
            if reached > generation and other() not in (writer, holder):
                del self._writers[weakref.ref(writer)]
                return False
        return True

    def enter(self, writer: object, generation: int) -> None:
        self._writers[weakref.ref(writer, self._writers.pop)] = generation

    def shared_tails(self, tails: Ids) -> NDArray[np.bool_]:
        """Which of them are in another table too. Only the holder of the claim asks."""
        return self.allocator.budget.locked(self._shared_tails, tails)

    def _shared_tails(self, tails: Ids) -> NDArray[np.bool_]:
        shared = self.allocator.is_shared(tails)
        self.has_own_tails = not shared.any()
        return shared

    def _register(self, sources: Iterable["PageTable"]) -> None:
        for source in sources:
            source.has_own_tails = False
        self._slabs = self.allocator.register(self, self.ids)


def held_bytes(tables: Iterable[PageTable]) -> int:
    """The bytes of the pages that `tables` list, each page counted once, and of the tables."""
    listed: dict[Allocator, list[Ids]] = {}
    for table in set(tables):
        listed.setdefault(table.allocator, []).append(table.ids[table.ids >= 0])
    total = 0
    for allocator, parts in listed.items():
        ids = np.concatenate(parts)
        total += int(np.count_nonzero(np.bincount(ids))) * allocator.page_bytes + len(ids) * ID_BYTES
    return total
