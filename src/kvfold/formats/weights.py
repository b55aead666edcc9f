"""The layouts of quantised weights, and the PyTorch code that defines them.

A weight [outputs, inputs] becomes bytes [panels, spans, size]. A panel is 16 outputs, a block is 32 inputs, and a span
is 1, 2, 4 or 8 blocks that share some of their scales; all are padded. A span has its head of scales and then each
block's codes. Every field has the 16 outputs side by side.

Codes lie in lines of one 32-bit word for each output, and each byte of a word belongs to one of four inputs, a quad.
With 4 to 6 bits, four lines hold two quads each, in their low and high nibbles, and further lines hold the upper bits
of quad after quad. With 8 bits a line is a quad, in the order 0, 2, 1, 3.
FP8 has a byte for each output, input by input.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

WEIGHT_BITS = {"int8": 8, "int4": 4}
PANEL, BLOCK, WIDEST_SPAN = 16, 32, 8


class _Head:
    """Some outputs' fields, each [outputs, spans, count]. A place is given in bytes for each output."""

    def __init__(self, packed: Tensor, rows: Tensor, blocks: int) -> None:
        self.packed, self.rows, self.blocks = packed, rows, blocks

    def field(self, at: int, dtype: torch.dtype, count: int = 1) -> Tensor:
        part = self.packed[..., at * PANEL : (at + count * dtype.itemsize) * PANEL].view(dtype)
        return torch.unflatten(part, 2, (count, PANEL))[self.rows // PANEL, :, :, self.rows % PANEL]

    def half(self, at: int = 0) -> Tensor:
        return self.field(at, torch.float16).float()


# Each gives a scale and a drop, for a whole span or for equal parts of it.
def _half_scales(head: _Head) -> tuple[Tensor, None]:
    return head.half(), None


def _float_scales(head: _Head) -> tuple[Tensor, None]:
    return head.field(0, torch.float32), None


def _halved_powers(head: _Head) -> tuple[Tensor, None]:
    exponents = head.field(0, torch.uint8).int()
    return torch.where(exponents < 2, exponents + 1 << 21, exponents - 1 << 23).view(torch.float32), None


def _block_bytes(head: _Head) -> tuple[Tensor, None]:
    return head.half() * head.field(2, torch.int8, head.blocks), None


def _half_block_bytes(head: _Head) -> tuple[Tensor, None]:
    return head.half() * head.field(2, torch.int8, 2 * head.blocks), None


def _six_bit_scales(head: _Head) -> tuple[Tensor, Tensor]:
    """A block's byte has its scale and the low bits of its drop. The rest of that is its nibble of a word."""
    own = head.field(8, torch.uint8, head.blocks)
    nibbles = head.field(4, torch.int32) >> 4 * torch.arange(head.blocks, device=own.device) & 15
    return head.half() * (own & 63), head.half(2) * (own >> 6 | nibbles << 2)


def _zero_points(head: _Head) -> tuple[Tensor, Tensor]:
    scales = head.field(0, torch.float32)
    return scales, scales * head.field(4, torch.int8)


class WeightLayout(NamedTuple):
    """A weight is `levels[code] * scale - drop`. The heads are one output's bytes for a span and for each block."""

    bits: int
    span_head: int
    block_head: int
    levels: range | tuple[int, ...] | None  # None for FP8
    scales: Callable[[_Head], tuple[Tensor, Tensor | None]]


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # ggml's IQ4 levels
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

LAYOUTS = {
    "int4": WeightLayout(4, 2, 0, range(-8, 8), _half_scales),
    "int5": WeightLayout(5, 2, 0, range(-16, 16), _half_scales),
    "int8": WeightLayout(8, 2, 0, range(-128, 128), _half_scales),
    "iq4_nl": WeightLayout(4, 2, 0, _NON_LINEAR, _half_scales),
    "iq4_xs": WeightLayout(4, 2, 1, _NON_LINEAR, _block_bytes),
    "mxfp4": WeightLayout(4, 1, 0, _DOUBLED_E2M1, _halved_powers),
    "q4_k": WeightLayout(4, 8, 1, range(16), _six_bit_scales),
    "q5_k": WeightLayout(5, 8, 1, range(32), _six_bit_scales),
    "q6_k": WeightLayout(6, 2, 2, range(-32, 32), _half_block_bytes),
    "grouped4": WeightLayout(4, 5, 0, range(-8, 8), _zero_points),
    "grouped8": WeightLayout(8, 5, 0, range(-128, 128), _zero_points),
    "fp8": WeightLayout(8, 4, 0, None, _float_scales),
}


def packed_shape(outputs: int, inputs: int, layout: str, span: int = 1) -> tuple[int, int, int]:
    bits, span_head, block_head, *_ = LAYOUTS[layout]
    size = PANEL * (span_head + span * (block_head + BLOCK * bits // 8))
    return -(-outputs // PANEL), -(-inputs // (span * BLOCK)), size


def pack_weight(weight: Tensor, bits: int) -> Tensor:
    """To `int8` or `int4`, with the rounding of gguf's Q8_0 and Q4_0."""
    panels, blocks, _ = packed_shape(weight.shape[0], weight.shape[1], f"int{bits}")
    x = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % BLOCK, 0, -len(weight) % PANEL))
    x = x.reshape(panels, PANEL, blocks, BLOCK)
    if bits == 8:
        scales = x.abs().amax(3, True) / 127
        x = x * (1 / scales).where(scales != 0, 0.0)
        codes = (x.sign() * (x.abs() + 0.5).floor() + 128).to(torch.uint8)
        words = codes.view(panels, PANEL, blocks, -1, 2, 2).transpose(4, 5).flatten(4)
    else:
        scales = x.gather(3, x.abs().argmax(3, True)) / -8
        codes = (x * (1 / scales).where(scales != 0, 0.0) + 8.5).floor().clamp(0, 15).to(torch.uint8)
        low, high = codes.view(panels, PANEL, blocks, -1, 2, 4).unbind(4)
        words = low | high << 4
    heads = scales[..., 0].mT.to(torch.float16, memory_format=torch.contiguous_format).contiguous().view(torch.uint8)
    return torch.cat([heads, words.permute(0, 2, 3, 1, 4).flatten(2)], 2)


def scales_of(packed: Tensor) -> Tensor:
    """Of `int8` or `int4`: [panels, blocks, outputs of a panel]."""
    return packed[..., : 2 * PANEL].view(torch.float16)


def unpack_rows(packed: Tensor, layout: str, rows: Tensor, inputs: int) -> Tensor:
    """The first `inputs` weights of some outputs, [len(rows), inputs] float32."""
    bits, span_head, block_head, levels, read_scales = LAYOUTS[layout]
    span = (packed.shape[2] // PANEL - span_head) // (block_head + BLOCK * bits // 8)
    packed = packed[:, : -(-inputs // (span * BLOCK))]
    body = packed[..., PANEL * (span_head + span * block_head) :]
    if levels is None:
        values = body.unflatten(2, (-1, PANEL))[rows // PANEL, :, :, rows % PANEL].view(torch.float8_e4m3fn).float()
    else:
        lines = body.unflatten(2, (span, bits, PANEL, 4))[rows // PANEL, :, :, :, rows % PANEL]
        codes = _codes(lines, bits).flatten(2)
        if isinstance(levels, range):
            values = codes.float() + levels.start
        else:
            values = torch.tensor(levels, dtype=torch.float32, device=codes.device)[codes.int()]
    scales, drops = read_scales(_Head(packed, rows, span))
    values = torch.unflatten(values, 2, (scales.shape[2], -1)) * scales[..., None]
    return (values if drops is None else values - drops[..., None]).flatten(1)[:, :inputs]


def _codes(lines: Tensor, bits: int) -> Tensor:
    """From [..., lines, 4] to [..., quads, 4]."""
    if bits == 8:
        return torch.unflatten(lines, -1, (2, 2)).mT.flatten(-2)
    codes = torch.stack([lines[..., :4, :] & 15, lines[..., :4, :] >> 4], -2).flatten(-3, -2)
    if more := bits - 4:
        upper = [lines[..., 4 + at // 8, :] >> at % 8 & (1 << more) - 1 for at in range(0, 8 * more, more)]
        codes |= torch.stack(upper, -2) << 4
    return codes
