"""One layer's tokens for a batch of rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import Span, Write
from kvfold.cache.segment import Segment, read_span
from kvfold.cache.spec import LayerSpec
from kvfold.errors import InvalidInput
from kvfold.pages import Counts, PageTable


class History(NamedTuple):
    """Immutable: each change returns a new history, and the old one stays valid until it is dropped.

    `lead` holds the first tokens at high precision and `body` all the rest in the layer's format.
    `recent` repeats the end of the body at high precision and is read in its place, so that no token
    is ever quantised twice. Only one line of changes may grow from a history: `fork` starts another.
    """

    spec: LayerSpec
    lead: Segment
    body: Segment
    recent: Segment
    tokens: Counts  # [rows]: real tokens so far, held or not
    fewest: int  # the least of those
    clipped: int = 0

    @staticmethod
    def empty(spec: LayerSpec, rows: int) -> "History":
        lead, body, recent = (
            Segment.empty(pool, rows * spec.geometry.heads) for pool in (spec.precise, spec.body, spec.precise)
        )
        return History(spec, lead, body, recent, np.zeros(rows, np.int64), 0)

    @property
    def held(self) -> Counts:
        """[streams]"""
        return self.lead.lengths + self.body.lengths

    @property
    def is_empty(self) -> bool:
        return not (self.body.longest or self.lead.longest)

    def tables(self) -> list[PageTable]:
        return [self.lead.table, self.body.table, self.recent.table]

    def spans(self) -> list[Span]:
        """What attention reads, oldest first."""
        spans = [self.lead.span()] if self.lead.longest else []
        if self.recent.longest:
            spans += self.body.span(np.maximum(self.body.lengths - self.recent.lengths, 0)), self.recent.span()
        elif self.body.longest:
            spans.append(self.body.span())
        return spans

    def append(self, keys: Tensor, values: Tensor, counts: Counts | None = None, spare: int = 0) -> "History":
        """Adds [rows, heads, tokens, width]: the first `counts[row]` tokens, or all.

        `spare` more recent tokens are kept than attention needs, for a truncation that may follow.
        """
        spec, lead, body, recent, tokens, fewest, clipped = self
        write = Write(keys, values, None, None, spec.fp8_scales)
        if counts is not None or fewest < spec.lead_tokens:
            added = np.full(len(tokens), keys.shape[2]) if counts is None else counts
            leading = self._per_stream(np.minimum(np.maximum(spec.lead_tokens - tokens, 0), added))
            if fewest < spec.lead_tokens:
                lead, _ = lead.append(Write(keys, values, None, leading))
            write = write._replace(firsts=leading, counts=self._per_stream(added) - leading)
            tokens = tokens + added
            fewest = min(tokens.tolist())
        else:
            tokens, fewest = tokens + keys.shape[2], fewest + keys.shape[2]
        body, newly_clipped = body.append(write)
        if spec.recent_tokens:
            recent = _append_recent(recent, write, spec.recent_tokens + spare)
        return History(spec, lead, body, recent, tokens, fewest, clipped + newly_clipped)

    def trim(self, spare: int = 0, window_spare: int = 0) -> "History":
        """Frees the pages that the next query will not read, but for some spare tokens of each kind."""
        spec, lead, body, recent = self[:4]
        if recent.longest:
            recent = recent.keep_last(spec.recent_tokens + spare)
        if spec.window and body.longest >= (needed := self._window_tokens + window_spare):
            if lead.longest:
                lead = lead.truncate(np.where(body.lengths >= needed, 0, lead.lengths))
            body = body.keep_last(needed)
        if lead is self.lead and body is self.body and recent is self.recent:
            return self
        return self._replace(lead=lead, body=body, recent=recent)

    def without_recent(self) -> "History":
        return self._replace(recent=Segment.empty(self.spec.precise, len(self.recent.lengths)))

    def drop_last(self, counts: Counts) -> "History":
        """Without the last `counts[row]` real tokens."""
        tokens, removed = self.tokens - counts, self._per_stream(counts)
        if (
            self.spec.window
            and (np.maximum(self.held - removed, 0) < self._per_stream(np.minimum(tokens, self._window_tokens))).any()
        ):
            raise InvalidInput(
                f"Cannot go back {counts.max()} tokens: the sliding window has freed pages that would be needed "
                "again. Fork at the point that you want to return to."
            )
        past_body = np.maximum(removed - self.body.lengths, 0)
        lead, body, recent = (
            segment.truncate(np.maximum(segment.lengths - cut, 0))
            for segment, cut in ((self.lead, past_body), (self.body, removed), (self.recent, removed))
        )
        return self._replace(lead=lead, body=body, recent=recent, tokens=tokens, fewest=int(tokens.min()))

    def select_rows(self, rows: Counts) -> "History":
        """Reorders, repeats or drops rows. Repeated rows share their pages."""
        heads = self.spec.geometry.heads
        streams = (rows[:, None] * heads + np.arange(heads)).ravel()
        lead, body, recent = (segment.select(streams) for segment in (self.lead, self.body, self.recent))
        tokens = self.tokens[rows]
        return self._replace(lead=lead, body=body, recent=recent, tokens=tokens, fewest=int(tokens.min()))

    def fork(self) -> "History":
        return self._replace(lead=self.lead.fork(), body=self.body.fork(), recent=self.recent.fork())

    def read(self, row: int) -> tuple[Tensor, Tensor]:
        """The keys and values that attention sees, each [heads, tokens, width] float32."""
        heads, spans = self.spec.geometry.heads, self.spans() or [self.body.span()]
        streams = [[read_span(span, row * heads + head) for span in spans] for head in range(heads)]
        keys, values = (torch.stack([torch.cat([part[side] for part in s]) for s in streams]) for side in (0, 1))
        return keys, values

    @property
    def _window_tokens(self) -> int:
        # At least one, because a page takes its centre from the one before it.
        return max(self.spec.window - 1, 1)

    def _per_stream(self, per_row: Counts) -> Counts:
        return per_row.repeat(self.spec.geometry.heads)


def _append_recent(recent: Segment, write: Write, wanted: int) -> Segment:
    """Skips the pages that `trim` would free at once."""
    size, tokens = recent.pool.allocator.page_tokens, write.keys.shape[2]
    if tokens > size:
        counts = np.full_like(recent.lengths, tokens) if write.counts is None else write.counts
        dropped = (recent.lengths + counts - wanted) // size * size
        skipped = np.maximum(dropped - recent.lengths, 0)
        if recent.longest:
            recent = recent.truncate(np.where(skipped > 0, 0, recent.lengths))
        write = write._replace(firsts=skipped + (0 if write.firsts is None else write.firsts), counts=counts - skipped)
    return recent.append(write)[0]
