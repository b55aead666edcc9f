# mypy: ignore-errors
# Kernels are in Triton's language, whose annotations are not Python types.
"""The arithmetic of `formats/codecs.py`, on tiles [tokens, P.block].

The bytes have to be the same, so every division is `div_rn` and the kernel is compiled without fused
multiply-adds. A plain `/` is approximate on a GPU, though exact in the interpreter.
"""

import triton
import triton.language as tl

from kvfold.backends.triton.numbers import SMALLEST_SCALE, from_bfloat16, rotate, to_bfloat16


@triton.jit
def finite_rows(x, signs, P: tl.constexpr):
    """In the stored basis, with zeros for a token that has a non-finite element; and which have none."""
    if P.is_integer:
        x = rotate(x, signs, P)
    finite = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1) < 0x7F800000
    return tl.where(finite[:, None], x, 0.0), finite


@triton.jit
def round_centre(x):
    bits = to_bfloat16(x)
    return from_bfloat16(tl.where((bits & 0x7F80) == 0x7F80, 0, bits))


@triton.jit
def encode_floats(x, fixed_scale, P: tl.constexpr):
    """Codes, the bits of the scales, and how many elements of each token were clipped."""
    if fixed_scale is None:
        scales = _round_up(tl.maximum(tl.div_rn(tl.max(tl.abs(x), 1), P.largest), SMALLEST_SCALE))
        size = tl.div_rn(tl.abs(x), scales[:, None])
    else:
        scales = tl.full((x.shape[0],), 1.0, tl.float32)
        size = tl.div_rn(tl.abs(x), fixed_scale)
    clipped = tl.sum((size > P.largest).to(tl.int32), 1)
    size = tl.minimum(size, P.largest)

    DROPPED: tl.constexpr = 23 - P.mantissa
    REBIAS: tl.constexpr = 128 - (1 << (P.bits - 2 - P.mantissa))
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (REBIAS << 23) + ((1 << (DROPPED - 1)) - 1) + (bits >> DROPPED & 1)) >> DROPPED
    # Adding a number whose last place is the smallest code rounds a subnormal to nearest even.
    magic = tl.full((1, 1), (REBIAS + DROPPED + 1) << 23, tl.int32)
    subnormal = (size + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
    sign = x.to(tl.int32, bitcast=True) >> 31 & (1 << (P.bits - 1))
    return tl.where(bits < ((REBIAS + 1) << 23), subnormal, normal) | sign, to_bfloat16(scales), clipped


@triton.jit
def encode_integers(x, centre, P: tl.constexpr):
    """Codes, and the bits of the scales."""
    largest = tl.max(tl.abs(x), 1)
    sign = tl.full(largest.shape, 0, tl.int32)
    if P.centre >= 0:
        remainder = x - centre[None, :]
        rest = tl.max(tl.abs(remainder), 1)
        x, sign = tl.where((rest < largest)[:, None], remainder, x), tl.where(rest < largest, 0x8000, 0)
        largest = tl.minimum(rest, largest)
    vanishing, largest = largest < SMALLEST_SCALE, tl.maximum(largest, SMALLEST_SCALE)
    inside = tl.arange(0, P.block)[None, :] < P.width
    if P.bits < 8:
        gain, scales = _search_step(x, largest, inside, P)
    else:
        scales = _round_up(largest * (1 / 128))
        gain = tl.div_rn(1.0, scales)
    ZERO: tl.constexpr = ((1 << P.bits) - 1) / 2
    codes = (_nearest_level(x * gain[:, None], ZERO) + ZERO).to(tl.int32)
    return tl.where(inside, codes, 0), tl.where(vanishing, 0, to_bfloat16(scales)) | sign


@triton.jit
def _search_step(x, largest, inside, P: tl.constexpr):
    ZERO: tl.constexpr = ((1 << P.bits) - 1) / 2
    to_grid = tl.div_rn(160.0, largest)
    target = x * to_grid[:, None] + 12582912.0 - 12582912.0  # rounds to nearest even
    best, gain, match = tl.full(largest.shape, -1.0, tl.float32), largest, largest
    for step in tl.static_range(len(P.reaches)):
        candidate = tl.div_rn(P.reaches[step], largest)
        levels = tl.where(inside, _nearest_level(x * candidate[:, None], ZERO), 0.0)
        overlap = tl.sum(levels * target, 1)
        fit = tl.div_rn(overlap * overlap, tl.sum(levels * levels, 1))
        gain, match = tl.where(fit > best, candidate, gain), tl.where(fit > best, overlap, match)
        best = tl.maximum(fit, best)
    return gain, tl.div_rn(tl.div_rn(tl.sum(target * target, 1), tl.maximum(match, 1.0)), to_grid)


@triton.jit
def _nearest_level(x, ZERO: tl.constexpr):
    return tl.minimum(tl.maximum(tl.floor(x) + 0.5, -ZERO), ZERO)


@triton.jit
def _round_up(x):
    """To bfloat16."""
    return (x.to(tl.int32, bitcast=True) + 0xFFFF & -0x10000).to(tl.float32, bitcast=True)
