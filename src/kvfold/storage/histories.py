"""A layer's history, to and from the tensors of a file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.history import History, Turn
from kvfold.cache.ragged import Ragged, first
from kvfold.cache.segment import Segment
from kvfold.cache.spec import Geometry
from kvfold.cache.store import Pool
from kvfold.checks import whole_number
from kvfold.formats.packing import Coded, pack, raw_bits, unpack
from kvfold.pages import Counts, Ids
from kvfold.storage.container import DTYPE_NAMES, DTYPES, Contents, require

# (geometry, whether the keys are pruned) to an empty history of the layer
EmptyHistory = Callable[[Geometry, bool], History]

_MOST_HEADS = 4096


def describe_history(history: History) -> dict[str, Any]:
    geometry = history.spec.geometry
    return {
        "kv_heads": geometry.heads,
        "key_width": geometry.key_width,
        "value_width": geometry.value_width,
        "key_dtype": DTYPE_NAMES[geometry.key_dtype],
        "value_dtype": DTYPE_NAMES[geometry.value_dtype],
        "clipped_values": int(history.clipped),
    }


def read_geometry(description: Any, device: torch.device) -> Geometry:
    sizes = (whole_number(key, description[key], 1, _MOST_HEADS) for key in ("kv_heads", "key_width", "value_width"))
    heads, key_width, value_width = sizes
    key_dtype, value_dtype = DTYPES[description["key_dtype"]], DTYPES[description["value_dtype"]]
    return Geometry(heads, key_width, value_width, key_dtype, value_dtype, device)


def read_clipped(description: Any) -> int:
    return whole_number("clipped_values", description["clipped_values"], 0, 2**62)


def add_history(contents: Contents, name: str, history: History, recent_only: bool = False) -> None:
    _add_segment(contents, f"{name}.recent", history.recent)
    if recent_only:
        return
    if history.turn is not None:
        _add_segment(contents, f"{name}.turn", history.turn.recent)
        contents.add(f"{name}.turn.tokens", history.turn.tokens)
    _add_segment(contents, f"{name}.lead", history.lead)
    _add_segment(contents, f"{name}.body", history.body)
    contents.add(f"{name}.key_channels", history.channels)
    contents.add(f"{name}.key_centres", history.centres)
    contents.add(f"{name}.query_energy", history.query_energy)
    for part, record in (("positions", history.positions), ("scores", history.attention)):
        if record is not None:
            contents.add(f"{name}.{part}.values", record.flat)
            contents.add(f"{name}.{part}.lengths", record.lengths)


def read_history(
    contents: Contents, name: str, geometry: Geometry, tokens: Counts, empty: EmptyHistory, is_evicted: bool
) -> History:
    """`tokens` [rows] are the real tokens so far. Only a layer that `is_evicted`, or has a window, holds fewer."""
    streams = len(tokens) * geometry.heads
    contents.view(f"{name}.body.lengths", torch.int64, streams)  # before anything of that size is made
    history = empty(geometry, f"{name}.key_channels" in contents.tensors)
    spec, seen = history.spec, tokens.repeat(geometry.heads)
    width = spec.body.memory.layout.keys.width
    lead = _read_segment(contents, f"{name}.lead", spec.precise, streams)
    body = _read_segment(contents, f"{name}.body", spec.body, streams)
    held = lead.lengths + body.lengths
    positions = _read_record(contents, f"{name}.positions", torch.int32, held)
    history = history._replace(
        lead=lead,
        body=body,
        tokens=tokens,
        fewest=int(tokens.min()),
        channels=contents.optional(f"{name}.key_channels", torch.int32, streams, width),
        centres=contents.optional(f"{name}.key_centres", torch.float32, streams, width),
        query_energy=contents.optional(f"{name}.query_energy", torch.float32, streams, geometry.key_width),
        positions=positions,
        attention=_read_record(contents, f"{name}.scores", torch.float32, held),
    )
    fewest = np.minimum(seen, spec.window - 1) if spec.window else 0 if is_evicted and positions is not None else seen
    require(((fewest <= held) & (held <= seen)).all(), f"{name} holds the wrong number of tokens")
    require(lead.longest <= spec.lead_tokens, f"{name} has too many leading tokens")
    if history.channels is None:
        require(width == geometry.key_width, f"{name} lacks its key channels")
    else:
        require(_ascend(history.channels, np.full(streams, width), geometry.key_width), f"{name} has bad key channels")
    require(positions is None or _ascend(history.dense_positions(), held, seen[:, None]), f"{name} has bad positions")
    if (then := contents.optional(f"{name}.turn.tokens", torch.int64, len(tokens))) is not None:
        turn = Turn(_read_segment(contents, f"{name}.turn", spec.precise, streams), then)
        since = (tokens - then).repeat(geometry.heads)
        fits = spec.window or (turn.recent.lengths <= np.maximum(body.lengths - since, 0)).all()
        require(spec.recent_tokens and fits and ((then >= 0) & (then <= tokens)).all(), f"{name} has a bad turn")
        history = history._replace(turn=turn)
    return with_recent(contents, name, history)


def with_recent(contents: Contents, name: str, history: History) -> History:
    recent = _read_segment(contents, f"{name}.recent", history.spec.precise, len(history.held))
    fits = history.spec.window or (recent.lengths <= history.body.lengths).all()
    require(fits and (history.spec.recent_tokens or not recent.longest), f"{name} has too many recent tokens")
    return history._replace(recent=recent)


def clean_pages(pool: Pool, ids: Ids, filled: Counts) -> Tensor:
    """[len(ids), page bytes]. Unused bytes are zero, since in memory they may be left from another sequence."""
    layout, pages = pool.memory.layout, pool.memory.read(ids).cpu()
    planes, used = (layout.keys, layout.values), np.zeros(layout.page_bytes, np.bool_)
    for plane in planes:
        for part in filter(None, (plane.codes, plane.scales, plane.centre, plane.page_scale)):
            used[part] = True
    pages.numpy()[:, ~used] = 0
    is_padded = any(plane.padded_width != plane.width for plane in planes)
    if len(partial := np.flatnonzero(is_padded | (filled < layout.page_tokens))):
        some, unused = pages[partial], torch.from_numpy(~first(filled[partial], layout.page_tokens))
        for plane in planes:
            codes, scales, *_ = unpack(plane, some)
            scales = None if scales is None else raw_bits(scales).masked_fill(unused, 0)
            pack(plane, Coded(codes.masked_fill(unused[..., None], 0), scales), some)
        pages[partial] = some
    return pages


def page_fill(lengths: Counts, page_tokens: int) -> Counts:
    """[streams, pages]: the tokens in each page."""
    fill: Counts = (lengths[:, None] - np.arange(0, lengths.max(), page_tokens)).clip(0, page_tokens)
    return fill


def _add_segment(contents: Contents, name: str, segment: Segment) -> None:
    contents.add(f"{name}.lengths", segment.lengths)
    if not segment.longest:
        return
    fill = page_fill(segment.lengths, segment.pool.allocator.page_tokens)
    listed = segment.table.ids[:, : fill.shape[1]][fill > 0]
    # Numbered by first use, so that the file does not depend on where the pages lay in memory.
    _, firsts, inverse = np.unique(listed, return_index=True, return_inverse=True)
    numbers = firsts.argsort().argsort()[inverse]
    table, filled = np.full(fill.shape, -1, np.int32), np.zeros(len(firsts), np.int64)
    table[fill > 0] = numbers
    np.maximum.at(filled, numbers, fill[fill > 0])
    contents.add(f"{name}.table", table)
    contents.add(f"{name}.pages", clean_pages(segment.pool, listed[np.sort(firsts)], filled))


def _read_segment(contents: Contents, name: str, pool: Pool, streams: int) -> Segment:
    lengths, size = contents.array(f"{name}.lengths", torch.int64, streams), pool.allocator.page_tokens
    require(lengths.min() >= 0, f"{name} has a negative length")
    if not lengths.any():
        return Segment.empty(pool, streams)
    table = contents.array(f"{name}.table", torch.int32, streams, -(-int(lengths.max()) // size))
    pages = contents.view(f"{name}.pages", torch.uint8, None, pool.allocator.page_bytes)
    listed = page_fill(lengths, size) > 0
    is_whole = np.array_equal(np.unique(table[listed]), np.arange(len(pages))) and (table[~listed] == -1).all()
    require(is_whole, f"{name} lists pages that it does not have")
    fresh = Segment.blank(pool, np.array([len(pages) * size]))
    pool.memory.write(fresh.table.ids[0], pages.to(pool.memory.device))
    return fresh.holding(fresh.table.derive(np.where(listed, fresh.table.ids[0, table], np.int32(-1))), lengths)


def _read_record(contents: Contents, name: str, dtype: torch.dtype, held: Counts) -> Ragged | None:
    lengths = contents.optional(f"{name}.lengths", torch.int64, len(held))
    if lengths is None:
        return None
    require(((lengths >= 0) & (lengths <= held)).all(), f"{name} covers tokens that are not held")
    return Ragged(contents.array(f"{name}.values", dtype, int(lengths.sum())), lengths)


def _ascend(numbers: Ids, counts: Counts, limit: Counts | int) -> bool:
    """Whether the first `counts` of each row rise strictly, from 0 or more to below `limit`."""
    rises = np.diff(numbers.astype(np.int64), axis=1, prepend=-1) > 0
    return bool((rises & (numbers < limit))[first(counts, numbers.shape[1])].all())
