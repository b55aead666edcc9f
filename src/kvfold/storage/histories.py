"""A layer's history, to and from the tensors of a file."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import stack_tables
from kvfold.cache.clusters import Clusters
from kvfold.cache.history import History, Records, Turn
from kvfold.cache.pools import Pool, Pools
from kvfold.cache.ragged import Ragged, first
from kvfold.cache.segment import Segment
from kvfold.cache.settings import Settings
from kvfold.cache.spec import Geometry, LayerSpec
from kvfold.checks import whole_number
from kvfold.errors import InvalidInput
from kvfold.formats import Layout
from kvfold.formats.packing import Coded, biases_of, pack, raw_bits, unpack
from kvfold.pages import Counts, Ids, PageTable
from kvfold.storage.container import Contents, dtype_name, named_dtype, require

_NO_TURN = -1
_MOST_HEADS = 4096


def describe_history(history: History, clipped: int) -> dict[str, Any]:
    geometry = history.spec.geometry
    return {
        "kv_heads": geometry.heads,
        "key_width": geometry.key_width,
        "value_width": geometry.value_width,
        "key_dtype": dtype_name(geometry.key_dtype),
        "value_dtype": dtype_name(geometry.value_dtype),
        "clipped_values": int(clipped),
    }


def read_geometry(description: Any, device: torch.device) -> Geometry:
    sizes = (whole_number(key, description[key], 1, _MOST_HEADS) for key in ("kv_heads", "key_width", "value_width"))
    heads, key_width, value_width = sizes
    key_dtype, value_dtype = named_dtype(description["key_dtype"]), named_dtype(description["value_dtype"])
    return Geometry(heads, key_width, value_width, key_dtype, value_dtype, device)


def read_clipped(description: Any) -> int:
    return whole_number("clipped_values", description["clipped_values"], 0, 2**62)


def add_layer(contents: Contents, name: str, rows: list[History], pools: Pools) -> None:
    """`rows` are one layer's history in each sequence."""
    biased = [
        any(row.spec.body.memory.layout.biases for row in rows),
        any(row.spec.precise.memory.layout.biases for row in rows),
    ]
    if any(biased):
        rows = [row.in_spec(row.spec.with_biases(pools, *biased)) for row in rows]
        contents.add(f"{name}.has_biases", np.array(biased, np.uint8))
    _add_segment(contents, f"{name}.recent", [row.recent for row in rows])
    if len({row.spec.body.memory.layout for row in rows}) > 1:
        raise InvalidInput("Only some rows have had their keys pruned. Give every row a token before saving.")
    if any(row.turn for row in rows):
        turns = [row.turn or Turn(row.recent.truncate(row.held * 0), _NO_TURN) for row in rows]
        _add_segment(contents, f"{name}.turn", [turn.recent for turn in turns])
        contents.add(f"{name}.turn.tokens", np.array([turn.tokens for turn in turns]))
    _add_segment(contents, f"{name}.lead", [row.lead for row in rows])
    ids = stack_tables([row.body_ids for row in rows])
    lengths = np.concatenate([row.body.lengths + row.clustered for row in rows])
    _add_pages(contents, f"{name}.body", rows[0].spec.body, ids, lengths, [x.clusters for x in rows if x.clusters])
    records = Records.stack([row.records for row in rows], rows[0].spec.geometry.heads)
    contents.add(f"{name}.key_channels", records.channels)
    contents.add(f"{name}.key_centres", records.centres)
    contents.add(f"{name}.query_energy", records.query_energy)
    for part, record in (("positions", records.positions), ("scores", records.attention)):
        if record is not None:
            contents.add(f"{name}.{part}.values", record.flat)
            contents.add(f"{name}.{part}.lengths", record.lengths)


def add_recent(contents: Contents, history: History) -> None:
    """Only the recent tokens of layers that hold every token. All at once, which takes a fraction of the calls."""
    recent = history.recent
    if recent.longest:
        fill = page_fill(recent.lengths, recent.pool.allocator.page_tokens)
        pages = clean_pages(recent.pool, recent.table.ids[:, : fill.shape[1]].ravel(), fill.ravel()).unflatten(
            0, fill.shape
        )
    for layer in history.layers:
        name, streams = f"layers.{layer}.recent", history.streams_of(layer)
        contents.add(f"{name}.lengths", recent.lengths[streams])
        if recent.longest:
            contents.add(f"{name}.table", np.arange(fill[streams].size, dtype=np.int32).reshape(fill[streams].shape))
            contents.add(f"{name}.pages", pages[streams].flatten(0, 1))


def read_layer(
    contents: Contents, settings: Settings, layer: int, geometry: Geometry, lengths: Counts
) -> list[History]:
    """The layer's history in each sequence, given their `lengths`."""
    name, heads = f"layers.{layer}", geometry.heads
    streams = len(lengths) * heads
    contents.view(f"{name}.body.lengths", torch.int64, streams)  # before anything of that size is made
    empty = settings.empty_history((layer,), geometry, f"{name}.key_channels" in contents.tensors)
    spec, width = empty.spec, empty.spec.body.memory.layout.keys.width
    if (biased := contents.optional(f"{name}.has_biases", torch.uint8, 2)) is not None:
        require(layer in settings.compressed, f"{name} has biases but no policy")
        spec = spec.with_biases(settings.pools, *biased.tolist())
    lead = _read_segment(contents, f"{name}.lead", spec.precise, streams)
    body = _read_segment(contents, f"{name}.body", spec.body, streams)
    recent = read_recent(contents, name, spec, body)
    records = Records(
        channels=contents.optional(f"{name}.key_channels", torch.int32, streams, width),
        centres=contents.optional(f"{name}.key_centres", torch.float32, streams, width),
        query_energy=contents.optional(f"{name}.query_energy", torch.float32, streams, geometry.key_width),
        positions=_read_record(contents, f"{name}.positions", torch.int32, lead.lengths + body.lengths),
        attention=_read_record(contents, f"{name}.scores", torch.float32, lead.lengths + body.lengths),
    )
    then = contents.optional(f"{name}.turn.tokens", torch.int64, len(lengths))
    turns = None if then is None else _read_segment(contents, f"{name}.turn", spec.precise, streams, recent)
    rows = []
    for row, tokens in enumerate(lengths.tolist()):
        own = slice(row * heads, (row + 1) * heads)
        turn = Turn(turns.select(own), int(then[row])) if turns and then[row] != _NO_TURN else None
        segments = lead.select(own), body.select(own), recent.select(own)
        rows.append(settings.with_scales(History(spec, (layer,), *segments, tokens, records.select(own), turn)))
        _check(name, rows[-1], layer in settings.compressed)
    return rows


def read_recent(contents: Contents, name: str, spec: LayerSpec, body: Segment) -> Segment:
    recent = _read_segment(contents, f"{name}.recent", spec.precise, len(body.lengths))
    fits = spec.window or (recent.lengths <= body.lengths).all()
    require(fits and (spec.recent_tokens or not recent.longest), f"{name} has too many recent tokens")
    return recent


def _check(name: str, history: History, is_evicted: bool) -> None:
    """Only a layer that `is_evicted`, or has a window, holds fewer tokens than it has seen."""
    spec, held, tokens, turn = history.spec, history.held, history.tokens, history.turn
    channels, positions = history.records.channels, history.records.positions
    width, whole = spec.body.memory.layout.keys.width, spec.geometry.key_width
    fewest = min(tokens, spec.window - 1) if spec.window else 0 if is_evicted and positions is not None else tokens
    require(((fewest <= held) & (held <= tokens)).all(), f"{name} holds the wrong number of tokens")
    require(history.lead.longest <= spec.lead_tokens, f"{name} has too many leading tokens")
    if channels is None:
        require(width == whole, f"{name} lacks its key channels")
    else:
        require(_ascend(channels, np.full(len(held), width), whole), f"{name} has bad key channels")
    require(positions is None or _ascend(history.dense_positions(), held, tokens), f"{name} has bad positions")
    if turn is not None:
        require(spec.recent_tokens and 0 <= turn.tokens <= tokens, f"{name} has a bad turn")
        fits = (turn.recent.lengths <= np.maximum(history.body.lengths - (tokens - turn.tokens), 0)).all()
        require(spec.window or fits, f"{name} has a bad turn")


def clean_pages(pool: Pool, ids: Ids, filled: Counts, clusters: Sequence[Clusters] = ()) -> Tensor:
    """[len(ids), page bytes], with the tokens of any that belong to the `clusters` back in order.

    Unused bytes are zero, since in memory they may be left from another sequence.
    """
    pages = pool.memory.read(ids).cpu()
    for each in clusters:
        each.restore_among(ids, pages)
    return zero_unused(pool.memory.layout, pages, filled)


def zero_unused(layout: Layout, pages: Tensor, filled: Counts) -> Tensor:
    """With NumPy, which starts no threads: the server's store is written while the model has all the cores."""
    data = pages.numpy()
    data &= _used_bits(layout, layout.page_tokens)
    for tokens in np.unique(filled[filled < layout.page_tokens]).tolist():
        data[filled == tokens] &= _used_bits(layout, tokens)
    return pages


@lru_cache(1024)
def _used_bits(layout: Layout, tokens: int) -> NDArray[np.uint8]:
    """A page in which just the bits that so many tokens use are set."""
    page, unused = torch.zeros(1, layout.page_bytes, dtype=torch.uint8, device="cpu"), slice(tokens, None)
    for plane in (layout.keys, layout.values):
        for part in filter(None, (plane.codes, plane.scales, plane.centre, plane.page_scale, layout.biases)):
            page[:, part] = 0xFF
        coded = unpack(plane, page)
        codes, scales = coded.codes.clone(), None if coded.scales is None else raw_bits(coded.scales).clone()
        for values in (codes, scales):
            if values is not None:
                values[:, unused] = 0
        pack(plane, Coded(codes, scales), page)
    if (biases := biases_of(layout, page)) is not None:
        biases[:, unused] = 0
    return np.asarray(page[0])


def page_fill(lengths: Counts, page_tokens: int) -> Counts:
    """[streams, pages]: the tokens in each page."""
    fill: Counts = (lengths[:, None] - np.arange(0, lengths.max(), page_tokens)).clip(0, page_tokens)
    return fill


def _add_segment(contents: Contents, name: str, rows: list[Segment]) -> None:
    segment = Segment.stack(rows) if len(rows) > 1 else rows[0]
    _add_pages(contents, name, segment.pool, segment.table.ids, segment.lengths)


def _add_pages(
    contents: Contents, name: str, pool: Pool, ids: Ids, lengths: Counts, clusters: Sequence[Clusters] = ()
) -> None:
    contents.add(f"{name}.lengths", lengths)
    if not lengths.any():
        return
    fill = page_fill(lengths, pool.allocator.page_tokens)
    listed = ids[:, : fill.shape[1]][fill > 0]
    # Numbered by first use, so that the file does not depend on where the pages lay in memory.
    _, firsts, inverse = np.unique(listed, return_index=True, return_inverse=True)
    numbers = firsts.argsort().argsort()[inverse]
    table, filled = np.full(fill.shape, -1, np.int32), np.zeros(len(firsts), np.int64)
    table[fill > 0] = numbers
    np.maximum.at(filled, numbers, fill[fill > 0])
    contents.add(f"{name}.table", table)
    contents.add(f"{name}.pages", clean_pages(pool, listed[np.sort(firsts)], filled, clusters))


def _read_segment(contents: Contents, name: str, pool: Pool, streams: int, beside: Segment | None = None) -> Segment:
    """It shares what pages it can with the segment `beside` it, as it did before the file held each apart."""
    lengths, size = contents.array(f"{name}.lengths", torch.int64, streams), pool.allocator.page_tokens
    require(lengths.min() >= 0, f"{name} has a negative length")
    if not lengths.any():
        return Segment.blank(pool, lengths)
    table = contents.array(f"{name}.table", torch.int32, streams, -(-int(lengths.max()) // size))
    pages = contents.view(f"{name}.pages", torch.uint8, None, pool.allocator.page_bytes)
    listed = page_fill(lengths, size) > 0
    is_whole = np.array_equal(np.unique(table[listed]), np.arange(len(pages))) and (table[~listed] == -1).all()
    require(is_whole, f"{name} lists pages that it does not have")
    ids, sources = np.full(len(pages), -1, np.int32), []
    if beside is not None and beside.longest:
        filled = np.zeros(len(pages), np.int64)
        np.maximum.at(filled, table[listed], page_fill(lengths, size)[listed])
        ids, sources = _pages_that_begin_with(pages, filled, beside), [beside.table]
    if (is_new := ids < 0).any():
        fresh = Segment.blank(pool, np.array([is_new.sum() * size]))
        ids[is_new], sources = fresh.table.ids[0], [*sources, fresh.table]
        new_pages = pages if is_new.all() else pages[torch.from_numpy(is_new)]
        pool.memory.write(ids[is_new], new_pages.to(pool.memory.device))
    return Segment(pool, PageTable(pool.allocator, np.where(listed, ids[table], np.int32(-1)), sources), lengths)


def _pages_that_begin_with(pages: Tensor, filled: Counts, segment: Segment) -> Ids:
    """For each of `pages`, one of the segment's whose first `filled` tokens are the same, or else -1."""
    own, found = np.unique(segment.table.ids[segment.table.ids >= 0]), np.full(len(pages), -1, np.int32)
    for count in np.unique(filled).tolist():
        starts = clean_pages(segment.pool, own, np.full(len(own), count)).numpy()
        known = dict(zip(map(bytes, starts), own.tolist(), strict=True))
        found[filled == count] = [known.get(bytes(page), -1) for page in pages.numpy()[filled == count]]
    return found


def _read_record(contents: Contents, name: str, dtype: torch.dtype, held: Counts) -> Ragged | None:
    lengths = contents.optional(f"{name}.lengths", torch.int64, len(held))
    if lengths is None:
        return None
    require(((lengths >= 0) & (lengths <= held)).all(), f"{name} covers tokens that are not held")
    return Ragged(contents.array(f"{name}.values", dtype, int(lengths.sum())), lengths)


def _ascend(numbers: Ids, counts: Counts, limit: int) -> bool:
    """Whether the first `counts` of each row rise strictly, from 0 or more to below `limit`."""
    rises = np.diff(numbers.astype(np.int64), axis=1, prepend=-1) > 0
    return bool((rises & (numbers < limit))[first(counts, numbers.shape[1])].all())
