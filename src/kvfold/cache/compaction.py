"""Moves the tokens that stay into fewer pages."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import Write
from kvfold.backends.memory import upload
from kvfold.backends.pytorch.step import kept_channels
from kvfold.cache.history import History, Turn
from kvfold.cache.pools import Pool
from kvfold.cache.ragged import Mask, Ragged, first, to_front
from kvfold.cache.segment import Segment
from kvfold.formats import SMALL_PAGE_TOKENS
from kvfold.formats.packing import Coded, pack, raw_bits, unpack
from kvfold.formats.rotation import rotate
from kvfold.pages import Counts


def compact(history: History, keep: Mask) -> History:
    """Keeps the tokens where `keep` [streams, n] is True. Their codes are copied, never encoded again."""
    offsets = np.zeros_like(history.held), history.lead.lengths, history.held - history.recent.lengths
    lead, body, recent = (
        _compact_segment(segment, keep, offset)
        for segment, offset in zip((history.lead, history.body, history.recent), offsets, strict=True)
    )
    return _with_records(history._replace(lead=lead, body=body, recent=recent, turn=None), history, keep)


def begin_turn(history: History) -> History:
    """Remembers the recent tokens, so that a turn which is rolled back and repeated gives the same result.

    It starts from the last page's worth, which is all that there is room to keep. Narrow keys keep them all.
    """
    recent = history.recent
    if history.records.channels is None:
        recent = recent.keep_last(SMALL_PAGE_TOKENS)
        newest = ~first(recent.lengths - SMALL_PAGE_TOKENS, recent.longest)
        if recent.longest > SMALL_PAGE_TOKENS:
            recent = _compact_segment(recent, newest, np.zeros_like(recent.lengths))
    return history._replace(recent=recent, turn=Turn(recent, history.tokens))


def rebuild(history: History, keep: Mask, empty: History, keys: Tensor, values: Tensor) -> tuple[History, int]:
    """Encodes one layer's kept tokens into `empty`. `keys` and `values` are the history's, [heads, n, width].

    Also returns the number of clipped values.
    """
    spec, records, counts = empty.spec, empty.records, keep.sum(1)
    heads, order = torch.arange(len(keys), device=keys.device)[:, None], upload(to_front(keep), keys.device)
    keys, values = (x[heads, order][None] for x in (keys, values))
    leading = np.minimum(counts, spec.lead_tokens)
    newest = np.minimum(counts - leading, spec.recent_tokens)

    def written(pool: Pool, write: Write, lengths: Counts) -> tuple[Segment, int]:
        segment = Segment.blank(pool, lengths)
        return segment, pool.backend.append(pool.memory, segment.table.ids, lengths * 0, write._replace(counts=lengths))

    lead, _ = written(spec.precise, Write(keys, values), leading)
    recent, _ = written(spec.precise, Write(keys, values, counts - newest), newest)
    keys = kept_channels(keys, records.channels)
    centres = mean_keys(keys[0], first(counts) & ~first(leading, keys.shape[2])) if spec.fixed_centres else None
    scales = None if records.fp8_scales is None else np.ascontiguousarray(records.fp8_scales.T)
    body, clipped = written(spec.body, Write(keys, values, leading, None, scales, centres), counts - leading)
    filled = empty._replace(lead=lead, body=body, recent=recent, tokens=history.tokens).with_records(centres=centres)
    return _with_records(filled, history, keep), clipped


def mean_keys(keys: Tensor, chosen: Mask) -> NDArray[np.float32]:
    """A fixed centre [heads, width], rotated, from the `chosen` of [heads, tokens, width]."""
    shares = (chosen / np.maximum(chosen.sum(1, keepdims=True), 1)).astype(np.float32)
    return rotate((keys.float().nan_to_num(0, 0, 0) * upload(shares, keys.device)[..., None]).sum(1)).cpu().numpy()


def _with_records(new: History, old: History, keep: Mask) -> History:
    is_whole = old.records.positions is None and np.array_equal(keep.sum(1), old.held)
    return new.with_records(
        positions=None if is_whole else Ragged.of(old.dense_positions(), keep),
        attention=None if old.records.attention is None else Ragged.of(old.dense_attention(), keep),
        query_energy=old.records.query_energy if new.records.channels is None else None,
    )


def _compact_segment(segment: Segment, keep: Mask, offsets: NDArray[np.int64]) -> Segment:
    if not segment.longest:
        return segment
    places = np.minimum(offsets[:, None] + np.arange(segment.longest), keep.shape[1] - 1)
    keep = np.take_along_axis(keep, places, 1) & first(segment.lengths)
    lengths, memory = keep.sum(1), segment.pool.memory
    if np.array_equal(lengths, segment.lengths):
        return segment
    if not lengths.any():
        return Segment.blank(segment.pool, lengths)
    compacted = Segment.blank(segment.pool, lengths)
    layout, (streams, width) = memory.layout, compacted.table.ids.shape
    order = np.zeros((streams, width * layout.page_tokens), np.int64)
    order[:, : lengths.max()] = to_front(keep)
    stream_index, sources, unused = (
        torch.from_numpy(x).to(memory.device)
        for x in (np.arange(streams)[:, None], order, ~first(lengths, order.shape[1]))
    )

    def per_token(x: Tensor) -> Tensor:
        moved = x.reshape(streams, -1, *x.shape[2:])[stream_index, sources]
        moved[unused] = 0
        return moved.view(streams * width, *x.shape[1:])

    def per_page(x: Tensor | None) -> Tensor | None:
        # Under eviction, all the pages of a stream have the same centre and page scale.
        return None if x is None else x.view(streams, -1, x.shape[-1])[:, 0].repeat_interleave(width, 0)

    old = memory.read(segment.table.ids.ravel())
    new = old.new_zeros(streams * width, layout.page_bytes)
    for plane in (layout.keys, layout.values):
        codes, scales, centre, page_scale = unpack(plane, old)
        scales = None if scales is None else per_token(raw_bits(scales))
        pack(plane, Coded(per_token(codes), scales, per_page(centre), per_page(page_scale)), new)
    memory.write(compacted.table.ids.ravel(), new)
    return compacted
