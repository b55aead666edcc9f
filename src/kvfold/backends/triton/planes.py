"""A plane of a page, as the constants that a kernel is compiled for."""

from dataclasses import dataclass
from functools import cache

from kvfold.formats import Layout, Plane

_MANTISSA_BITS = {"scaled_float16": 10, "fp8_e4m3": 3, "fp8_e5m2": 2}


@dataclass(frozen=True, eq=False)
class Shape:
    """Offsets are in bytes, and -1 for a part that the codec lacks."""

    codec: str
    bits: int
    is_keys: bool
    is_integer: bool
    largest: float
    mantissa: int
    width: int
    padded_width: int
    block: int  # the width of a tile: a power of two
    hadamard: int  # the size of the rotation's blocks
    tokens: int
    codes: int
    codes_end: int
    scales: int
    centre: int
    page_scale: int

    def __repr__(self) -> str:
        # Triton names compiled functions, and keys its cache, by this.
        return "_".join(str(value).replace("-", "m").replace(".", "p") for value in vars(self).values())


@cache
def shapes_of(layout: Layout) -> tuple[Shape, Shape]:
    return _shape(layout.keys), _shape(layout.values)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _shape(plane: Plane) -> Shape:
    codec = plane.codec
    scales, centre, page_scale = (
        -1 if part is None else part.start for part in (plane.scales, plane.centre, plane.page_scale)
    )
    return Shape(
        codec=codec.name,
        bits=codec.bits,
        is_keys=plane.is_keys,
        is_integer=codec.is_integer,
        largest=codec.largest or 0.0,
        mantissa=_MANTISSA_BITS.get(codec.name, 0),
        width=plane.width,
        padded_width=plane.padded_width,
        block=max(16, power_of_two(plane.width)),
        hadamard=1 << (plane.width.bit_length() - 1),
        tokens=plane.tokens,
        codes=plane.codes.start,
        codes_end=plane.codes.stop,
        scales=scales,
        centre=centre,
        page_scale=page_scale,
    )
