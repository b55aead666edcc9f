"""Consecutive tokens of every stream, in pages of one layout."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import Span, stack_tables
from kvfold.cache.pools import Pool
from kvfold.cache.ragged import first
from kvfold.formats.codecs import decode
from kvfold.formats.packing import biases_of, unpack
from kvfold.pages import NEW, Counts, Ids, PageTable

_NO_STREAMS = np.zeros(0, np.int64)


class Segment:
    """Immutable: an append writes only past `lengths`, so the segment that it started from stays valid."""

    __slots__ = ("__weakref__", "generation", "lengths", "longest", "pool", "room", "table")

    def __init__(self, pool: Pool, table: PageTable, lengths: Counts) -> None:
        size, counts = pool.allocator.page_tokens, set(lengths.tolist())
        self.pool, self.table, self.lengths = pool, table, lengths
        self.longest: int = max(counts)
        self.room: int = min([-count % size for count in counts])  # what every stream can take without a new page
        self.generation = 0  # appends since the table was made

    @staticmethod
    def blank(pool: Pool, lengths: Counts) -> "Segment":
        """With new pages, which the caller has to write."""
        ids = np.where(first(-(-lengths // pool.allocator.page_tokens)), np.int32(NEW), np.int32(-1))
        return Segment(pool, PageTable(pool.allocator, ids), lengths)

    @staticmethod
    def stack(parts: Sequence["Segment"]) -> "Segment":
        """The streams of all the parts, which have one pool."""
        pool, tables = parts[0].pool, [part.table for part in parts]
        table = PageTable(pool.allocator, stack_tables([table.ids for table in tables]), tables)
        return Segment(pool, table, np.concatenate([part.lengths for part in parts]))

    @staticmethod
    def chain(parts: Sequence["Segment"]) -> "Segment":
        """The tokens of all the parts, one after another. All but the last have as many full pages in each stream."""
        pool, tables = parts[0].pool, [part.table for part in parts]
        table = PageTable(pool.allocator, np.concatenate([table.ids for table in tables], 1), tables)
        return Segment(pool, table, np.sum([part.lengths for part in parts], 0))

    def reserve(self, count: int, keep: int | None = None) -> tuple["Segment", Counts]:
        """With room for `count` more tokens, and without the whole pages before the last `keep`.

        Also returns each stream's tokens before the new ones, less those that were dropped.
        """
        table, lengths, size = self.table, self.lengths, self.pool.allocator.page_tokens
        grown = Segment.__new__(Segment)
        owns_tails = self.longest > 0 and table.claim(self, grown, self.generation)
        drops = keep is not None and self.longest + count - keep >= size
        if not (owns_tails and table.has_own_tails):
            copied = np.flatnonzero(lengths % size)
            if owns_tails and len(copied):
                copied = copied[table.shared_tails(table.ids[copied, lengths[copied] // size])]
        else:
            copied = _NO_STREAMS
        if count <= self.room and not drops and not len(copied):
            grown.pool, grown.table, grown.lengths = self.pool, table, lengths + count
            grown.longest, grown.room, grown.generation = self.longest + count, self.room - count, self.generation + 1
            return grown, lengths

        dropped = np.maximum(lengths + (count - keep), 0) // size if drops and keep else lengths * 0
        stored = lengths - dropped * size
        ids = self._pages(dropped, stored, stored + count)
        copied = copied[stored[copied] > 0]
        tails = copied, stored[copied] // size
        originals, ids[tails] = ids[tails], NEW
        Segment.__init__(grown, self.pool, PageTable(table.allocator, ids, [table]), stored + count)
        if len(copied):
            self.pool.memory.copy(originals, ids[tails])
        grown.table.has_own_tails = True
        return grown, stored

    def twin(self) -> "Segment":
        """A copy for a caller that counts pages: while both live, whichever is written to copies its tails."""
        twin = copy.copy(self)
        for segment in (self, twin) if self.longest else ():
            self.table.enter(segment, self.generation + 1)
        return twin

    def truncate(self, lengths: Counts) -> "Segment":
        if np.array_equal(lengths, self.lengths):
            return self
        return self.listing(self._pages(lengths * 0, lengths, lengths), lengths)

    def keep_last(self, tokens: int) -> "Segment":
        """Without the whole pages that lie before each stream's last `tokens`."""
        size = self.pool.allocator.page_tokens
        if self.longest - tokens < size:
            return self
        dropped = np.maximum(self.lengths - tokens, 0) // size
        lengths = self.lengths - dropped * size
        return self.listing(self._pages(dropped, lengths, lengths), lengths)

    def select(self, streams: slice) -> "Segment":
        lengths = self.lengths[streams]
        return self.listing(
            self.table.ids[streams, : -(-lengths.max() // self.pool.allocator.page_tokens)].copy(), lengths
        )

    def listing(self, ids: Ids, lengths: Counts) -> "Segment":
        """A segment of some of this one's pages."""
        return Segment(self.pool, PageTable(self.pool.allocator, ids, [self.table]), lengths)

    def in_pool(self, pool: Pool) -> "Segment":
        """The same tokens in `pool`, whose layout is this one's, or that with biases, which are then 0."""
        if pool is self.pool:
            return self
        moved = Segment.blank(pool, self.lengths)
        if self.longest:
            pool.memory.write(moved.table.ids.ravel(), self.read_as(pool))
        return moved

    def read_as(self, pool: Pool) -> Tensor:
        """A copy of the pages, [streams * pages, page bytes], in the layout of a pool that `in_pool` takes."""
        ids = self.table.ids[:, : -(-self.longest // pool.allocator.page_tokens)]
        pages, biases = self.pool.memory.read(ids.ravel()), pool.memory.layout.biases
        if biases is None or pool is self.pool:
            return pages
        return torch.nn.functional.pad(pages[:, : biases.start], (0, pool.allocator.page_bytes - biases.start))

    def span(self, stops: Counts | None = None, channels: Ids | None = None) -> Span:
        return Span(self.pool.memory, self.table.ids, None, self.lengths if stops is None else stops, channels)

    def _pages(self, dropped: Counts, stored: Counts, lengths: Counts) -> Ids:
        """For each stream, the pages of `stored` tokens after the `dropped` pages, and NEW ones up to `lengths`."""
        size, old = self.pool.allocator.page_tokens, self.table.ids
        starts = np.arange(0, lengths.max(), size)
        ids = np.where(starts < lengths[:, None], np.int32(NEW), np.int32(-1))
        is_old = starts < stored[:, None]
        for shift in set(dropped.tolist()):
            part = old[:, shift : shift + len(starts)]
            width = part.shape[1]
            np.copyto(ids[:, :width], part, where=is_old[:, :width] & (dropped == shift)[:, None])
        return ids


def span_biases(span: Span) -> Tensor | None:
    """The logit biases of the first `span.stops` slots, and padding: [streams, slots] float16."""
    layout = span.memory.layout
    ids = span.table[:, : -(-span.stops.max() // layout.page_tokens)]
    biases = None if layout.biases is None else biases_of(layout, span.memory.read(ids.ravel()))
    return None if biases is None else biases.reshape(len(ids), ids.shape[1] * layout.page_tokens)


def decode_span(span: Span) -> tuple[Tensor, Tensor]:
    """The first `span.stops` slots, and padding: [streams, slots, width] float32 in the caller's basis."""
    layout = span.memory.layout
    ids = span.table[:, : -(-span.stops.max() // layout.page_tokens)]
    pages, shape = span.memory.read(ids.ravel()), (len(ids), ids.shape[1] * layout.page_tokens)
    keys, values = (
        decode(plane, unpack(plane, pages)).reshape(*shape, plane.width) for plane in (layout.keys, layout.values)
    )
    return keys, values
