"""A linear layer's weights as the kernels take them, and the ways to make them.

Axes before a weight's rows are those of a stack of experts.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfold import backends
from kvfold.backends.memory import map_bytes
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.formats import EXACT
from kvfold.formats.repacking import GGUF_TYPES as GGUF_TYPES
from kvfold.formats.repacking import Array, Parts, in_panels, plain_parts, widest_span, write_parts
from kvfold.formats.weights import BLOCK, LAYOUTS, PANEL, WIDEST_SPAN, pack_weight, packed_shape, scales_of, unpack_rows

# What a processor's cache holds, and what is worth sharing among native threads.
_VALUES_AT_ONCE, _VALUES_ROUNDED_NATIVELY = 1 << 19, 1 << 22


class Matrix(NamedTuple):
    weight: Tensor  # [outputs, inputs], or as `formats.weights` packs it
    bias: Tensor | None
    bits: int  # 0 for floats
    outputs: int
    inputs: int
    layout: str = ""  # of `formats.weights.LAYOUTS`


@cache
def native_kernels() -> Any:
    """The module `backends.cpu.linear`, or None if kvfold was installed without its native code."""
    is_built = backends.load_backend("auto", torch.device("cpu")).name == "cpu"
    return import_module("kvfold.backends.cpu.linear") if is_built else None


def decode(matrix: Matrix, rows: Tensor | None = None) -> Tensor:
    """Some outputs' weights, or all, in float32."""
    rows = torch.arange(matrix.outputs, device=matrix.weight.device) if rows is None else rows
    return (
        unpack_rows(matrix.weight, matrix.layout, rows, matrix.inputs) if matrix.bits else matrix.weight[rows].float()
    )


def from_gguf(raw: Array, kind: str, order: Array | None = None) -> Matrix:
    """Of a tensor's bytes [..., rows, bytes of a row]. Block i of 32 inputs becomes the file's block `order[i]`."""
    source = GGUF_TYPES[kind]
    groups, rest = divmod(raw.shape[-1], source.size)
    if rest or raw.dtype != np.uint8 or not raw.size:
        raise InvalidInput(f"{raw.shape} bytes are not rows of {kind}.")
    span = source.blocks if order is None else widest_span(order := np.asarray(order), source.blocks)
    shape = (*raw.shape[:-1], groups * source.blocks * BLOCK)

    def parts(rows: Any) -> Parts:
        found = source.read(in_panels(raw[rows], groups))
        if any(x.dtype == np.uint16 and (x & 0x7FFF).max() >= 0x7C00 for x in found.shared):  # float16's bits
            raise InvalidInput(f"The scales of a {kind} weight are not finite. Copy or download the file again.")
        return found

    return _repacked(shape, source.layout, span, parts, order)


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Matrix:
    """Of bytes [..., rows, blocks, 16], with neighbouring inputs in a byte, and exponents [..., rows, blocks]."""
    if blocks.shape != (*scales.shape, BLOCK // 2) or not blocks.dtype == scales.dtype == torch.uint8:
        raise InvalidInput(f"MXFP4 blocks {tuple(blocks.shape)} do not fit their scales {tuple(scales.shape)}.")

    def parts(rows: Any) -> Parts:
        pairs = blocks[rows].flatten(1).numpy().astype(np.uint16)
        return plain_parts(((pairs | pairs << 4) & 0x0F0F).view(np.uint8), [scales[rows].numpy()], 1)

    return _repacked((*scales.shape[:-1], scales.shape[-1] * BLOCK), "mxfp4", 1, parts)


def from_codes(
    codes: Tensor, scales: Tensor, zeros: Tensor | None = None, bits: int = 8, group: int | None = None
) -> Matrix:
    """`(codes - zeros) * scales`. Codes [..., rows, inputs] are FP8 (e4m3), or int8 that fit `bits`.

    Scales and zeros are [..., rows or 1, groups], and each serves `group` inputs.
    """
    inputs, is_float = codes.shape[-1], codes.dtype == torch.float8_e4m3fn
    group = group or -(-inputs // scales.shape[-1])
    if not (codes.dtype == torch.int8 and 1 < bits <= 8) and not (is_float and zeros is None):
        raise UnsupportedModel(f"Weights of {bits} bits in {codes.dtype} are not supported. Use a 16-bit checkpoint.")
    if group < inputs and group % BLOCK:
        raise UnsupportedModel(f"Groups of {group} weights are not supported. Use a checkpoint with a multiple of 32.")
    if scales.shape[-1] != -(-inputs // group) or not scales.isfinite().all():
        raise InvalidInput("The scales of a quantised weight are not finite, or do not fit its shape.")
    span, bits = math.gcd(-(-min(group, inputs) // BLOCK), WIDEST_SPAN), 4 if bits <= 4 and not is_float else 8
    groups = torch.arange(0, inputs, span * BLOCK, device="cpu") // group
    if is_float:
        layout, fields = "fp8", [scales.float()]
    elif (zeros is None or not zeros.any()) and torch.equal(scales.half().float(), scales.float()):
        layout, fields = f"int{bits}", [scales.half()]
    else:
        layout, fields = f"grouped{bits}", [scales.float(), (0 * scales if zeros is None else zeros).to(torch.int8)]
    fields = [x.detach().expand(*codes.shape[:-1], scales.shape[-1]) for x in fields]

    def parts(rows: Any) -> Parts:
        some = codes[rows].view(torch.uint8).numpy() + np.uint8(0 if is_float else 1 << bits - 1)
        if (some & 127).max() == 127 if is_float else int(some.max()) >> bits:
            raise InvalidInput("A quantised weight is not a number, or does not fit its bits.")
        return plain_parts(some, [x[rows].numpy()[:, groups.numpy()] for x in fields], span)

    return _repacked(codes.shape, layout, span, parts)


def from_floats(weight: Tensor, bits: int, dtype: torch.dtype | None = None) -> Matrix:
    """Rounds to `int8` or `int4`, by way of `dtype`."""
    *stack, outputs, inputs = weight.shape
    shape = (*stack, *packed_shape(outputs, inputs, f"int{bits}"))
    packed = map_bytes(shape) if weight.is_cpu else weight.new_empty(shape, dtype=torch.uint8)
    native = native_kernels() if weight.is_cpu and (dtype or weight.dtype) in EXACT else None
    panels = max((_VALUES_ROUNDED_NATIVELY if native else _VALUES_AT_ONCE) // (PANEL * inputs), 1)
    for expert in np.ndindex(*stack):
        for target, part in zip(packed[expert].split(panels), weight[expert].split(panels * PANEL), strict=True):
            values = part.detach().to(dtype or weight.dtype)
            if not (native.round_weights if native else _round_weights)(values, bits, target):
                raise InvalidInput(
                    "A weight is not finite, or is too large for a float16 scale. Use the weights as they are."
                )
    return Matrix(packed, None, bits, outputs, inputs, f"int{bits}")


def _round_weights(weight: Tensor, bits: int, to: Tensor) -> bool:
    return bool(weight.isfinite().all() and scales_of(to.copy_(pack_weight(weight, bits))).isfinite().all())


def _repacked(
    shape: tuple[int, ...], layout: str, span: int, parts: Callable[[Any], Parts], order: Array | None = None
) -> Matrix:
    """`parts` takes the index of some rows."""
    *stack, outputs, inputs = shape
    packed = map_bytes((*stack, *packed_shape(outputs, inputs, layout, span)))
    target, panels = packed.numpy(), max(_VALUES_AT_ONCE // (PANEL * inputs), 1)
    jobs = [(expert, first) for expert in np.ndindex(*stack) for first in range(0, packed.shape[-3], panels)]

    def write(share: list[tuple[tuple[int, ...], int]]) -> None:
        for expert, first in share:
            rows = slice(first * PANEL, (first + panels) * PANEL)
            write_parts(parts((*expert, rows)), layout, target[expert][first : first + panels], order)

    size = -(-len(jobs) // min(torch.get_num_threads(), 4))  # more would only wait for the interpreter
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, [jobs[at : at + size] for at in range(0, len(jobs), size)]))
    return Matrix(packed, None, LAYOUTS[layout].bits, outputs, inputs, layout)
