# mypy: ignore-errors
# Kernels are in Triton's language, whose annotations are not Python types.
"""Encodes tokens into pages. A program takes the keys or the values of one stream.

Threads of a program read what others have just stored, so barriers separate the stages.
"""

import triton
import triton.language as tl

from kvfold.backends.triton import records
from kvfold.backends.triton.encode import encode_floats, encode_integers, finite_rows, round_centre
from kvfold.backends.triton.numbers import widen
from kvfold.backends.triton.tiles import load_centre, load_codes, load_scales, page_at, part_of

_TABLE, _CHANNELS, _STORED, _FIRST, _COUNT, _CENTRES, _FP8_SCALES, _FIELDS = (
    tl.constexpr(getattr(records, name))
    for name in ("TABLE", "CHANNELS", "STORED", "FIRST", "COUNT", "CENTRES", "FP8_SCALES", "WRITE_FIELDS")
)


@triton.jit(do_not_specialize=["at", "clipped_at", "streams", "main_runs", "tokens"])
def append_kernel(
    plan,
    at,  # the word of the plan at which this launch's records start
    clipped_at,  # and each row's count of clipped values
    streams,
    main_runs,  # the rest are side runs
    tokens,  # in each entry of the batch
    keys,
    key_strides,
    values,
    value_strides,
    signs,
    HEADS: tl.constexpr,
    MAIN: tl.constexpr,  # a writer
    SIDE: tl.constexpr,  # another, or None
):
    record, stream = plan + at + tl.program_id(0).to(tl.int64) * _FIELDS, tl.program_id(0) % streams
    first, head, clipped = tl.load(record + _FIRST), (stream % HEADS).to(tl.int64), plan + clipped_at + stream // HEADS
    keys += first // tokens * key_strides[0] + head * key_strides[1] + first % tokens * key_strides[2]
    values += first // tokens * value_strides[0] + head * value_strides[1] + first % tokens * value_strides[2]
    if tl.program_id(0) < main_runs * streams:
        _append_plane(record, keys, key_strides, values, value_strides, signs, clipped, MAIN)
    elif SIDE is not None:
        _append_plane(record, keys, key_strides, values, value_strides, signs, clipped, SIDE)


@triton.jit
def _append_plane(record, keys, key_strides, values, value_strides, signs, clipped, W: tl.constexpr):
    if tl.program_id(2) == 0:
        _append(record, keys, key_strides, signs, clipped, W, W.K)
    else:
        _append(record, values, value_strides, signs, clipped, W, W.V)


@triton.jit
def _append(record, source, strides, signs, clipped, W: tl.constexpr, P: tl.constexpr):
    TILE: tl.constexpr = W.tile
    table, stored = tl.load(record + _TABLE).to(tl.pointer_type(tl.int64)), tl.load(record + _STORED).to(tl.int32)
    end = stored + tl.load(record + _COUNT).to(tl.int32)
    source -= stored.to(tl.int64) * strides[2]
    stored = tl.maximum(stored, 0)  # a negative count skips that many tokens
    first_column, step = stored // P.tokens + tl.program_id(1), tl.num_programs(1)
    end_column = tl.where(end > stored, (end + P.tokens - 1) // P.tokens, 0)
    if P.centre >= 0 and not W.has_centres:
        # A predicted centre needs the page before it to be finished, so one program takes them all.
        end_column, step = tl.where(tl.program_id(1) == 0, end_column, 0), 1
    for column in range(first_column, end_column, step):
        page, base, channel = page_at(table, column), column * P.tokens, tl.arange(0, P.block)
        inside, given = channel < P.width, channel
        if P.is_keys and W.is_pruned:
            given = tl.load(tl.load(record + _CHANNELS).to(tl.pointer_type(tl.int32)) + channel, inside, 0)
        channels = source + given[None, :].to(tl.int64) * strides[3]
        fixed_scale = None
        if W.has_fp8_scales and P.page_scale >= 0:
            fixed_scale = tl.load(
                tl.load(record + _FP8_SCALES).to(tl.pointer_type(tl.float32)) + (0 if P.is_keys else 1)
            )
        if base >= stored:
            _clear(page, P, W.V, W.page_bytes)
            tl.debug_barrier()
            if P.centre >= 0:
                if W.has_centres:
                    mean = tl.load(tl.load(record + _CENTRES).to(tl.pointer_type(tl.float32)) + channel, inside, 0.0)
                elif column > 0:
                    mean = _mean_key(page_at(table, column - 1), P)
                else:
                    key = tl.load(channels, inside[None, :], 0.0)
                    mean = tl.reshape(finite_rows(widen(key), signs, P)[0], (P.block,))
                bits = round_centre(mean).to(tl.int32, bitcast=True) >> 16
                tl.store(part_of(page, P.centre, tl.int16) + channel, bits.to(tl.int16), inside)
                tl.debug_barrier()
        if P.page_scale >= 0:
            tl.store(part_of(page, P.page_scale, tl.float32), 1.0 if fixed_scale is None else fixed_scale)
        for first in range(tl.maximum(stored - base, 0) // TILE * TILE, tl.minimum(end - base, P.tokens), TILE):
            slot = first + tl.arange(0, TILE)
            written = (base + slot >= stored) & (base + slot < end)
            x = tl.load(channels + (base + slot)[:, None].to(tl.int64) * strides[2], written[:, None] & inside, 0.0)
            _encode_tile(page, first, x, written, signs, fixed_scale, clipped, P, TILE)
            if P.is_keys and W.biases >= 0:
                tl.store(part_of(page, W.biases, tl.int16) + slot, 0, written)
        tl.debug_barrier()


@triton.jit
def _encode_tile(page, first, x, written, signs, fixed_scale, clipped, P: tl.constexpr, TILE: tl.constexpr):
    slot, channel = first + tl.arange(0, TILE), tl.arange(0, P.block)[None, :]
    RAW: tl.constexpr = tl.int32 if P.bits == 32 else (tl.int16 if P.bits == 16 else tl.int8)
    if P.scales < 0:
        codes = x.to(RAW, bitcast=True)
    else:
        x, finite = finite_rows(widen(x), signs, P)
        if P.is_integer:
            codes, scales = encode_integers(x, load_centre(page, P) if P.centre >= 0 else None, P)
        else:
            codes, scales, clips = encode_floats(x, fixed_scale, P)
            if fixed_scale is not None:
                tl.atomic_add(clipped, tl.sum(clips, 0).to(tl.int64), sem="relaxed")
        tl.store(part_of(page, P.scales, tl.int16) + slot, tl.where(finite, scales, 0x7FC0).to(tl.int16), written)

    PACKED: tl.constexpr = 32 // P.bits
    if not P.is_integer:
        place = channel * P.tokens + slot[:, None] if P.is_keys else slot[:, None] * P.padded_width + channel
        tl.store(part_of(page, P.codes, RAW) + place, codes.to(RAW), written[:, None] & (channel < P.padded_width))
    elif P.is_keys:
        words = tl.sum(tl.reshape(codes << _shift(channel, P), (TILE, P.block // PACKED, PACKED)), 2)
        row = tl.arange(0, P.block // PACKED)[None, :]
        target = part_of(page, P.codes, tl.int32) + row * P.tokens + slot[:, None]
        tl.store(target, words, written[:, None] & (row < P.padded_width // PACKED))
    else:
        # A word holds several tokens, and those that are not written keep their bits.
        masks = tl.where(written, (1 << P.bits) - 1, 0) << _shift(slot, P)
        words = (codes << _shift(slot, P)[:, None]) & masks[:, None]
        words = tl.sum(tl.reshape(words, (TILE // PACKED, PACKED, P.block)), 1)
        mask = tl.sum(tl.reshape(masks, (TILE // PACKED, PACKED)), 1)[:, None]
        row = first // PACKED + tl.arange(0, TILE // PACKED)[:, None]
        target = part_of(page, P.codes, tl.int32) + row * P.padded_width + channel
        wanted = (mask != 0) & (channel < P.padded_width)
        tl.store(target, tl.load(target, wanted, 0) & (mask ^ -1) | words, wanted)


@triton.jit
def _shift(index, P: tl.constexpr):
    return 16 * (index % 2) + P.bits * (index % (32 // P.bits) // 2)


@triton.jit
def _clear(page, P: tl.constexpr, V: tl.constexpr, PAGE_BYTES: tl.constexpr):
    """Zeros this plane's share of a new page. The keys' share is all that the values do not use."""
    for first in range(0, PAGE_BYTES // 4, 4096):
        word = first + tl.arange(0, 4096)
        of_values = (word >= V.codes // 4) & (word < V.codes_end // 4)
        if V.scales >= 0:
            of_values |= (word >= V.scales // 4) & (word < V.scales // 4 + V.tokens // 2)
        if V.page_scale >= 0:
            of_values |= word == V.page_scale // 4
        tl.store(part_of(page, 0, tl.int32) + word, 0, (word < PAGE_BYTES // 4) & (of_values != P.is_keys))


@triton.jit
def _mean_key(page, P: tl.constexpr):
    """Adds halves to halves, in the reference's order."""
    x = _decode_keys(page, 0, P)
    if P.tokens == 64:
        x = (x + _decode_keys(page, 32, P)) + (_decode_keys(page, 16, P) + _decode_keys(page, 48, P))
    for level in tl.static_range(4):
        x = tl.sum(tl.reshape(x, (2, 8 >> level, P.block)), 0)
    return tl.reshape(x, (P.block,)) * (1 / P.tokens)


@triton.jit
def _decode_keys(page, FIRST: tl.constexpr, P: tl.constexpr):
    scales, centred = load_scales(page, FIRST, P, 16)
    x = load_codes(page, FIRST, None, P, 16, False).to(tl.float32) * scales[:, None]
    return x + tl.where(centred[:, None], load_centre(page, P)[None, :], 0.0)
