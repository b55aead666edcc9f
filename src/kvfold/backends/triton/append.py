# mypy: ignore-errors
# Kernels are in Triton's language, whose annotations are not Python types.
"""Encodes tokens into pages. A program takes the keys or the values of one stream.

Threads of a program read what others have just stored, so barriers separate the stages.
"""

import triton
import triton.language as tl

from kvfold.backends.triton.encode import encode_floats, encode_integers, finite_rows, round_centre
from kvfold.backends.triton.numbers import widen
from kvfold.backends.triton.tiles import load_centre, load_codes, load_scales, page_at, part_of

# For each stream: the table's address, the tokens stored, the first new token, and how many there are.
RECORD = tl.constexpr(4)


@triton.jit
def append_kernel(
    records,
    keys,
    key_strides,
    values,
    value_strides,
    key_signs,
    value_signs,
    centres,  # [streams, K.width] or None
    fixed_scales,  # [2, HEADS] or None
    clipped,  # a counter, with `fixed_scales`
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    TILE: tl.constexpr,
):
    if tl.program_id(2) == 0:
        _append(records, keys, key_strides, key_signs, centres, fixed_scales, clipped, HEADS, K, V, PAGE_BYTES, TILE)
    else:
        _append(records, values, value_strides, value_signs, None, fixed_scales, clipped, HEADS, V, V, PAGE_BYTES, TILE)


@triton.jit
def _append(
    records,
    source,
    strides,
    signs,
    centres,
    fixed_scales,
    clipped,
    HEADS: tl.constexpr,
    P: tl.constexpr,
    V: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    TILE: tl.constexpr,
):
    stream = tl.program_id(0).to(tl.int64)
    record = records + stream * RECORD
    table, stored = tl.load(record).to(tl.pointer_type(tl.int64)), tl.load(record + 1).to(tl.int32)
    end = stored + tl.load(record + 3).to(tl.int32)
    source += stream // HEADS * strides[0] + stream % HEADS * strides[1] + (tl.load(record + 2) - stored) * strides[2]
    channel = tl.arange(0, P.block)
    fixed_scale = None
    if fixed_scales is not None and P.page_scale >= 0:
        fixed_scale = tl.load(fixed_scales + (0 if P.is_keys else HEADS) + stream % HEADS)

    first_column, step = stored // P.tokens + tl.program_id(1), tl.num_programs(1)
    end_column = tl.where(end > stored, (end + P.tokens - 1) // P.tokens, 0)
    if P.centre >= 0 and centres is None:
        # A predicted centre needs the page before it to be finished, so one program takes them all.
        end_column, step = tl.where(tl.program_id(1) == 0, end_column, 0), 1
    for column in range(first_column, end_column, step):
        page, base = page_at(table, column), column * P.tokens
        if base >= stored:
            _clear(page, P, V, PAGE_BYTES)
            tl.debug_barrier()
            if P.centre >= 0:
                if centres is not None:
                    mean = tl.load(centres + stream * P.width + channel, channel < P.width, 0.0)
                elif column > 0:
                    mean = _mean_key(page_at(table, column - 1), P)
                else:
                    key = tl.load(source + channel[None, :].to(tl.int64) * strides[3], channel[None, :] < P.width, 0.0)
                    mean = tl.reshape(finite_rows(widen(key), signs, P)[0], (P.block,))
                bits = round_centre(mean).to(tl.int32, bitcast=True) >> 16
                tl.store(part_of(page, P.centre, tl.int16) + channel, bits.to(tl.int16), channel < P.width)
                tl.debug_barrier()
        if P.page_scale >= 0:
            tl.store(part_of(page, P.page_scale, tl.float32), 1.0 if fixed_scale is None else fixed_scale)
        for first in range(tl.maximum(stored - base, 0) // TILE * TILE, tl.minimum(end - base, P.tokens), TILE):
            token = base + first + tl.arange(0, TILE)
            written = (token >= stored) & (token < end)
            place = token[:, None].to(tl.int64) * strides[2] + channel[None, :].to(tl.int64) * strides[3]
            x = tl.load(source + place, written[:, None] & (channel[None, :] < P.width), 0.0)
            _encode_tile(page, first, x, written, signs, fixed_scale, clipped, P, TILE)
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
