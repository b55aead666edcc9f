"""One layer's tokens for a batch of rows."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import Span, Write
from kvfold.cache.ragged import Ragged, first
from kvfold.cache.segment import Segment, decode_span
from kvfold.cache.spec import LayerSpec
from kvfold.errors import InvalidInput
from kvfold.formats.rotation import rotate
from kvfold.pages import Counts, Ids, PageTable


class Turn(NamedTuple):
    """The recent tokens as the latest turn found them, so that going back there restores them too."""

    recent: Segment
    tokens: Counts  # [rows]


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
    channels: Ids | None = None  # [streams, width]: the key channels that a narrow body holds
    centres: NDArray[np.float32] | None = None  # [streams, width], if the spec fixes them
    query_energy: NDArray[np.float32] | None = None  # [streams, width], until keys are pruned
    positions: Ragged | None = None  # of the tokens that survived an eviction; later ones are consecutive
    attention: Ragged | None = None  # what a policy remembers of each token
    turn: Turn | None = None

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

    @property
    def record_bytes(self) -> int:
        """What the history holds besides pages and tables."""
        arrays = [
            self.channels,
            self.centres,
            self.query_energy,
            *(r and r.flat for r in (self.positions, self.attention)),
        ]
        return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))

    def dense_positions(self) -> NDArray[np.int32]:
        """[streams, n]: each held token's place among the real tokens of its row, padded with -1."""
        held = self.held
        positions = ((self._per_stream(self.tokens) - held)[:, None] + np.arange(held.max())).astype(np.int32)
        positions[~first(held)] = -1
        return positions if self.positions is None else self.positions.over(positions)

    def dense_attention(self) -> NDArray[np.float32]:
        """[streams, n], zero where nothing is remembered."""
        held = self.held
        zeros = np.zeros((len(held), held.max()), np.float32)
        return zeros if self.attention is None else self.attention.over(zeros)

    def tables(self) -> list[PageTable]:
        return [self.lead.table, self.body.table, self.recent.table, *([self.turn.recent.table] if self.turn else [])]

    def spans(self) -> list[Span]:
        """What attention reads, oldest first."""
        spans = [self.lead.span()] if self.lead.longest else []
        if self.recent.longest:
            older = np.maximum(self.body.lengths - self.recent.lengths, 0)
            spans += self.body.span(older, self.channels), self.recent.span()
        elif self.body.longest:
            spans.append(self.body.span(None, self.channels))
        return spans

    def append(self, keys: Tensor, values: Tensor, counts: Counts | None = None, spare: int = 0) -> "History":
        """Adds [rows, heads, tokens, width]: the first `counts[row]` tokens, or all.

        `spare` more recent tokens are kept than attention needs, for a truncation that may follow.
        """
        spec, lead, _, recent, tokens, fewest = self[:6]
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
        if spec.recent_tokens:
            recent = _append_recent(recent, write, spec.recent_tokens + spare)
        body, clipped, centres = self._append_body(write)
        return History(spec, lead, body, recent, tokens, fewest, clipped, self.channels, centres, *self[9:])

    def fill(self, keys: Tensor, values: Tensor, counts: Counts) -> "History":
        """Writes `counts[stream]` tokens into empty segments, and leaves the count of tokens seen alone."""
        leading = np.minimum(counts, self.spec.lead_tokens)
        newest = np.minimum(counts - leading, self.spec.recent_tokens)
        lead, _ = self.lead.append(Write(keys, values, None, leading))
        recent, _ = self.recent.append(Write(keys, values, counts - newest, newest))
        body, clipped, centres = self._append_body(Write(keys, values, leading, counts - leading, self.spec.fp8_scales))
        return self._replace(lead=lead, body=body, recent=recent, clipped=clipped, centres=centres)

    def _append_body(self, write: Write) -> tuple[Segment, int, NDArray[np.float32] | None]:
        centres = self.centres
        if self.channels is not None:
            channels = torch.from_numpy(self.channels).to(write.keys.device, torch.int64)
            index = channels.view(*write.keys.shape[:2], 1, -1).expand(-1, -1, write.keys.shape[2], -1)
            write = write._replace(keys=write.keys.gather(3, index))
        if self.spec.fixed_centres:
            if centres is None or not self.body.lengths.all():
                means = _mean_keys(write)
                centres = means if centres is None else np.where(self.body.lengths[:, None] > 0, centres, means)
            write = write._replace(centres=centres)
        body, clipped = self.body.append(write)
        return body, self.clipped + clipped, centres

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

    def drop_last(self, counts: Counts) -> "History":
        """Without the last `counts[row]` real tokens."""
        tokens, removed = self.tokens - counts, self._per_stream(counts)
        if self.positions is not None:
            removed = (self.dense_positions() >= self._per_stream(tokens)[:, None]).sum(1)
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
        positions, attention = (r and r.truncate(lead.lengths + body.lengths) for r in (self.positions, self.attention))
        turn = self.turn if self.turn and (self.turn.tokens <= tokens).all() else None
        if turn and np.array_equal(turn.tokens, tokens):
            recent, turn = turn.recent, None
        changed = self._replace(lead=lead, body=body, recent=recent, positions=positions, attention=attention)
        return changed._replace(tokens=tokens, fewest=int(tokens.min()), turn=turn)

    def select_rows(self, rows: Counts) -> "History":
        """Reorders, repeats or drops rows. Repeated rows share their pages."""
        heads = self.spec.geometry.heads
        streams = (rows[:, None] * heads + np.arange(heads)).ravel()
        lead, body, recent = (segment.select(streams) for segment in (self.lead, self.body, self.recent))
        tokens = self.tokens[rows]
        channels, centres, energy = (
            x if x is None else x[streams] for x in (self.channels, self.centres, self.query_energy)
        )
        positions, attention = (r and r.select(streams) for r in (self.positions, self.attention))
        turn = self.turn and Turn(self.turn.recent.select(streams), self.turn.tokens[rows])
        records = channels, centres, energy, positions, attention, turn
        return History(self.spec, lead, body, recent, tokens, int(tokens.min()), self.clipped, *records)

    def fork(self) -> "History":
        turn = self.turn and Turn(self.turn.recent.fork(), self.turn.tokens)
        return self._replace(lead=self.lead.fork(), body=self.body.fork(), recent=self.recent.fork(), turn=turn)

    def decode(self, streams: Counts | None = None) -> tuple[Tensor, Tensor]:
        """What attention sees: [streams, n, width] float32, with zeros for padding and for pruned channels."""
        streams = np.arange(len(self.held)) if streams is None else streams
        geometry, spans = self.spec.geometry, self.spans()
        lengths = sum((span.stops[streams] for span in spans), np.zeros_like(streams))
        keys, values = (
            torch.zeros(len(streams), lengths.max(), width, dtype=torch.float32, device=geometry.device)
            for width in (geometry.key_width, geometry.value_width)
        )
        done = [0] * len(streams)
        for span in spans:
            span_keys, span_values = decode_span(span, streams)
            for index, count in enumerate(span.stops[streams].tolist()):
                place = slice(done[index], done[index] + count)
                channels = slice(None) if span.channels is None else span.channels[streams[index]].tolist()
                keys[index, place, channels], values[index, place] = (
                    span_keys[index, :count],
                    span_values[index, :count],
                )
                done[index] += count
        return keys, values

    def read(self, row: int) -> tuple[Tensor, Tensor]:
        """One row, decoded: [heads, n, width]."""
        heads = self.spec.geometry.heads
        return self.decode(np.arange(row * heads, (row + 1) * heads))

    @property
    def _window_tokens(self) -> int:
        # At least one, because a page takes its centre from the one before it.
        return max(self.spec.window - 1, 1)

    def _per_stream(self, per_row: Counts) -> Counts:
        return per_row.repeat(self.spec.geometry.heads)


def _mean_keys(write: Write) -> NDArray[np.float32]:
    """[streams, width], rotated."""
    keys = write.keys.flatten(0, 1).float().nan_to_num(0, 0, 0)
    if write.firsts is None or write.counts is None:
        means = keys.mean(1)
    else:
        written = first(write.firsts + write.counts, keys.shape[1]) & ~first(write.firsts, keys.shape[1])
        shares = (written / np.maximum(write.counts, 1)[:, None]).astype(np.float32)
        means = (keys * torch.from_numpy(shares).to(keys.device)[..., None]).sum(1)
    return rotate(means).cpu().numpy()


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
