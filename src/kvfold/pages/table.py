"""Immutable page tables. A table holds its pages for as long as it lives, so undoing a change is
keeping the old table, and nothing has to be freed by hand."""

from collections.abc import Callable, Iterable

import numpy as np

from kvfold.pages.allocator import ID_BYTES, Allocator, Counts, Ids


class _References:
    """One reference on each page of `ids`, shared by a table and its forks."""

    __slots__ = ("allocator", "holders", "ids", "owned", "tails_private")

    def __init__(self, allocator: Allocator, ids: Ids) -> None:
        self.owned: Ids | None = None
        self.allocator, self.ids = allocator, ids
        self.holders: set[int] = set()
        # True while the partly filled pages are known to be in no other table.
        self.tails_private = False
        listed = ids[ids >= 0]
        if len(listed):
            allocator.retain(listed)
            self.owned = listed

    def __del__(self) -> None:
        if self.owned is not None:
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
        return self._derive(self.ids[streams])

    def slice(self, first_pages: Counts | int, tokens: Counts) -> "PageTable":
        """For each stream, the pages from `first_pages` on that hold `tokens` tokens."""
        counts = self._pages_for(tokens)
        columns = np.arange(counts.max(initial=0))
        sources = np.minimum(np.reshape(first_pages, (-1, 1)) + columns, self.ids.shape[1] - 1)
        ids = self.ids[np.arange(len(counts))[:, None], sources]
        return self._derive(np.where(columns < counts[:, None], ids, np.int32(-1)))

    def reserve(self, stored: Counts, added: Counts | int, copy: Callable[[Ids, Ids], None]) -> "PageTable":
        """A table with room for `added` tokens after `stored`. It copies the shared pages among those."""
        allocator = self.allocator
        have, need = self._pages_for(stored), self._pages_for(stored + added)
        partial = np.flatnonzero(stored % allocator.page_tokens)
        if len(self._references.holders) == 1:
            partial = partial[allocator.is_shared(self.ids[partial, have[partial] - 1])]
        shared = partial[np.broadcast_to(added, stored.shape)[partial] > 0]
        table = self
        if count := len(shared) + int((need - have).sum()):
            ids = np.full((len(stored), need.max()), -1, np.int32)
            ids[:, : have.max()] = self.ids[:, : have.max()]
            columns = np.arange(ids.shape[1])
            fresh = allocator.allocate(count)
            try:
                if len(shared):
                    copy(ids[shared, have[shared] - 1], fresh[: len(shared)])
                    ids[shared, have[shared] - 1] = fresh[: len(shared)]
                ids[(columns >= have[:, None]) & (columns < need[:, None])] = fresh[len(shared) :]
                table = self._derive(ids)
            finally:
                allocator.release(fresh)
        # Streams that take no token now keep their shared tails.
        table._references.tails_private = len(shared) == len(partial)
        return table

    def _derive(self, ids: Ids) -> "PageTable":
        self._references.tails_private = False
        return PageTable(_References(self.allocator, ids))

    def _pages_for(self, tokens: Counts) -> Counts:
        return -(-tokens // self.allocator.page_tokens)


def held_bytes(tables: Iterable[PageTable]) -> int:
    """The bytes of the pages that `tables` list, each page counted once, and of the tables."""
    listed: dict[Allocator, list[Ids]] = {}
    for references in {table._references for table in tables}:
        if references.owned is not None:
            listed.setdefault(references.allocator, []).append(references.owned)
    total = 0
    for allocator, parts in listed.items():
        ids = np.concatenate(parts)
        total += int(np.count_nonzero(np.bincount(ids))) * allocator.page_bytes + len(ids) * ID_BYTES
    return total
