# mypy: ignore-errors
# Kernels are in Triton's language, whose annotations are not Python types.
"""Joins the shares of attention by their log-sum-exp, and adds the sinks."""

import triton
import triton.language as tl

from kvfold.backends.triton.numbers import LOG2_E, LOWEST, narrow

_FEW_PARTS = tl.constexpr(8)


@triton.constexpr_function
def _tile(width, has_many_parts):
    at_once = max(2, min(32, 4096 >> (width - 1).bit_length()))
    return (1, at_once) if has_many_parts else (at_once // 2, 2)


def merged_rows(width: int, parts: int) -> tuple[int, int]:
    """The rows of a program, and the parts that it reads at once."""
    return _tile.fn(width, parts > _FEW_PARTS.value)


@triton.jit(do_not_specialize=["blocks", "low", "high", "tokens", "parts"])
def merge_kernel(
    askers,
    partials,
    sinks,  # or None
    output,
    strides,
    blocks,
    low,
    high,
    tokens,  # in each entry of the batch
    parts,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
):
    stream, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    first, end, _ = asked_range(askers, stream // HEADS, low, high)
    tensors, place = (partials, output, strides), (stream % HEADS, block, first, end, low, tokens, parts)
    if parts > _FEW_PARTS:
        _merge(tensors, sinks, place, HEADS, GROUP, WIDTH, _tile(WIDTH, True)[0], _tile(WIDTH, True)[1])
    else:
        _merge(tensors, sinks, place, HEADS, GROUP, WIDTH, _tile(WIDTH, False)[0], _tile(WIDTH, False)[1])


@triton.jit
def asked_range(askers, row, low, high):
    """Those of a row's queries that lie from `low` to `high` among all tokens, and the end of all its queries."""
    first = tl.load(askers + 2 * row).to(tl.int32)
    end = first + tl.load(askers + 2 * row + 1).to(tl.int32)
    return tl.maximum(first, low), tl.minimum(end, high), end


@triton.jit
def start_softmax(sinks, head, real):
    """The peak and the total that a sink leaves."""
    peak, total = tl.full(head.shape, LOWEST, tl.float32), tl.full(head.shape, 0.0, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head, real, 0.0) * LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    return peak, total


@triton.jit
def _merge(
    tensors,
    sinks,
    place,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
):
    partials, target, strides = tensors
    kv_head, block, first, end, low, tokens, parts = place
    row, channel = block * ROWS + tl.arange(0, ROWS), tl.arange(0, triton.next_power_of_2(WIDTH))
    token, head = first + row // GROUP, kv_head * GROUP + row % GROUP
    real = token < end
    shares_at = ((token - low) * (HEADS * GROUP) + head).to(tl.int64)[:, None] * parts
    peak, total = start_softmax(sinks, head, real)
    output = tl.full((ROWS, channel.shape[0]), 0.0, tl.float32)
    for done in range(0, parts, PARTS):
        part = done + tl.arange(0, PARTS)[None, :]
        source = partials + (shares_at + part) * (WIDTH + 1)
        wanted = real[:, None] & (part < parts)
        sizes = tl.load(source + WIDTH, wanted, float("-inf"))
        shares = tl.load(source[:, :, None] + channel[None, None, :], wanted[:, :, None] & (channel < WIDTH), 0.0)
        shares = tl.where(sizes[:, :, None] == float("-inf"), 0.0, shares)  # an empty share writes only its size
        new_peak = tl.maximum(peak, tl.max(sizes, 1))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(sizes - new_peak[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        output = output * decay[:, None] + tl.sum(shares * weights[:, :, None], 1)
    output /= tl.where(total == 0, 1.0, total)[:, None]
    DTYPE: tl.constexpr = target.dtype.element_ty
    if tl.float16 == DTYPE:  # as `formats.codecs.saturated`
        output = tl.where(tl.abs(output) < float("inf"), tl.minimum(tl.maximum(output, -65504.0), 65504.0), output)
    token = token.to(tl.int64)
    target += token // tokens * strides[0] + head.to(tl.int64) * strides[1] + token % tokens * strides[2]
    target = target[:, None] + channel[None, :].to(tl.int64) * strides[3]
    tl.store(target, narrow(output, DTYPE), real[:, None] & (channel[None, :] < WIDTH))
