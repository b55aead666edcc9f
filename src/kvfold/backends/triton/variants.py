"""The constants that a kernel is compiled for. Each set of them is one object, so Triton looks it up by identity."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from kvfold.backends.triton.launch import triton_type
from kvfold.formats import Layout, Plane

_MANTISSA_BITS = {"scaled_float16": 10, "fp8_e4m3": 3, "fp8_e5m2": 2}
_TILE_BYTES = 32 << 10  # of keys and values together, as operands
_PROMPT_ROWS = 64


class Kind(NamedTuple):
    """Pages that one piece of compiled code reads or writes."""

    layout: Layout
    is_pruned: bool = False
    has_centres: bool = False  # fixed ones
    has_fp8_scales: bool = False


class _Constants:
    def __repr__(self) -> str:
        # Triton names compiled functions, and keys its cache on disk, by this.
        return re.sub(r"\W+", "_", "_".join(map(str, vars(self).values())).replace("-", "m").replace(".", "p"))


@dataclass(frozen=True, eq=False, repr=False)
class Shape(_Constants):
    """A plane of a page. Offsets are in bytes, and -1 for a part that the codec lacks."""

    codec: str
    bits: int
    is_keys: bool
    is_integer: bool
    largest: float
    reaches: tuple[float, ...]
    mantissa: int
    width: int
    padded_width: int
    block: int  # the width of a tile: a power of two
    hadamard: int  # the size of the rotation's blocks
    norm: float  # which makes the rotation orthonormal
    tokens: int
    codes: int
    codes_end: int
    scales: int
    centre: int
    page_scale: int


@dataclass(frozen=True, eq=False, repr=False)
class Reader(_Constants):
    """How attention reads one kind of pages, or the fresh tokens."""

    K: Shape
    V: Shape
    biases: int
    is_pruned: bool
    is_fresh: bool
    key_type: Any
    value_type: Any
    tile: int
    stages: int


@dataclass(frozen=True, eq=False, repr=False)
class Queries(_Constants):
    """A row is one query of one head of a group. A program takes so many `rows`."""

    heads: int
    group: int
    rows: int
    latent: bool
    result_width: int  # 0 where only the softmax's denominator is wanted


@dataclass(frozen=True, eq=False, repr=False)
class Writer(_Constants):
    """How tokens are encoded into one kind of pages."""

    K: Shape
    V: Shape
    biases: int
    page_bytes: int
    is_pruned: bool
    has_centres: bool
    has_fp8_scales: bool
    tile: int


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@cache
def writer_for(kind: Kind) -> Writer:
    layout = kind.layout
    keys, values = _shape(layout.keys), _shape(layout.values)
    tile = min(layout.page_tokens, max(16, 4096 // max(keys.block, values.block)))
    options = kind.is_pruned, kind.has_centres, kind.has_fp8_scales
    return Writer(keys, values, _offset(layout.biases), layout.page_bytes, *options, tile)


@cache
def reader_for(kind: Kind, queries: torch.dtype, is_fresh: bool, is_short: bool) -> Reader:
    """Tiles that fit the registers, and the 99 KiB of shared memory of consumer GPUs.

    A run that `is_short` shares a launch with the long one, and must not take more of either than that does.
    """
    layout = kind.layout
    keys, values = _shape(layout.keys), _shape(layout.values)
    key_type, value_type = _operand_type(keys, queries), _operand_type(values, queries)
    token_bytes = keys.block * key_type.itemsize + values.block * value_type.itemsize
    # A float32 product keeps its other operand twice, as two TF32 parts.
    most = _TILE_BYTES // 2 if torch.float32 in (key_type, value_type) else _TILE_BYTES
    tile = 16 if is_short else min(layout.page_tokens, max(16, power_of_two(most // token_bytes + 1) // 2))
    # A page's address is itself loaded, so it takes two stages to be one tile ahead.
    stages = 1 if is_short or tile * token_bytes > most else 5 if max(keys.bits, values.bits) <= 8 else 3
    types = triton_type(key_type), triton_type(value_type)
    return Reader(keys, values, _offset(layout.biases), kind.is_pruned, is_fresh, *types, tile, stages)


def decoding_rows(group: int) -> int:
    """Tensor cores take as few as eight."""
    return min(max(8, power_of_two(group)), _PROMPT_ROWS)


@cache
def queries_for(
    heads: int, group: int, is_decoding: bool, latent: bool, result_width: int, readers: tuple[Reader, ...]
) -> Queries:
    """There are two sizes, so that a question of a new length compiles nothing."""
    rows = decoding_rows(group) if is_decoding else _PROMPT_ROWS
    for x in readers:
        token_bytes = (x.K.block * x.key_type.primitive_bitwidth + x.V.block * x.value_type.primitive_bitwidth) // 8
        most = max(16, power_of_two(_TILE_BYTES // token_bytes + 1) // 2)
        widest = max(x.K.block * x.key_type.primitive_bitwidth, x.V.block * x.value_type.primitive_bitwidth) // 8
        rows = min(rows, most, _TILE_BYTES // 2 // widest)
    return _queries(heads, group, max(8, rows), latent, result_width)


_queries = cache(Queries)


def _operand_type(shape: Shape, queries: torch.dtype) -> torch.dtype:
    """Sixteen bits where that holds the codes, and the queries have no more."""
    stored = {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(shape.codec, torch.float16)
    return stored if queries in (stored, torch.bfloat16) else torch.float32


def _offset(part: slice | None) -> int:
    return -1 if part is None else int(part.start)


def _shape(plane: Plane) -> Shape:
    codec, hadamard = plane.codec, 1 << (plane.width.bit_length() - 1)
    return Shape(
        codec=codec.name,
        bits=codec.bits,
        is_keys=plane.is_keys,
        is_integer=codec.is_integer,
        largest=codec.largest or 0.0,
        reaches=codec.reaches,
        mantissa=_MANTISSA_BITS.get(codec.name, 0),
        width=plane.width,
        padded_width=plane.padded_width,
        block=max(16, power_of_two(plane.width)),
        hadamard=hadamard,
        norm=1 / hadamard**0.5,
        tokens=plane.tokens,
        codes=plane.codes.start,
        codes_end=plane.codes.stop,
        scales=_offset(plane.scales),
        centre=_offset(plane.centre),
        page_scale=_offset(plane.page_scale),
    )
