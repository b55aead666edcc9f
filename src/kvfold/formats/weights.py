"""The layout of quantised weights, and the PyTorch code that defines it. The rounding is that of gguf's Q8_0 and Q4_0.

A weight [outputs, inputs] becomes bytes [panels, blocks, size]. A panel is 16 outputs and a block is 32 inputs; both
are padded with zeros. Each block of a panel has a float16 scale for every output, and then 32-bit words, with the 16
outputs side by side. A value is `(code - 2 ** (bits - 1)) * scale`.
"""

import torch
from torch import Tensor

WEIGHT_BITS = {"int8": 8, "int4": 4}
PANEL, BLOCK = 16, 32


def packed_shape(outputs: int, inputs: int, bits: int) -> tuple[int, int, int]:
    return -(-outputs // PANEL), -(-inputs // BLOCK), PANEL * (2 + BLOCK * bits // 8)


def pack_weight(weight: Tensor, bits: int) -> Tensor:
    panels, blocks, _ = packed_shape(*weight.shape, bits)  # type: ignore[call-arg]
    x = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % BLOCK, 0, -len(weight) % PANEL))
    x = x.reshape(panels, PANEL, blocks, BLOCK)
    if bits == 8:
        scales = x.abs().amax(3, True) / 127
        x = x * (1 / scales).where(scales != 0, 0.0)
        codes = (x.sign() * (x.abs() + 0.5).floor() + 128).to(torch.uint8)
        # Two inputs in a word's even bytes and two in its odd ones, for 16-bit products.
        words = codes.view(panels, PANEL, blocks, -1, 2, 2).transpose(4, 5).flatten(4)
    else:
        scales = x.gather(3, x.abs().argmax(3, True)) / -8
        codes = (x * (1 / scales).where(scales != 0, 0.0) + 8.5).floor().clamp(0, 15).to(torch.uint8)
        # Four inputs in a word's low nibbles and four in its high ones, for 8-bit products.
        low, high = codes.view(panels, PANEL, blocks, -1, 2, 4).unbind(4)
        words = low | high << 4
    heads = scales[..., 0].mT.to(torch.float16, memory_format=torch.contiguous_format).contiguous().view(torch.uint8)
    return torch.cat([heads, words.permute(0, 2, 3, 1, 4).flatten(2)], 2)


def scales_of(packed: Tensor) -> Tensor:
    """[panels, blocks, outputs of a panel]"""
    return packed[..., : 2 * PANEL].view(torch.float16)


def unpack_rows(packed: Tensor, bits: int, rows: Tensor, inputs: int) -> Tensor:
    """Some outputs' weights, [len(rows), inputs] float32."""
    panels, lanes = rows // PANEL, rows % PANEL
    words = packed[..., 2 * PANEL :].unflatten(2, (-1, PANEL, 4))[panels, :, :, lanes]
    codes = words.unflatten(3, (2, 2)).transpose(3, 4) if bits == 8 else torch.stack([words & 15, words >> 4], 3)
    values = (codes.flatten(2).float() - (1 << bits - 1)) * scales_of(packed)[panels, :, lanes, None]
    return values.flatten(1)[:, :inputs]
