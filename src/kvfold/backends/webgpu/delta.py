"""Runs delta.wgsl in pieces that fit the device's limits."""

import math
import struct
from functools import cache
from importlib.resources import files

import torch
from torch import Tensor

from kvfold.backends.delta_call import NORM_EPSILON, DeltaCall
from kvfold.backends.webgpu.device import Buffer, open_device
from kvfold.backends.webgpu.state import WebGPUState, row_groups

# Every adapter allows this many threads in a workgroup, and the 16 KiB that the widest keys need with them.
_THREADS = 128
_MOST_HELD = 16  # key channels in one thread's registers
# A token takes up to about 110 loop iterations; see `Device.dispatch`.
_MOST_TOKENS = 256


def run(call: DeltaCall, state: Tensor | None) -> tuple[Tensor, Tensor]:
    output, final = advance(call, None if state is None else WebGPUState(state))
    return output, final.to_tensor().to(output.device)


def advance(call: DeltaCall, state: WebGPUState | None) -> tuple[Tensor, WebGPUState]:
    """As `run`, with both states on the device."""
    device, output = open_device(), call.v.new_empty(call.v.shape)
    _, heads, key_width, value_width = call.state_shape
    buffers = []
    for index, rows in enumerate(row_groups(call.state_shape)):
        head_bytes = 4 * (rows.stop - rows.start) * heads
        buffer = device.zeros(head_bytes * key_width * value_width) if state is None else state._buffers[index]
        step = min(_MOST_TOKENS, device.max_binding_bytes // (head_bytes * max(key_width, value_width)))
        for start in range(0, output.shape[1], step):
            tokens = slice(start, start + step)
            output[rows, tokens], buffer = _run_piece(call, rows, tokens, buffer)
        buffers.append(buffer)
    return output, WebGPUState._holding(call.state_shape, buffers)


def _run_piece(call: DeltaCall, rows: slice, tokens: slice, state: Buffer) -> tuple[Tensor, Buffer]:
    device = open_device()
    key_rows = [row // (len(call.v) // len(call.q)) for row in range(rows.start, rows.stop)]
    q, k = (x[key_rows, tokens] for x in (call.q, call.k))
    v, g, beta = (x[rows, tokens] for x in (call.v, call.g, call.beta))
    row_count, token_count, heads, value_width = v.shape
    source, columns = _shader(q.shape[3], g.ndim == 4, call.normalize)
    sizes = struct.pack("<5If8x", token_count, heads, q.shape[2], value_width, call.modulo, call.scale)
    inputs = [device.upload(sizes, uniform=True), *(device.upload(x.float()) for x in (q, k, v, g, beta))]
    final, output = device.zeros(state.size), device.zeros(4 * v.numel())
    workgroups = math.ceil(value_width / columns), heads, row_count
    device.dispatch(device.pipeline(source), [*inputs, state, final, output], workgroups)
    return device.download(output, torch.float32).view(v.shape), final


@cache
def _shader(key_width: int, channel_gate: bool, normalize: bool) -> tuple[str, int]:
    """The source, and the number of value channels that a workgroup takes."""
    parts = 1 << ((key_width - 1) // _MOST_HELD).bit_length()
    constants = {
        "THREADS": f"{_THREADS}u",
        "KEY_WIDTH": f"{key_width}u",
        "PARTS": f"{parts}u",
        "CHANNEL_GATE": str(channel_gate).lower(),
        "NORMALIZE": str(normalize).lower(),
        "NORM_EPSILON": f"{NORM_EPSILON}f",
    }
    header = "".join(f"const {name} = {value};\n" for name, value in constants.items())
    return header + files(__package__).joinpath("delta.wgsl").read_text("utf-8"), _THREADS // parts
