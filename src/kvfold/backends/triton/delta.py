# mypy: ignore-errors
# Kernels are in Triton's language, whose annotations are not Python types.
"""The `triton` backend: one launch, which reads the state once and writes it once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvfold.backends.delta_call import NORM_EPSILON, DeltaCall
from kvfold.backends.triton.launch import launch
from kvfold.backends.triton.numbers import narrow, widen
from kvfold.backends.triton.variants import power_of_two

_TILE = 4096  # elements of the state in one program's registers


def run(call: DeltaCall, state: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, heads, key_width, value_width = call.state_shape
    output = call.v.new_empty(call.v.shape)
    final = output.new_empty(call.state_shape, dtype=torch.float32)
    key_block = power_of_two(key_width)
    value_block = min(power_of_two(value_width), _TILE // key_block)
    launch(
        delta_kernel,
        (rows * heads, -(-value_width // value_block)),
        output.device,
        *(None if x is None else x.contiguous() for x in (*call.tensors, state)),
        *(output, final, output.shape[1], rows // len(call.q), call.scale),
        *(heads, call.q.shape[2], key_width, value_width, key_block, value_block),
        *(call.g.ndim == 4, call.modulo, NORM_EPSILON if call.normalize else None),
        enable_fp_fusion=True,
    )
    return output, final


@triton.jit(do_not_specialize=["tokens", "repeats"])
def delta_kernel(
    q,
    k,
    v,
    g,
    beta,
    initial,  # or None
    output,
    final,
    tokens,
    repeats,  # rows of v for each row of q and k
    scale,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    CHANNEL_GATE: tl.constexpr,
    MODULO: tl.constexpr,
    EPSILON: tl.constexpr,  # None leaves q and k as they are
):
    """A program takes some value channels of one head, because those do not interact."""
    stream = tl.program_id(0).to(tl.int64)
    row, head = stream // HEADS, stream % HEADS
    key_head = head % KEY_HEADS if MODULO else head // (HEADS // KEY_HEADS)
    down, across = tl.arange(0, KEY_BLOCK), tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    in_key, in_value = down < KEY_WIDTH, across < VALUE_WIDTH
    place = (stream * KEY_WIDTH + down[:, None]) * VALUE_WIDTH + across[None, :]
    if initial is None:
        state = tl.full((KEY_BLOCK, VALUE_BLOCK), 0.0, tl.float32)
    else:
        state = widen(tl.load(initial + place, in_key[:, None] & in_value[None, :], 0.0))

    for token in range(tokens):
        at = (row * tokens + token) * HEADS + head
        key_at = ((row // repeats * tokens + token) * KEY_HEADS + key_head) * KEY_WIDTH + down
        query, key = widen(tl.load(q + key_at, in_key, 0.0)), widen(tl.load(k + key_at, in_key, 0.0))
        value = widen(tl.load(v + at * VALUE_WIDTH + across, in_value, 0.0))
        if EPSILON is not None:
            query *= tl.rsqrt(tl.sum(query * query, 0) + EPSILON)
            key *= tl.rsqrt(tl.sum(key * key, 0) + EPSILON)
        if CHANNEL_GATE:
            state *= tl.exp(widen(tl.load(g + at * KEY_WIDTH + down, in_key, 0.0)))[:, None]
        else:
            state *= tl.exp(widen(tl.load(g + at)))
        update = widen(tl.load(beta + at)) * (value - tl.sum(state * key[:, None], 0))
        state += key[:, None] * update[None, :]
        result = tl.sum(state * query[:, None], 0) * scale
        tl.store(output + at * VALUE_WIDTH + across, narrow(result, output.dtype.element_ty), in_value)
    tl.store(final + place, state, in_key[:, None] & in_value[None, :])
