"""Moves the tokens that stay into fewer pages, and gives them the biases and values that stand in for the rest."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import Write
from kvfold.backends.memory import upload
from kvfold.backends.pytorch.step import kept_channels
from kvfold.cache.history import History, Turn
from kvfold.cache.pools import Pool, Pools
from kvfold.cache.ragged import Mask, Ragged, first, to_front
from kvfold.cache.segment import Segment
from kvfold.errors import InvalidInput
from kvfold.formats.codecs import encode, saturated
from kvfold.formats.packing import Coded, biases_of, merge, pack, raw_bits, unpack
from kvfold.formats.rotation import rotate
from kvfold.pages import Counts


def compact(history: History, keep: Mask) -> History:
    """Keeps the tokens where `keep` [streams, n] is True. Their codes and biases are copied as they are."""
    lead, body, recent = (_compact_segment(segment, keep, offsets) for segment, offsets in _placed(history))
    return _with_records(history._replace(lead=lead, body=body, recent=recent, turn=None), history, keep)


def refit(
    history: History, pools: Pools, biases: Tensor, values: Tensor | None = None, replaced: Mask | None = None
) -> tuple[History, int]:
    """Gives the held tokens new logit `biases` [streams, n] in place of those they had, and new `values`
    [streams, n, width] where `replaced` [streams, n] is True, or else everywhere. Keys and other values keep their
    codes. It follows `compact` or `rebuild`. Also returns the number of clipped values.

    The body moves to pages with biases. The lead and the recent tokens do so only if one of theirs is not 0.
    """
    geometry, present = history.spec.geometry, first(history.held)
    replaced = present & (values is not None if replaced is None else replaced)
    if biases.shape != present.shape or (values is not None and values.shape != (*present.shape, geometry.value_width)):
        raise InvalidInput(f"A fit needs a bias and a value for each of {list(present.shape)} held tokens.")
    biases = biases.to(geometry.device, torch.float16).where(upload(present, geometry.device), 0.0)
    if not biases.isfinite().all():
        raise InvalidInput("A logit bias must be finite in float16. Clamp the fitted biases.")
    is_precise = first(history.lead.lengths, present.shape[1]) | ~first(
        history.held - history.recent.lengths, present.shape[1]
    )
    spec = history.spec.with_biases(pools, True, bool(biases.cpu().numpy()[is_precise].any()))
    scales = history.records.fp8_scales
    (lead, _), (body, clipped), (recent, _) = (
        _refit_segment(segment, offsets, pool, biases, values, replaced, scales)
        for (segment, offsets), pool in zip(_placed(history), (spec.precise, spec.body, spec.precise), strict=True)
    )
    return history._replace(spec=spec, lead=lead, body=body, recent=recent, turn=None), clipped


def begin_turn(history: History) -> History:
    """Remembers the recent tokens, so that a turn which is rolled back and repeated gives the same result.

    It starts from the last few, which are all that there is room to keep. Narrow keys keep them all.
    """
    recent, kept = history.recent, history.spec.turn_tokens
    if history.records.channels is None:
        recent = recent.keep_last(kept)
        newest = ~first(recent.lengths - kept, recent.longest)
        if recent.longest > kept:
            recent = _compact_segment(recent, newest, np.zeros_like(recent.lengths))
    return history._replace(recent=recent, turn=Turn(recent, history.tokens))


def rebuild(history: History, keep: Mask, empty: History, keys: Tensor, values: Tensor) -> tuple[History, int]:
    """Encodes one layer's kept tokens into `empty`. `keys` and `values` are the history's, [heads, n, width].

    Also returns the number of clipped values. If the history has biases, all of `empty`'s pages need room for them.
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
    if history.has_biases:  # the pages are new, so they can be written in place
        biases = history.dense_biases()[heads, order]
        for segment, offsets in _placed(filled):
            if segment.longest:
                pages = segment.read_as(segment.pool)
                stored = biases_of(segment.pool.memory.layout, pages)
                assert stored is not None
                stored.copy_(_by_page(biases, segment, offsets))
                segment.pool.memory.write(segment.table.ids.ravel(), pages)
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


def _placed(history: History) -> list[tuple[Segment, Counts]]:
    """Each segment, and where it begins among each stream's held tokens."""
    lead, held = history.lead, history.held
    return [(lead, held * 0), (history.body, lead.lengths), (history.recent, held - history.recent.lengths)]


def _by_page(x: Tensor, segment: Segment, offsets: Counts) -> Tensor:
    """The segment's part of x [streams, n, ...], as [streams * pages, page tokens, ...]. Unused slots get any."""
    size = segment.pool.allocator.page_tokens
    places = np.minimum(offsets[:, None] + np.arange(-(-segment.longest // size) * size), x.shape[1] - 1)
    return x[torch.arange(len(x), device=x.device)[:, None], upload(places, x.device)].view(-1, size, *x.shape[2:])


def _refit_segment(
    segment: Segment,
    offsets: Counts,
    pool: Pool,
    biases: Tensor,
    values: Tensor | None,
    replaced: Mask,
    fp8_scales: NDArray[np.float32] | None,
) -> tuple[Segment, int]:
    layout, device = pool.memory.layout, pool.memory.device
    if not segment.longest:
        return segment.in_pool(pool), 0
    chosen = _by_page(upload(replaced, device), segment, offsets)
    chosen &= upload(first(segment.lengths, chosen.numel() // len(offsets)), device).view_as(chosen)
    if layout.biases is None and not chosen.any():
        return segment, 0
    pages, plane, clipped = segment.read_as(pool), layout.values, 0
    if (stored := biases_of(layout, pages)) is not None:
        stored.copy_(_by_page(biases, segment, offsets))
    if values is not None and chosen.any():
        old, x = unpack(plane, pages), _by_page(values.to(device).float(), segment, offsets)
        x = saturated(x, plane.codec.dtype) if plane.codec.dtype and plane.codec.is_exact else x
        new, clips = encode(plane, x, None, None if fp8_scales is None else old.page_scale)
        merge(plane, old, new._replace(page_scale=None), chosen, pages)
        clipped = 0 if clips is None else int((clips * chosen).sum())
    fresh = Segment.blank(pool, segment.lengths)
    pool.memory.write(fresh.table.ids.ravel(), pages)
    return fresh, clipped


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
    if (biases := biases_of(layout, old)) is not None:
        new[:, layout.biases] = per_token(raw_bits(biases)).view(torch.uint8)
    memory.write(compacted.table.ids.ravel(), new)
    return compacted
