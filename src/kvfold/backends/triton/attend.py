# mypy: ignore-errors
# Kernels are in Triton's language, whose annotations are not Python types.
"""Attention over a share of one run's tokens, and the merge of the shares.

A row is one query of one head of a group, so one read of a page serves the whole group. Rows are the
narrow side of both products: a decode step has few, and tensor cores take as few as eight there.
"""

import triton
import triton.language as tl

from kvfold.backends.triton.numbers import SMALLEST_SCALE, narrow, product, rotate, unrotate, widen
from kvfold.backends.triton.tiles import deal, load_centre, load_codes, load_scales, page_at

# For each run and stream: the table's address, start, stop, reach, real queries, and the output's address.
RECORD = tl.constexpr(6)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3e38)


@triton.jit(do_not_specialize=["streams", "rows", "share", "first_part", "parts", "window"])
def attend_kernel(
    records,
    partials,  # [streams, rows, parts, V.width + 1]: a share's output, then its log-sum-exp in base 2
    queries,
    query_strides,
    channels,  # [runs, streams, K.width] or None
    keys,  # the fresh tokens, or None to read pages
    key_strides,
    values,
    value_strides,
    key_signs,
    value_signs,
    streams,
    rows,
    share,  # tiles for each program
    first_part,
    parts,
    scale,
    softcap,  # or None
    window,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEY_TYPE: tl.constexpr,
    VALUE_TYPE: tl.constexpr,
    LATENT: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
):
    blocks = (rows + ROWS - 1) // ROWS
    # The last rows have the most tokens to see, so they start first.
    stream, block = (tl.program_id(0) // blocks).to(tl.int64), blocks - 1 - tl.program_id(0) % blocks
    run = tl.program_id(2) * streams + stream
    record = records + run * RECORD
    table = tl.load(record).to(tl.pointer_type(tl.int64))
    start, stop = tl.load(record + 1).to(tl.int32), tl.load(record + 2).to(tl.int32)
    reach, count = tl.load(record + 3).to(tl.int32), tl.load(record + 4).to(tl.int32)
    row = block * ROWS + tl.arange(0, ROWS)
    real, newest = row < count * GROUP, reach + row // GROUP
    start = tl.maximum(start, reach + block * ROWS // GROUP - window + 1)
    stop = tl.minimum(stop, reach + tl.minimum((block * ROWS + ROWS - 1) // GROUP + 1, count))
    first_tile = start // TILE + tl.program_id(1) * share
    end_tile = tl.where(start < stop, tl.minimum(first_tile + share, (stop + TILE - 1) // TILE), 0)

    batch_row, head = stream // HEADS, stream % HEADS
    query = queries + batch_row * query_strides[0] + (head * GROUP + row % GROUP) * query_strides[1]
    query = (query + (row // GROUP).to(tl.int64) * query_strides[2])[:, None]
    key_channel, value_channel = tl.arange(0, K.block), tl.arange(0, V.block)
    source = key_channel
    if channels is not None:
        source = tl.load(channels + run * K.width + key_channel, key_channel < K.width, 0)
    if LATENT:
        source += V.width
        _, latent, latent_size = _load_queries(query, value_channel, query_strides[3], real, value_signs, V, VALUE_TYPE)
    whole, plain, plain_size = _load_queries(query, source, query_strides[3], real, key_signs, K, KEY_TYPE)
    if K.centre >= 0 and K.block <= 256:
        # Changes nothing, but makes Triton keep each row in one warp, so that its sums need no barrier.
        whole = tl.gather(whole, tl.broadcast_to(key_channel[None, :], whole.shape), 1)
    if K.bits == 4:
        plain = deal(plain)

    peak = tl.full((ROWS,), _LOWEST, tl.float32)
    totals = tl.full((TILE, ROWS), 0.0, tl.float32)  # summed over tokens once, at the end
    output = tl.full((V.block, ROWS), 0.0, tl.float32)
    for tile in tl.range(first_tile, end_tile, num_stages=STAGES):
        slot = tile * TILE + tl.arange(0, TILE)
        held = (slot >= start) & (slot < stop)
        if keys is None:
            page, first = page_at(table, tile // (K.tokens // TILE)), tile % (K.tokens // TILE) * TILE
            k = load_codes(page, first, held, K, TILE, True)
            v = load_codes(page, first, held, V, TILE, not LATENT)
        else:
            k = _load_fresh(keys, key_strides, batch_row, head, slot, held, K)
            v = tl.trans(_load_fresh(values, value_strides, batch_row, head, slot, held, V))
        k, v = _operand(k, KEY_TYPE), _operand(v, VALUE_TYPE)

        logits = product(k, plain, None) * plain_size[None, :]
        if K.scales >= 0:
            key_scales, centred = load_scales(page, first, K, TILE)
            logits *= key_scales[:, None]
            if K.centre >= 0:
                logits += tl.where(centred[:, None], tl.sum(whole * load_centre(page, K)[None, :], 1)[None, :], 0.0)
        if V.scales >= 0:
            value_scales, _unused = load_scales(page, first, V, TILE)
            value_scales = tl.where(held, value_scales, 1.0)[:, None]
        if LATENT:
            shared = product(tl.trans(v), latent, None) * latent_size[None, :]
            logits += shared * value_scales if V.scales >= 0 else shared
        if softcap is not None:
            logits = _tanh(logits * (scale / softcap)) * (softcap * _LOG2_E)
        else:
            logits *= scale * _LOG2_E
        age = newest[None, :] - slot[:, None]
        visible = held[:, None] & (age >= 0) & (age < window)
        logits = tl.where(visible, logits, float("-inf"))

        # The peak takes in the values' scales, so that scaled weights are at most 1 and fit float16.
        heights = logits + tl.log2(tl.maximum(value_scales, SMALLEST_SCALE)) if V.scales >= 0 else logits
        new_peak = tl.maximum(peak, tl.max(heights, 0))
        decay, weights = tl.exp2(peak - new_peak)[None, :], tl.exp2(logits - new_peak[None, :])
        peak, totals = new_peak, totals * decay + weights
        if V.scales >= 0:
            weights = tl.where(visible, weights * value_scales, 0.0)
        rounded = narrow(weights, VALUE_TYPE)
        output = product(v, deal(rounded) if V.bits == 4 and not LATENT else rounded, output * decay)

    total = tl.sum(totals, 0)
    mixed = tl.trans(output / tl.where(total == 0, 1.0, total)[None, :])
    if V.is_integer:
        mixed = unrotate(mixed, value_signs, V)
    part = first_part + tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    target = partials + ((stream * rows + row) * parts + part) * (V.width + 1)
    tl.store(target[:, None] + value_channel[None, :], mixed, real[:, None] & (value_channel[None, :] < V.width))
    tl.store(target + V.width, peak + tl.log2(total), real)


@triton.jit(do_not_specialize=["rows", "parts"])
def merge_kernel(
    records,
    partials,
    sinks,  # or None
    output_strides,
    rows,
    parts,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
):
    blocks = (rows + ROWS - 1) // ROWS
    stream, row = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    real, channel = row < tl.load(records + stream * RECORD + 4) * GROUP, tl.arange(0, BLOCK)
    peak, total = tl.full((ROWS,), _LOWEST, tl.float32), tl.full((ROWS,), 0.0, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + stream % HEADS * GROUP + row % GROUP) * _LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    output = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[None, :]
        source = partials + ((stream * rows + row[:, None]) * parts + part) * (WIDTH + 1)
        wanted = real[:, None] & (part < parts)
        sizes = tl.load(source + WIDTH, wanted, float("-inf"))
        shares = tl.load(source[:, :, None] + channel[None, None, :], wanted[:, :, None] & (channel < WIDTH), 0.0)
        new_peak = tl.maximum(peak, tl.max(sizes, 1))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(sizes - new_peak[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        output = output * decay[:, None] + tl.sum(shares * weights[:, :, None], 1)
    output /= tl.where(total == 0, 1.0, total)[:, None]
    if tl.float16 == DTYPE:  # as `formats.codecs.saturated`
        output = tl.where(tl.abs(output) < float("inf"), tl.minimum(tl.maximum(output, -65504.0), 65504.0), output)
    target = tl.load(records + stream * RECORD + 5).to(tl.pointer_type(DTYPE))
    target += (row % GROUP).to(tl.int64) * output_strides[1] + (row // GROUP).to(tl.int64) * output_strides[2]
    target = target[:, None] + channel[None, :].to(tl.int64) * output_strides[3]
    tl.store(target, narrow(output, DTYPE), real[:, None] & (channel[None, :] < WIDTH))


@triton.jit
def _load_queries(query, source, stride, real, signs, P: tl.constexpr, DTYPE: tl.constexpr):
    """In the plane's basis: [rows, channels] float32, then [channels, rows] over a power of two, and that power."""
    wanted = real[:, None] & (tl.arange(0, P.block)[None, :] < P.width)
    x = widen(tl.load(query + source[None, :].to(tl.int64) * stride, wanted, 0.0))
    if P.is_integer:
        x = rotate(x, signs, P)
    exponent = tl.max(x.to(tl.int32, bitcast=True) & 0x7F800000, 1)
    exponent = tl.minimum(tl.maximum(exponent, 1 << 23), 253 << 23)
    inverse = ((254 << 23) - exponent).to(tl.float32, bitcast=True)
    return x, tl.trans(narrow(x * inverse[:, None], DTYPE)), exponent.to(tl.float32, bitcast=True)


@triton.jit
def _load_fresh(x, strides, batch_row, head, slot, held, P: tl.constexpr):
    channel = tl.arange(0, P.block)[None, :]
    x += batch_row * strides[0] + head * strides[1]
    place = slot[:, None].to(tl.int64) * strides[2] + channel.to(tl.int64) * strides[3]
    return tl.load(x + place, held[:, None] & (channel < P.width), 0.0)


@triton.jit
def _operand(x, DTYPE: tl.constexpr):
    if x.dtype == DTYPE:
        return x
    else:
        return widen(x)


@triton.jit
def _tanh(x):
    # The series is for small arguments, where the exponential form cancels.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp2(x * (2 * _LOG2_E)) + 1))
