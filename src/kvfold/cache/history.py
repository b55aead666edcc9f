"""One sequence's tokens in a group of layers that store them alike. A stream is one KV head of one of those layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import Slots, Span
from kvfold.cache.clusters import Clusters, NextBundle
from kvfold.cache.ragged import Ragged, first
from kvfold.cache.segment import Segment, decode_span, span_biases
from kvfold.cache.spec import LayerSpec
from kvfold.errors import InvalidInput
from kvfold.formats import BUNDLE_TOKENS
from kvfold.pages import Counts, Ids, PageTable


class Turn(NamedTuple):
    """The recent tokens as the latest turn found them, so that going back there restores them too."""

    recent: Segment
    tokens: int


class Records(NamedTuple):
    """What a history knows about each stream, besides its pages."""

    channels: Ids | None = None  # [streams, width]: the key channels that a narrow body holds
    centres: NDArray[np.float32] | None = None  # [streams, width], if the spec fixes them
    fp8_scales: NDArray[np.float32] | None = None  # [streams, 2], if they are fixed
    query_energy: NDArray[np.float32] | None = None  # [streams, width], until keys are pruned
    positions: Ragged | None = None  # of the tokens that survived an eviction; later ones are consecutive
    attention: Ragged | None = None  # what a policy remembers of each token

    @staticmethod
    def stack(parts: Sequence["Records"], streams: int) -> "Records":
        """Each part has so many streams. Zeros stand in where only some have an array."""

        def stacked(values: Sequence[Any]) -> Any:
            if (some := next((x for x in values if isinstance(x, np.ndarray)), None)) is None:
                return Ragged.stack(values, streams)
            return np.concatenate([np.zeros_like(some) if x is None else x for x in values])

        return Records(*map(stacked, zip(*parts, strict=True)))

    def select(self, streams: slice) -> "Records":
        parts: list[Any] = [
            x if x is None else x.select(streams) if isinstance(x, Ragged) else x[streams] for x in self
        ]
        return Records(*parts)

    @property
    def nbytes(self) -> int:
        arrays = (
            self.channels,
            self.centres,
            self.query_energy,
            *(x.flat for x in (self.positions, self.attention) if x),
        )
        return sum(array.nbytes for array in arrays if array is not None)


class History(NamedTuple):
    """Immutable: each change returns a new history, and the old one stays valid until it is dropped.

    `lead` holds the first tokens at high precision and `body` all the rest in the layer's format. `recent` repeats
    the end of the body at high precision and is read in its place, so that no token is ever quantised twice.
    Under sparse attention, `clusters` take over the start of the body.
    """

    spec: LayerSpec
    layers: tuple[int, ...]
    lead: Segment
    body: Segment
    recent: Segment
    tokens: int = 0  # so far, held or not
    records: Records = Records()
    turn: Turn | None = None
    clusters: Clusters | None = None
    next_bundle: NextBundle | None = None

    @staticmethod
    def empty(spec: LayerSpec, layers: tuple[int, ...]) -> "History":
        nothing = np.zeros(len(layers) * spec.geometry.heads, np.int64)
        precise = Segment.blank(spec.precise, nothing)
        return History(spec, layers, precise, Segment.blank(spec.body, nothing), precise)

    @staticmethod
    def stack(parts: Sequence["History"]) -> "History":
        """Single layers of one spec, as one group."""
        some, turns = parts[0], [part.turn for part in parts if part.turn]
        has_turn = len(turns) == len(parts) and len({turn.tokens for turn in turns}) == 1
        return some._replace(
            layers=tuple(layer for part in parts for layer in part.layers),
            lead=Segment.stack([part.lead for part in parts]),
            body=Segment.stack([part.body for part in parts]),
            recent=Segment.stack([part.recent for part in parts]),
            records=Records.stack([part.records for part in parts], some.spec.geometry.heads),
            turn=Turn(Segment.stack([turn.recent for turn in turns]), turns[0].tokens) if has_turn else None,
            clusters=some.clusters and Clusters.stack([part.clusters for part in parts if part.clusters]),
            next_bundle=None,
        )

    def streams_of(self, layer: int) -> slice:
        start = self.layers.index(layer) * self.spec.geometry.heads
        return slice(start, start + self.spec.geometry.heads)

    def of_layer(self, layer: int) -> "History":
        if len(self.layers) == 1:
            return self
        streams = self.streams_of(layer)
        lead, body, recent = (segment.select(streams) for segment in (self.lead, self.body, self.recent))
        turn = self.turn and Turn(self.turn.recent.select(streams), self.turn.tokens)
        records, clusters = self.records.select(streams), self.clusters and self.clusters.select(streams)
        return History(self.spec, (layer,), lead, body, recent, self.tokens, records, turn, clusters)

    def with_records(self, **changes: Any) -> "History":
        return self._replace(records=self.records._replace(**changes))

    @property
    def held(self) -> Counts:
        """[streams]"""
        return self.lead.lengths + self.body.lengths + self.clustered

    @property
    def clustered(self) -> int:
        """The tokens of each stream that are in clusters."""
        return self.clusters.tokens if self.clusters else 0

    @property
    def body_ids(self) -> Ids:
        """[streams, n]: the pages of the clusters, and then of the body."""
        ids = self.body.table.ids
        return np.concatenate([self.clusters.pages.table.ids, ids], 1) if self.clusters else ids

    def with_bundles(self, most: int) -> "History":
        """Any later ones go back to the body."""
        if (clusters := self.clusters) is None or clusters.bundles <= most:
            return self
        body = Segment.chain([*map(clusters.restored, range(most, clusters.bundles)), self.body])
        next_bundle = (
            NextBundle(clusters) if clusters.tokens == clusters.pages.longest == (most + 1) * BUNDLE_TOKENS else None
        )
        return self._replace(clusters=clusters.truncate(most * BUNDLE_TOKENS), body=body, next_bundle=next_bundle)

    def dense_positions(self) -> NDArray[np.int32]:
        """[streams, n]: each held token's place in its sequence, padded with -1."""
        held, evicted = self.held, self.records.positions
        positions = ((self.tokens - held)[:, None] + np.arange(held.max())).astype(np.int32)
        positions[~first(held)] = -1
        return positions if evicted is None else evicted.over(positions)

    def dense_attention(self) -> NDArray[np.float32]:
        """[streams, n], zero where nothing is remembered."""
        zeros = np.zeros((len(held := self.held), held.max()), np.float32)
        return zeros if self.records.attention is None else self.records.attention.over(zeros)

    @property
    def has_biases(self) -> bool:
        """Whether its pages have room for logit biases. Keys and values alone then do not give its attention."""
        return any(pool.memory.layout.biases is not None for pool in (self.spec.body, self.spec.precise))

    def dense_biases(self) -> Tensor:
        """[streams, n] float32: what attention adds to each held token's logit, and zero for padding."""
        held = self.held
        biases, done = np.zeros((len(held), held.max()), np.float32), held * 0
        for span in self.spans():
            if (stored := span_biases(span)) is not None:
                places = first(done + span.stops, biases.shape[1]) & ~first(done, biases.shape[1])
                biases[places] = stored.cpu().numpy()[first(span.stops, stored.shape[1])]
            done = done + span.stops
        return torch.from_numpy(biases).to(self.spec.geometry.device)

    def in_spec(self, spec: LayerSpec) -> "History":
        """The same tokens under a spec that `LayerSpec.with_biases` made from this one's."""
        lead, recent = self.lead.in_pool(spec.precise), self.recent.in_pool(spec.precise)
        turn = self.turn and Turn(self.turn.recent.in_pool(spec.precise), self.turn.tokens)
        return self._replace(spec=spec, lead=lead, body=self.body.in_pool(spec.body), recent=recent, turn=turn)

    def tables(self) -> list[PageTable]:
        segments = [self.lead, self.body, self.recent, *([self.turn.recent] if self.turn else [])]
        segments += (self.clusters.pages, self.clusters.summaries) if self.clusters else ()
        return [segment.table for segment in segments]

    def spans(self) -> list[Span]:
        """What attention reads beside any clusters, oldest first."""
        spans = [self.lead.span()] if self.lead.longest else []
        if self.recent.longest:
            older = np.maximum(self.body.lengths - self.recent.lengths, 0)
            spans += self.body.span(older, self.records.channels), self.recent.span()
        elif self.body.longest:
            spans.append(self.body.span(None, self.records.channels))
        return spans

    def spans_before(self, count: int) -> list[Span]:
        """As `spans` would be without the last `count` tokens and any spare recent ones. None is evicted or narrow."""
        lead, body, recent, size = self.lead, self.body, self.recent, self.spec.precise.allocator.page_tokens
        in_body, in_recent = body.longest - count, max(recent.longest - count, 0)
        spare = max(in_recent - self.spec.recent_tokens, 0) // size * size
        parts = (
            (lead, 0, lead.longest + min(in_body, 0)),
            (body, 0, in_body - in_recent + spare),
            (recent, spare, in_recent),
        )
        streams = len(body.lengths)
        return [
            Span(
                segment.pool.memory,
                segment.table.ids,
                np.full(streams, start) if start else None,
                np.full(streams, stop),
            )
            for segment, start, stop in parts
            if start < stop
        ]

    def reserve(self, count: int, spare_recent: int = 0, spare_window: int = 0) -> tuple["History", list[Slots]]:
        """The history as it will be once `count` tokens are written to the slots.

        It lacks the pages that the next query will not read, but for some spare tokens, which a crop may need.
        """
        spec, lead, body, recent, records = self.spec, self.lead, self.body, self.recent, self.records
        slots, leading = [], 0
        if self.tokens < spec.lead_tokens and count:
            leading = min(spec.lead_tokens - self.tokens, count)
            lead, stored = lead.reserve(leading)
            slots.append(Slots(spec.precise.memory, lead.table.ids, stored, 0, leading))
        if count > leading:
            if spec.recent_tokens:
                recent, stored = recent.reserve(count - leading, spec.recent_tokens + spare_recent)
                slots.append(Slots(spec.precise.memory, recent.table.ids, stored, leading, count))
            if spec.fixed_centres and not body.lengths.all():
                # This step will choose some of them, and a fork must not see that.
                unset = np.zeros((len(body.lengths), spec.body.memory.layout.keys.width), np.float32)
                records = records._replace(centres=unset if records.centres is None else records.centres.copy())
            keep = self._window_tokens + spare_window if spec.window else None
            body, stored = body.reserve(count - leading, keep)
            options = records.channels, records.centres, records.fp8_scales
            slots.append(Slots(spec.body.memory, body.table.ids, stored, leading, count, *options))
            if keep and lead.longest and body.longest >= keep:
                lead, slots = lead.truncate(lead.lengths * 0), slots[bool(leading) :]
        rest = self.tokens + count, records, self.turn, self.clusters, self.next_bundle
        return History(spec, self.layers, lead, body, recent, *rest), slots

    def trim(self) -> "History":
        """Without the spare pages."""
        lead, body, recent = self.lead, self.body, self.recent.keep_last(self.spec.recent_tokens)
        if self.spec.window and body.longest >= self._window_tokens:
            lead, body = lead.truncate(lead.lengths * 0), body.keep_last(self._window_tokens)
        return self._replace(lead=lead, body=body, recent=recent)

    def can_crop(self, tokens: int) -> bool:
        """Whether a sliding window still has the pages for going back to so many."""
        needed = min(tokens, self._window_tokens)
        return not self.spec.window or max(int(self.held.min()) - (self.tokens - tokens), 0) >= needed

    def crop(self, tokens: int) -> "History":
        """With only the first `tokens`."""
        if tokens >= self.tokens:
            return self
        if not self.can_crop(tokens):
            raise InvalidInput(
                f"Cannot go back {self.tokens - tokens} tokens: the sliding window has freed pages that would be "
                "needed again. Fork at the point that you want to return to."
            )
        records, removed = self.records, np.full(len(self.body.lengths), self.tokens - tokens)
        if records.positions is not None:
            removed = (self.dense_positions() >= tokens).sum(1)
        past_body, clusters = np.maximum(removed - self.body.lengths, 0), self.clusters
        if clusters and (cut := min(int(past_body[0]), clusters.tokens)):
            past_body, clusters = past_body - cut, clusters.truncate(clusters.tokens - cut)
        lead, body, recent = (
            segment.truncate(np.maximum(segment.lengths - count, 0))
            for segment, count in ((self.lead, past_body), (self.body, removed), (self.recent, removed))
        )
        positions, attention = (
            x and x.truncate(lead.lengths + body.lengths) for x in (records.positions, records.attention)
        )
        turn = self.turn if self.turn and self.turn.tokens <= tokens else None
        if turn and turn.tokens == tokens:
            recent, turn = turn.recent, None
        records = records._replace(positions=positions, attention=attention)
        next_bundle = self.next_bundle if body.longest >= BUNDLE_TOKENS else None
        return History(self.spec, self.layers, lead, body, recent, tokens, records, turn, clusters, next_bundle)

    def decode(self) -> tuple[Tensor, Tensor]:
        """The keys and values that attention sees, beside `dense_biases`: [streams, n, width] float32, with zeros
        for padding and for pruned channels."""
        streams, in_order = np.arange(len(self.held)), self.with_bundles(0)
        geometry, spans = self.spec.geometry, in_order.spans()
        lengths = sum((span.stops for span in spans), np.zeros_like(streams))
        keys, values = (
            torch.zeros(len(streams), lengths.max(), width, dtype=torch.float32, device=geometry.device)
            for width in (geometry.key_width, geometry.value_width)
        )
        done = [0] * len(streams)
        for span in spans:
            span_keys, span_values = decode_span(span)
            for index, count in enumerate(span.stops.tolist()):
                place = slice(done[index], done[index] + count)
                channels = slice(None) if span.channels is None else span.channels[index].tolist()
                keys[index, place, channels], values[index, place] = (
                    span_keys[index, :count],
                    span_values[index, :count],
                )
                done[index] += count
        return keys, values

    @property
    def _window_tokens(self) -> int:
        # At least one, because a page takes its centre from the one before it.
        return max(self.spec.window - 1, 1)
