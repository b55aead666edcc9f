"""Consecutive tokens of every stream, in pages of one layout."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvfold.backends.base import Span, Write
from kvfold.cache.store import Pool
from kvfold.formats.codecs import decode
from kvfold.formats.packing import unpack
from kvfold.pages import Counts, Ids, PageTable


class Segment(NamedTuple):
    """Immutable: an append writes only past `lengths`, so the segment that it started from stays valid."""

    pool: Pool
    table: PageTable
    lengths: Counts  # [streams]
    longest: int
    room: int  # tokens that every stream can take without a new page

    @staticmethod
    def empty(pool: Pool, streams: int) -> "Segment":
        return Segment(pool, PageTable.empty(pool.allocator, streams), np.zeros(streams, np.int64), 0, 0)

    @staticmethod
    def blank(pool: Pool, lengths: Counts) -> "Segment":
        """With new pages, which the caller has to write."""
        empty = Segment.empty(pool, len(lengths))
        return empty.holding(empty.table.reserve(empty.lengths, lengths, pool.memory.copy), lengths)

    def append(self, write: Write) -> tuple["Segment", int]:
        """Also returns the number of clipped values. `write.firsts` comes only with `write.counts`."""
        pool, table, lengths, longest, room = self
        tokens = write.keys.shape[2]
        if write.counts is None and tokens <= room and table.is_writable:
            grown = Segment(pool, table, lengths + tokens, longest + tokens, room - tokens)
            return grown, pool.backend.append(pool.memory, table.ids, lengths, write)
        added = tokens if write.counts is None else write.counts
        table = table.reserve(lengths, added, pool.memory.copy)
        return self.holding(table, lengths + added), pool.backend.append(pool.memory, table.ids, lengths, write)

    def truncate(self, lengths: Counts) -> "Segment":
        if np.array_equal(lengths, self.lengths):
            return self
        return self.holding(self.table.slice(0, lengths), lengths)

    def keep_last(self, tokens: int) -> "Segment":
        """Without the whole pages that lie before each stream's last `tokens`."""
        size = self.pool.allocator.page_tokens
        if self.longest - tokens < size:
            return self
        dropped = np.maximum(self.lengths - tokens, 0) // size
        lengths = self.lengths - dropped * size
        return self.holding(self.table.slice(dropped, lengths), lengths)

    def select(self, streams: Counts) -> "Segment":
        return self.holding(self.table.select(streams), self.lengths[streams])

    def fork(self) -> "Segment":
        return Segment(self.pool, self.table.fork(), self.lengths, self.longest, self.room)

    def span(self, stops: Counts | None = None, channels: Ids | None = None) -> Span:
        return Span(self.pool.memory, self.table.ids, None, self.lengths if stops is None else stops, channels)

    def holding(self, table: PageTable, lengths: Counts) -> "Segment":
        size, counts = self.pool.allocator.page_tokens, set(lengths.tolist())
        return Segment(self.pool, table, lengths, max(counts), min(-count % size for count in counts))


def decode_span(span: Span, streams: Counts) -> tuple[Tensor, Tensor]:
    """The first `span.stops` slots, and padding: [streams, slots, width] float32 in the caller's basis."""
    layout = span.memory.layout
    ids = span.table[streams, : -(-span.stops[streams].max() // layout.page_tokens)]
    pages, shape = span.memory.read(ids.ravel()), (len(ids), ids.shape[1] * layout.page_tokens)
    keys, values = (
        decode(plane, unpack(plane, pages)).reshape(*shape, plane.width) for plane in (layout.keys, layout.values)
    )
    return keys, values
