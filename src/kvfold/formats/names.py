"""The format names that users give, and the codecs that they stand for."""

import torch

from kvfold.errors import InvalidInput
from kvfold.formats.layout import CODECS, Codec

Format = str | tuple[str, str]

NAMES = ("exact", "int8", "int4", "int2", "fp8_e4m3", "fp8_e5m2")
EXACT = {codec.dtype: codec for codec in CODECS.values() if codec.is_exact}


def parse_format(format: Format) -> tuple[str, str]:
    """The format of the keys and that of the values."""
    pair = tuple(format) if isinstance(format, tuple | list) else (format, format)
    if len(pair) != 2 or not all(isinstance(name, str) and name in NAMES for name in pair):
        raise InvalidInput(f"Unknown format {format!r}. Use one of {', '.join(NAMES)}, or a pair (keys, values).")
    return pair[0], pair[1]


def codec_for(name: str, dtype: torch.dtype) -> Codec:
    """The codec that stores tensors of `dtype` in the format `name`."""
    if dtype not in EXACT:
        raise InvalidInput(f"kvfold takes float32, bfloat16 or float16, not {dtype}. Convert to one of those.")
    return EXACT[dtype] if name == "exact" else CODECS[name]
