# mypy: ignore-errors
# Kernels are in Triton's language, whose annotations are not Python types.
"""Attention over a share of one run's tokens, and the weights that eviction scores by.

A row is one query of one head of a group, so one read of a page serves the whole group. Rows are the
narrow side of both products: a decode step has few, and tensor cores take as few as eight there.
"""

import triton
import triton.language as tl

from kvfold.backends.triton import records
from kvfold.backends.triton.merge import asked_range, start_softmax
from kvfold.backends.triton.numbers import LOG2_E, LOWEST, SMALLEST_SCALE, narrow, product, rotate, unrotate, widen
from kvfold.backends.triton.tiles import deal, load_biases, load_centre, load_codes, load_scales, page_at

_TABLE, _CHANNELS, _START, _STOP, _BEFORE, _TOTAL, _FIELDS = (
    tl.constexpr(getattr(records, name))
    for name in ("TABLE", "CHANNELS", "START", "STOP", "BEFORE", "TOTAL", "READ_FIELDS")
)
_NUMBERS = (
    "at streams low high query_tokens fresh_tokens weight_count main_runs splits share side_runs first_part parts"
)


@triton.jit(do_not_specialize=[*_NUMBERS.split(), "window"])
def attend_kernel(
    plan,
    askers,
    partials,  # [high - low, query heads, parts, Q.result_width + 1]: a share's output, then its base-2 log-sum-exp
    queries,
    query_strides,
    keys,  # the fresh tokens, or None
    key_strides,
    values,
    value_strides,
    signs,
    weights,  # [streams, weight_count] to fill from the partials of an earlier launch, or None to write those
    sinks,  # for the weights, or None
    at,  # the word of the plan at which this launch's records start
    streams,
    low,  # it takes the queries from `low` to `high`
    high,
    query_tokens,  # in each entry of the batch
    fresh_tokens,
    weight_count,
    main_runs,
    splits,  # of each main run
    share,  # the least tiles in a split
    side_runs,  # which are short, and not split. The remaining programs split the fresh tokens.
    first_part,
    parts,
    scale,
    softcap,  # or None
    window,
    Q: tl.constexpr,
    MAIN: tl.constexpr,  # each of these is a reader, or None
    SIDE: tl.constexpr,
    FRESH: tl.constexpr,
):
    blocks = tl.num_programs(0) // streams
    # The last rows have the most tokens to see, so they start first.
    stream, block = tl.program_id(0) // blocks, blocks - 1 - tl.program_id(0) % blocks
    first, end, last = asked_range(askers, stream // Q.heads, low, high)
    oldest = first + block * Q.rows // Q.group
    if oldest < end:
        row, part = block * Q.rows + tl.arange(0, Q.rows), tl.program_id(1)
        token, head = first + row // Q.group, stream % Q.heads * Q.group + row % Q.group
        real = token < end
        query = queries + (first // query_tokens).to(tl.int64) * query_strides[0] + head.to(tl.int64) * query_strides[1]
        query += (token - first // query_tokens * query_tokens).to(tl.int64) * query_strides[2]
        result = partials + ((token - low) * (Q.heads * Q.group) + head).to(tl.int64) * parts * (Q.result_width + 1)
        if weights is None:
            result += (first_part + part) * (Q.result_width + 1)
            pooled = None
        else:
            result = _log_totals(result, parts, sinks, head, real)
            pooled = weights + stream.to(tl.int64) * weight_count
        # Queries are the stream's last tokens, so their places are counted back from its end.
        newest = tl.minimum(first + (block * Q.rows + Q.rows - 1) // Q.group + 1, end)
        rows = (query[:, None], real, token - last, oldest - last, newest - last, result)
        record, run_words = plan + at + stream.to(tl.int64) * _FIELDS, streams.to(tl.int64) * _FIELDS
        step, side_part, fresh_part = query_strides[3], main_runs * splits, main_runs * splits + side_runs
        if MAIN is not None:  # noqa: SIM102 (the outer condition is a constant)
            if part < side_part:
                run = (record + part // splits * run_words, part % splits, splits, share)
                _attend(run, rows, step, None, None, None, None, signs, pooled, scale, softcap, window, Q, MAIN)
        if SIDE is not None:  # noqa: SIM102
            if (part >= side_part) & (part < fresh_part):
                run = (record + (main_runs + part - side_part) * run_words, 0, 1, 1)
                _attend(run, rows, step, None, None, None, None, signs, pooled, scale, softcap, window, Q, SIDE)
        if FRESH is not None:  # noqa: SIM102
            if part >= fresh_part:
                own = record + (main_runs + side_runs) * run_words
                run = (own, part - fresh_part, tl.num_programs(1) - fresh_part, 1)
                place, kv_head = tl.load(own + _TABLE), (stream % Q.heads).to(tl.int64)
                entry, offset = place // fresh_tokens, place % fresh_tokens
                k = keys + entry * key_strides[0] + kv_head * key_strides[1] + offset * key_strides[2]
                v = values + entry * value_strides[0] + kv_head * value_strides[1] + offset * value_strides[2]
                _attend(
                    run, rows, step, k, key_strides, v, value_strides, signs, pooled, scale, softcap, window, Q, FRESH
                )


@triton.jit
def _attend(
    run,
    rows,
    query_stride,
    keys,
    key_strides,
    values,
    value_strides,
    signs,
    pooled,
    scale,
    softcap,
    window,
    Q: tl.constexpr,
    R: tl.constexpr,
):
    """`result` is where each row's share goes, or else the logarithm of its total, to weigh by."""
    record, split, splits, least = run
    query, real, behind, oldest, newest, result = rows
    K: tl.constexpr = R.K
    V: tl.constexpr = R.V
    TILE: tl.constexpr = R.tile
    start, stop = tl.load(record + _START).to(tl.int32), tl.load(record + _STOP).to(tl.int32)
    origin = start - tl.load(record + _BEFORE).to(tl.int32)  # the slot that the stream's first token would have
    reach = origin + tl.load(record + _TOTAL).to(tl.int32)
    start, stop = tl.maximum(start, reach + oldest - window + 1), tl.minimum(stop, reach + newest)
    end_tile = tl.where(start < stop, (stop + TILE - 1) // TILE, 0)
    share = tl.maximum((end_tile - start // TILE + splits - 1) // splits, least)
    first_tile = start // TILE + split * share
    end_tile = tl.minimum(first_tile + share, end_tile)
    if first_tile >= end_tile:
        if pooled is None:
            tl.store(result + Q.result_width, float("-inf"), real)
    else:
        table = tl.load(record + _TABLE).to(tl.pointer_type(tl.int64))
        key_channel, value_channel = tl.arange(0, K.block), tl.arange(0, V.block)
        source = key_channel
        if R.is_pruned:
            channels = tl.load(record + _CHANNELS).to(tl.pointer_type(tl.int32))
            source = tl.load(channels + key_channel, key_channel < K.width, 0)
        if Q.latent:
            source += V.width
            _, latent, latent_size = _load_queries(query, value_channel, query_stride, real, signs, V, R.value_type)
        whole, plain, plain_size = _load_queries(query, source, query_stride, real, signs, K, R.key_type)
        if K.centre >= 0 and K.block <= 256:
            # Changes nothing, but makes Triton keep each row in one warp, so that its sums need no barrier.
            whole = tl.gather(whole, tl.broadcast_to(key_channel[None, :], whole.shape), 1)
        plain = deal(plain, K)

        MIXES: tl.constexpr = Q.result_width > 0
        peak = tl.full((Q.rows,), LOWEST, tl.float32)
        totals = tl.full((TILE, Q.rows), 0.0, tl.float32)  # summed over tokens once, at the end
        output = tl.full((V.block, Q.rows), 0.0, tl.float32)
        for tile in tl.range(first_tile, end_tile, num_stages=R.stages):
            slot = tile * TILE + tl.arange(0, TILE)
            held = (slot >= start) & (slot < stop)
            if R.is_fresh:
                k = _load_fresh(keys, key_strides, slot, held, K)
                v = tl.trans(_load_fresh(values, value_strides, slot, held, V))
            else:
                page, first = page_at(table, tile // (K.tokens // TILE)), tile % (K.tokens // TILE) * TILE
                k = load_codes(page, first, held, K, TILE, True)
                v = load_codes(page, first, held, V, TILE, not Q.latent)
            k, v = _operand(k, R.key_type), _operand(v, R.value_type)

            logits = product(k, plain, None) * plain_size[None, :]
            if K.scales >= 0:
                key_scales, centred = load_scales(page, first, K, TILE)
                logits *= key_scales[:, None]
                if K.centre >= 0:
                    shift = tl.sum(whole * load_centre(page, K)[None, :], 1)
                    logits += tl.where(centred[:, None], shift[None, :], 0.0)
            if V.scales >= 0:
                value_scales, _unused = load_scales(page, first, V, TILE)
                value_scales = tl.where(held, value_scales, 1.0)[:, None]
            if Q.latent:
                shared = product(tl.trans(v), latent, None) * latent_size[None, :]
                logits += shared * value_scales if V.scales >= 0 else shared
            if softcap is not None:
                logits = _tanh(logits * (scale / softcap)) * (softcap * LOG2_E)
            else:
                logits *= scale * LOG2_E
            if R.biases >= 0:
                logits += (load_biases(page, first, R.biases, TILE) * LOG2_E)[:, None]
            age = (reach + behind)[None, :] - slot[:, None]
            visible = held[:, None] & (age >= 0) & (age < window)
            logits = tl.where(visible, logits, float("-inf"))

            if pooled is not None:
                _pool(pooled + (slot - origin), tl.where(real[None, :], tl.exp2(logits - result[None, :]), 0.0), held)
            else:
                # The peak takes in the values' scales, so that scaled weights are at most 1 and fit float16.
                heights = logits
                if V.scales >= 0 and MIXES:
                    heights += tl.log2(tl.maximum(value_scales, SMALLEST_SCALE))
                new_peak = tl.maximum(peak, tl.max(heights, 0))
                decay, weights = tl.exp2(peak - new_peak)[None, :], tl.exp2(logits - new_peak[None, :])
                peak, totals = new_peak, totals * decay + weights
                if MIXES:
                    if V.scales >= 0:
                        weights = tl.where(visible, weights * value_scales, 0.0)
                    rounded = narrow(weights, R.value_type)
                    output = product(v, rounded if Q.latent else deal(rounded, V), output * decay)

        if pooled is None:
            total = tl.sum(totals, 0)
            if MIXES:
                mixed = tl.trans(output / tl.where(total == 0, 1.0, total)[None, :])
                if V.is_integer:
                    mixed = unrotate(mixed, signs, V)
                inside = real[:, None] & (value_channel[None, :] < V.width)
                tl.store(result[:, None] + value_channel[None, :], mixed, inside)
            tl.store(result + Q.result_width, peak + tl.log2(total), real)


@triton.jit
def _log_totals(sizes_at, parts, sinks, head, real):
    """Each row's log-sum-exp over all of its shares."""
    peak, total = start_softmax(sinks, head, real)
    for done in range(0, parts, 16):
        part = done + tl.arange(0, 16)[None, :]
        sizes = tl.load(sizes_at[:, None] + part, real[:, None] & (part < parts), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(sizes, 1))
        peak, total = new_peak, total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(sizes - new_peak[:, None]), 1)
    return peak + tl.log2(tl.where(total == 0, 1.0, total))


@triton.jit
def _pool(target, weights, held):
    if target.dtype.element_ty == tl.float64:
        tl.atomic_add(target, tl.sum(weights, 1).to(tl.float64), held, sem="relaxed")
    else:
        # Weights order as their bits do, and there a NaN is the largest.
        tl.atomic_max(target, tl.max(weights.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1), held, sem="relaxed")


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
def _load_fresh(x, strides, slot, held, P: tl.constexpr):
    channel = tl.arange(0, P.block)[None, :]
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
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
