"""Moves the tokens that stay into fewer pages."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.cache.history import History, Turn
from kvfold.cache.ragged import Mask, Ragged, first, to_front
from kvfold.cache.segment import Segment
from kvfold.formats import SMALL_PAGE_TOKENS
from kvfold.formats.packing import Coded, pack, raw_bits, unpack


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
    if history.channels is None:
        recent = recent.keep_last(SMALL_PAGE_TOKENS)
        newest = ~first(recent.lengths - SMALL_PAGE_TOKENS, recent.longest)
        if recent.longest > SMALL_PAGE_TOKENS:
            recent = _compact_segment(recent, newest, np.zeros_like(recent.lengths))
    return history._replace(recent=recent, turn=Turn(recent.fork(), history.tokens))


def rebuild(history: History, keep: Mask, empty: History, keys: Tensor, values: Tensor) -> History:
    """Encodes the kept tokens into `empty`. `keys` and `values` are the history's, [rows, heads, n, width]."""
    order = torch.from_numpy(to_front(keep)).to(keys.device).unflatten(0, keys.shape[:2])
    rows, heads = (torch.arange(size, device=keys.device) for size in keys.shape[:2])
    keys, values = (x[rows[:, None, None], heads[:, None], order] for x in (keys, values))
    empty = empty._replace(tokens=history.tokens, fewest=history.fewest, clipped=history.clipped)
    return _with_records(empty.fill(keys, values, keep.sum(1)), history, keep)


def _with_records(new: History, old: History, keep: Mask) -> History:
    is_whole = old.positions is None and np.array_equal(keep.sum(1), old.held)
    return new._replace(
        positions=None if is_whole else Ragged.of(old.dense_positions(), keep),
        attention=None if old.attention is None else Ragged.of(old.dense_attention(), keep),
        query_energy=old.query_energy if new.channels is None else None,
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
        return Segment.empty(segment.pool, len(lengths))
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
