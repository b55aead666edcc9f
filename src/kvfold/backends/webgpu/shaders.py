"""Builds the shaders for a layout."""

from functools import cache
from importlib.resources import files

import numpy as np
import torch
from numpy.typing import ArrayLike

from kvfold.backends.webgpu.device import Buffer, Pipeline, open_device
from kvfold.formats import Layout, Plane

_MANTISSA_BITS = {torch.float32: 23, torch.float16: 10, torch.bfloat16: 7, torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


@cache
def pipeline(name: str, layout: Layout, latent: bool = False) -> Pipeline:
    """`name` is a WGSL file of this package. It follows the layout's constants and `pages.wgsl`."""
    constants = {
        "K": _plane(layout.keys),
        "V": _plane(layout.values),
        "TOKENS": f"{layout.page_tokens}u",
        "PAGE_WORDS": f"{layout.page_bytes // 4}u",
        "BIASES": f"{0 if layout.biases is None else layout.biases.start // 4}u",
        "VALUE_WIDTH": f"{layout.values.width}u",
        "WIDEST": f"{max(layout.keys.width, layout.values.width)}u",
        "LATENT": str(latent).lower(),
    }
    header = "".join(f"const {constant} = {value};\n" for constant, value in constants.items())
    parts = ("pages", "encode", name) if name == "append" else ("pages", name)
    return open_device().pipeline(header + "".join(files(__package__).joinpath(f"{p}.wgsl").read_text() for p in parts))


def upload_words(array: ArrayLike) -> Buffer:
    return open_device().upload(np.asarray(array, np.int32).tobytes())


def _plane(plane: Plane) -> str:
    """In the order of the struct's fields."""
    codec = plane.codec
    parts = (plane.codes, plane.scales, plane.centre, plane.page_scale)
    mantissa = 0 if codec.dtype is None else _MANTISSA_BITS[codec.dtype]
    numbers = codec.bits, mantissa, plane.width, plane.padded_width, *(0 if p is None else p.start // 4 for p in parts)
    first, second = codec.reaches[:2] or (0.0, 0.0)
    floats = f"{codec.largest or 0.0}, {first}, {second - first}"
    return f"Plane({str(plane.is_keys).lower()}, {floats}, {', '.join(f'{n}u' for n in numbers)})"
