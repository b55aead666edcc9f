# mypy: ignore-errors
# Kernels are in Triton's language, whose annotations are not Python types.
"""Conversions and the rotation, written on bits so that every GPU and the interpreter round alike."""

import triton
import triton.language as tl

from kvfold.backends.triton import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)
BATCHES_PRODUCTS = tl.constexpr(launch.VERSION >= (3, 8))
SMALLEST_SCALE = tl.constexpr(2.0**-100)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3e38)


@triton.jit
def from_bfloat16(bits):
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x):
    """The bits, in the low half of an int32."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF, 0x7FC0)


@triton.jit
def widen(x):
    if x.dtype == tl.bfloat16:
        return from_bfloat16(x.to(tl.int16, bitcast=True))
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter would truncate
        return to_bfloat16(widen(x)).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def multiply_add(x, FACTOR: tl.constexpr, TERM: tl.constexpr):
    """On float16, two at a time. From 3.8 on, Triton would take each pair apart and put it together again."""
    if INTERPRETED:
        return x * FACTOR + TERM
    else:
        operands = [x, tl.full(x.shape, FACTOR, tl.float16), tl.full(x.shape, TERM, tl.float16)]
        return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.float16, True, 2)


@triton.jit
def product(a, b, total):
    """From Triton 3.8 on, Hopper takes even eight columns to its warp-group instruction, whose operands then go through
    shared memory. A batch of four products, one for each warp, keeps them in registers."""
    M: tl.constexpr = a.shape[0]
    if b.shape[1] == 8 and M >= 64 and BATCHES_PRODUCTS:
        quarters = None if total is None else tl.reshape(total, (4, M // 4, 8))
        b = tl.broadcast_to(b[None, :, :], (4, b.shape[0], 8))
        return tl.reshape(_product(tl.reshape(a, (4, M // 4, a.shape[1])), b, quarters), (M, 8))
    else:
        return _product(a, b, total)


@triton.jit
def _product(a, b, total):
    if INTERPRETED:  # which cannot multiply bfloat16
        return tl.dot(widen(a), widen(b), total)
    elif a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a, b, total)


@triton.jit
def rotate(x, signs, P: tl.constexpr):
    """[rows, P.block] float32, into the stored basis."""
    x = _hadamard(x * _signs(signs, 0, P), 0, P)
    if P.hadamard < P.width:
        x = _hadamard(x * _signs(signs, P.width - P.hadamard, P), P.width - P.hadamard, P)
    return x


@triton.jit
def unrotate(x, signs, P: tl.constexpr):
    if P.hadamard < P.width:
        x = _hadamard(x, P.width - P.hadamard, P) * _signs(signs, P.width - P.hadamard, P)
    return _hadamard(x, 0, P) * _signs(signs, 0, P)


@triton.jit
def _signs(signs, FIRST: tl.constexpr, P: tl.constexpr):
    place = tl.arange(0, P.block)[None, :] - FIRST
    inside = (place >= 0) & (place < P.hadamard)
    return tl.where(inside, tl.load(signs + place, inside, 0.0) * P.norm, 1.0)


@triton.jit
def _hadamard(x, FIRST: tl.constexpr, P: tl.constexpr):
    """On the `P.hadamard` channels from `FIRST` on."""
    channel, y = tl.arange(0, P.block)[None, :], x
    if FIRST > 0:
        y = tl.gather(y, tl.broadcast_to((channel + FIRST) % P.block, x.shape), 1)
    for level in tl.static_range(10):
        if (1 << level) < P.hadamard:
            # A pair's sum less one of them is the other. The code for a gather grows as the width squared.
            pairs = tl.reshape(y.to(tl.int32, bitcast=True), (x.shape[0], P.block >> level + 1, 2, 1 << level))
            other = tl.reshape(tl.sum(pairs, 2, keep_dims=True) - pairs, x.shape).to(tl.float32, bitcast=True)
            y = tl.where((channel & (1 << level)) == 0, y + other, other - y)
    if FIRST > 0:
        y = tl.gather(y, tl.broadcast_to((channel + (P.block - FIRST)) % P.block, x.shape), 1)
    return tl.where((channel >= FIRST) & (channel < FIRST + P.hadamard), y, x)
