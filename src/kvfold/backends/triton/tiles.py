# mypy: ignore-errors
# Kernels are in Triton's language, whose annotations are not Python types.
"""Reads tiles of a page. Keys come as [tokens, channels] and values as [channels, tokens]: the axis
that attention sums over is last, and it is also the axis along which words are packed."""

import triton
import triton.language as tl

from kvfold.backends.triton.numbers import from_bfloat16, multiply_add


@triton.jit
def page_at(table, column):
    # Without the hint, loads through an address that was itself loaded are not vectorised.
    return tl.multiple_of(tl.load(table + column).to(tl.pointer_type(tl.uint8)), 16)


@triton.jit
def part_of(page, OFFSET: tl.constexpr, DTYPE: tl.constexpr):
    return (page + OFFSET).to(tl.pointer_type(DTYPE))


@triton.jit
def load_codes(page, first, held, P: tl.constexpr, TILE: tl.constexpr, DEALT: tl.constexpr):
    """Unscaled, in a float type that holds them exactly. Slots that are not `held` may contain anything.

    With `DEALT`, the last axis of narrow integer codes is in the order that `deal` gives.
    """
    slot, channel = first + tl.arange(0, TILE), tl.arange(0, P.block)
    if P.is_integer:
        PACKED: tl.constexpr = 32 // P.bits
        words = part_of(page, P.codes, tl.int32)
        if P.is_keys:
            row = tl.arange(0, P.block // PACKED)[None, :]
            words = tl.load(words + row * P.tokens + slot[:, None], row < P.padded_width // PACKED, 0)
            return tl.reshape(_levels(words, P.bits, DEALT), (TILE, P.block))
        else:
            row = first // PACKED + tl.arange(0, TILE // PACKED)[None, :]
            words = tl.load(words + row * P.padded_width + channel[:, None], channel[:, None] < P.padded_width, 0)
            return tl.reshape(_levels(words, P.bits, DEALT), (P.block, TILE))
    else:
        if P.is_keys:
            place, wanted = channel[None, :] * P.tokens + slot[:, None], channel[None, :] < P.width
        else:
            place = slot[None, :] * P.padded_width + channel[:, None]
            wanted = held[None, :] & (channel[:, None] < P.padded_width)
        if P.bits == 32:
            return tl.load(part_of(page, P.codes, tl.float32) + place, wanted, 0.0)
        elif P.bits == 16:
            bits = tl.load(part_of(page, P.codes, tl.int16) + place, wanted, 0)
            return bits.to(tl.bfloat16 if P.codec == "bfloat16" else tl.float16, bitcast=True)
        else:
            # By shifts, because sm_80 has no FP8 type. E4M3 comes out 256 times too small.
            bits = tl.load(part_of(page, P.codes, tl.int8) + place, wanted, 0).to(tl.int16)
            bits = (bits << 7 & -0x4001) if P.codec == "fp8_e4m3" else bits << 8
            return bits.to(tl.float16, bitcast=True)


@triton.jit
def load_scales(page, first, P: tl.constexpr, TILE: tl.constexpr):
    """What `load_codes` has to be multiplied by, and which keys are centred."""
    signed = _load_bfloat16(page, P.scales, first + tl.arange(0, TILE), P.tokens)
    scales = tl.abs(signed) * (512.0 if P.is_integer else 1.0)
    if P.page_scale >= 0:
        scales *= tl.load(part_of(page, P.page_scale, tl.float32)) * (256.0 if P.codec == "fp8_e4m3" else 1.0)
    return scales, signed.to(tl.int32, bitcast=True) < 0


@triton.jit
def load_centre(page, P: tl.constexpr):
    return _load_bfloat16(page, P.centre, tl.arange(0, P.block), P.width)


@triton.jit
def load_biases(page, first, OFFSET: tl.constexpr, TILE: tl.constexpr):
    bits = _load_halves(page, OFFSET, first + tl.arange(0, TILE), None)
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _load_bfloat16(page, OFFSET: tl.constexpr, index, COUNT: tl.constexpr):
    return from_bfloat16(_load_halves(page, OFFSET, index, index < COUNT))


@triton.jit
def _load_halves(page, OFFSET: tl.constexpr, index, wanted):
    # As whole words, because Triton does not prefetch anything narrower.
    words = tl.load(part_of(page, OFFSET, tl.int32) + index // 2, wanted, None if wanted is None else 0)
    return words >> index % 2 * 16


@triton.jit
def deal(x, P: tl.constexpr):
    """Takes the first four rows of each word's worth, then the next four of each, and so on.

    A thread gives a tensor core four neighbouring codes. In this order all the fours of a word stay
    in the thread that unpacked them, and do not go through shared memory.
    """
    if P.bits < 8:
        fours = tl.reshape(x, (x.shape[0] * P.bits // 32, 8 // P.bits, 4, x.shape[1]))
        x = tl.reshape(tl.permute(fours, (1, 0, 2, 3)), x.shape)
    return x


@triton.jit
def _levels(words, BITS: tl.constexpr, DEALT: tl.constexpr):
    """512 times too small. Masking two codes makes a pair of subnormal float16, which needs no conversion."""
    pairs = words
    for level in tl.static_range(4):
        if (8 >> level) >= BITS:
            pairs = tl.join(pairs, pairs >> (8 >> level))
    pairs &= ((1 << BITS) - 1) * 0x10001
    if DEALT and BITS < 8:
        pairs = tl.permute(tl.reshape(pairs, (words.shape[0], words.shape[1], 8 // BITS, 2)), (0, 2, 1, 3))
    # Joined before they are narrowed, or Triton 3.8 would not give a thread four codes at a time.
    halves = tl.join(pairs, pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return multiply_add(halves, 32768.0, -((1 << BITS) - 1) / 1024)
