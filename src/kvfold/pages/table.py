"""Immutable page tables. A table holds its pages for as long as it lives, so undoing a change is
keeping the old table, and nothing has to be freed by hand."""

from collections.abc import Callable, Iterable

import numpy as np

from kvfold.pages.allocator import ID_BYTES, Allocator, Counts, Ids


class _References:
    """One reference on each page of `ids`, shared by a table and its forks."""

    __slots__ = ("allocator", "holders", "ids", "owned", "tails_private")

    def __init__(self, allocator: Allocator, ids: Ids) -> None:
        """Takes over references that the caller has made."""
        self.allocator, self.ids, self.owned = allocator, ids, ids[ids >= 0]
        self.holders: set[int] = set()
        # True while the partly filled pages are known to be in no other table.
        self.tails_private = False

    def __del__(self) -> None:
        if len(self.owned):
            self.allocator.release(self.owned)


class PageTable:
    """`ids[stream]` lists the pages of one KV head of one batch row in order, padded with -1."""

    __slots__ = ("_references", "ids")

    def __init__(self, references: _References) -> None:
        self._references = references
        self.ids = references.ids
        references.holders.add(id(self))

    def __del__(self) -> None:
        self._references.holders.discard(id(self))

    @staticmethod
    def empty(allocator: Allocator, streams: int) -> "PageTable":
        return PageTable(_References(allocator, np.zeros((streams, 0), np.int32)))

    @property
    def allocator(self) -> Allocator:
        return self._references.allocator

    @property
    def is_writable(self) -> bool:
        """Whether tokens can go into the partly filled pages with no need to `reserve` first."""
        return self._references.tails_private and len(self._references.holders) == 1

    def fork(self) -> "PageTable":
        """The same pages for another writer, in constant time."""
        return PageTable(self._references)

    def select(self, streams: Counts) -> "PageTable":
        ids = self.ids[streams]
        return self.derive(np.ascontiguousarray(ids[:, (ids >= 0).any(0)]))

    def slice(self, first_pages: Counts | int, tokens: Counts) -> "PageTable":
        """For each stream, the pages from `first_pages` on that hold `tokens` tokens."""
        counts = self._pages_for(tokens)
        columns = np.arange(counts.max(initial=0))
        sources = np.minimum(np.reshape(first_pages, (-1, 1)) + columns, self.ids.shape[1] - 1)
        ids = self.ids[np.arange(len(counts))[:, None], sources]
        return self.derive(np.where(columns < counts[:, None], ids, np.int32(-1)))

    def reserve(self, stored: Counts, added: Counts | int, copy: Callable[[Ids, Ids], None]) -> "PageTable":
        """A table with room for `added` tokens after `stored`. It copies the shared pages among those."""
        have, need = self._pages_for(stored), self._pages_for(stored + added)
        shared = copied = (stored % self.allocator.page_tokens).nonzero()[0]
        if len(shared):
            if len(self._references.holders) == 1:
                shared = shared[self.allocator.is_shared(self.ids[shared, have[shared] - 1])]
            copied = shared if isinstance(added, int) else shared[added[shared] > 0]
            have[copied] -= 1
        table = self
        if count := sum((need - have).tolist()):
            ids = np.full((len(stored), max(need.tolist())), -1, np.int32)
            ids[:, : self.ids.shape[1]] = self.ids
            columns = np.arange(ids.shape[1])
            new = (columns >= have[:, None]) & (columns < need[:, None])
            ids[new] = -1
            fresh = self.allocator.allocate(count)
            self._retain(ids)
            ids[new] = fresh
            table = PageTable(_References(self.allocator, ids))
            if len(copied):
                copy(self.ids[copied, have[copied]], ids[copied, have[copied]])
        # Streams that take no token now keep their shared tails.
        table._references.tails_private = len(copied) == len(shared)
        return table

    def derive(self, ids: Ids) -> "PageTable":
        """A table of `ids`, which are all pages of this one."""
        self._retain(ids)
        return PageTable(_References(self.allocator, ids))

    def _retain(self, ids: Ids) -> None:
        if self.ids.size:
            self._references.tails_private = False
            self.allocator.retain(ids[ids >= 0])

    def _pages_for(self, tokens: Counts) -> Counts:
        size = self.allocator.page_tokens
        return (tokens + (size - 1)) // size


def held_bytes(tables: Iterable[PageTable]) -> int:
    """The bytes of the pages that `tables` list, each page counted once, and of the tables."""
    listed: dict[Allocator, list[Ids]] = {}
    for references in {table._references for table in tables}:
        if len(references.owned):
            listed.setdefault(references.allocator, []).append(references.owned)
    total = 0
    for allocator, parts in listed.items():
        ids = np.concatenate(parts)
        total += int(np.count_nonzero(np.bincount(ids))) * allocator.page_bytes + len(ids) * ID_BYTES
    return total
