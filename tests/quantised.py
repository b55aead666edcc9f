"""Random matrices in every layout, each with the weights that its source format means."""

import gguf
import numpy as np
import torch

from kvfold.backends.matrices import GGUF_TYPES, from_codes, from_gguf, from_mxfp4

KINDS = [*GGUF_TYPES, "hub MXFP4", "W4", "W4 with zeros", "W8", "W8 with zeros", "FP8"]
_HALVES_AT = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "MXFP4": ()}


def random_gguf(kind, *shape):
    """Any bytes are valid, but for the scales."""
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    raw = torch.randint(256, (*shape[:-1], shape[-1] // block, size), dtype=torch.uint8)
    for at in _HALVES_AT.get(kind, (0,)):
        raw[..., at : at + 2] = (torch.randn(*raw.shape[:-1], 1) / 100).half().view(torch.uint8)
    if kind == "MXFP4":
        raw[..., 0] = torch.tensor([0, 1, 2, 120, 121, 122, 123, 124])[raw[..., 0].long() % 8]
    raw = raw.flatten(-2).numpy()
    return raw, torch.from_numpy(np.asarray(gguf.dequantize(raw, gguf.GGMLQuantizationType[kind]), np.float32))


def random_matrix(kind, *shape, group=128):
    """The inputs are rounded up to what the format can hold."""
    *rows, inputs = shape
    if kind in GGUF_TYPES:
        raw, weight = random_gguf(kind, *rows, inputs + -inputs % (32 * GGUF_TYPES[kind].blocks))
        return from_gguf(raw, kind), weight
    if kind == "hub MXFP4":
        codes, exponents = (
            torch.randint(16, (*rows, -(-inputs // 32), 32)),
            torch.randint(120, 125, (*rows, -(-inputs // 32))),
        )
        weight = (
            torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7]
            * (1 - codes // 8 * 2)
            * 2.0 ** (exponents[..., None] - 127)
        )
        return from_mxfp4((codes[..., 0::2] | codes[..., 1::2] << 4).byte(), exponents.byte()), weight.flatten(-2)
    bits, groups = 4 if "4" in kind else 8, (*rows, -(-inputs // group))
    codes, zeros = (torch.randint(-(1 << bits - 1), 1 << bits - 1, size, dtype=torch.int8) for size in (shape, groups))
    codes = (torch.randn(shape) * torch.rand(shape) ** 4 * 50).to(torch.float8_e4m3fn) if kind == "FP8" else codes
    scales, zeros = (torch.rand(groups) / 100 + 1e-3).bfloat16(), zeros if "zeros" in kind else None

    def spread(x):
        return 0 if x is None else x.float().repeat_interleave(group, -1)[..., :inputs]

    return from_codes(codes, scales, zeros, bits, group), (codes.float() - spread(zeros)) * spread(scales)
