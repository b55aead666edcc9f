"""The reference encoder and decoder. Every backend writes the bytes that these write."""

from functools import cache

import torch
from torch import Tensor

from kvfold.formats.layout import Codec, Plane
from kvfold.formats.packing import Coded, raw_bits
from kvfold.formats.rotation import rotate, unrotate

_SMALLEST_SCALE = 2.0**-100
_LARGEST_FLOAT16 = 65504.0
_SEARCH_GRID = 160.0  # keeps the search's sums below 2^24, where float32 adds exactly in any order


def encode(
    plane: Plane, x: Tensor, centre: Tensor | None = None, fixed_scale: Tensor | None = None
) -> tuple[Coded, Tensor | None]:
    """Encodes x [pages, tokens, width]. Also returns the clipped values [pages, tokens], if it can clip.

    Integer keys need `centre` [pages, width]. FP8 uses `fixed_scale` [pages, 1] if there is one.
    A token with a non-finite element decodes to NaN.
    """
    codec = plane.codec
    if codec.is_exact:
        return Coded(raw_bits(x)), None
    x = rotate(x.float()) if codec.is_integer else x.float()
    finite = x.isfinite().all(-1, keepdim=True)
    x = x.where(finite, 0.0)
    if codec.is_integer:
        (codes, scales), clipped = _encode_integers(codec, x, centre), None
    else:
        fixed_scale = fixed_scale if codec.is_fp8 else None
        codes, scales, clipped = _encode_floats(codec, x, fixed_scale)
    scales = raw_bits(scales.bfloat16()).where(finite, 0x7FC0).view(torch.bfloat16)
    page_scale = x.new_ones(len(x), 1) if fixed_scale is None else fixed_scale
    return Coded(codes, scales[..., 0], centre, page_scale if codec.is_fp8 else None), clipped


def decode(plane: Plane, coded: Coded) -> Tensor:
    """[pages, tokens, width] float32, in the caller's basis."""
    x = decode_stored(plane, coded)
    return unrotate(x) if plane.codec.is_integer else x


def decode_stored(plane: Plane, coded: Coded) -> Tensor:
    """[pages, tokens, width] float32, still rotated if the codec is an integer one."""
    codec = plane.codec
    if codec.dtype is None:
        x = coded.codes.float() - _zero_code(codec)
    elif codec.is_fp8:
        x = _fp8_values(codec.dtype, coded.codes.device)[coded.codes.int()]
    else:
        x = coded.codes.view(codec.dtype).float()
    if coded.scales is not None:
        scales = coded.scales.float()[..., None]
        x = x * scales.abs()
        if coded.centre is not None:
            x = x + coded.centre.float()[:, None].where(scales.signbit(), 0.0)
    return x if coded.page_scale is None else x * coded.page_scale[..., None]


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As `dtype`. A format's rounding can carry a value past float16's largest, and must not make it infinite."""
    if dtype == torch.float16:
        x = x.clamp(-_LARGEST_FLOAT16, _LARGEST_FLOAT16).where(x.isfinite(), x)
    return x.to(dtype)


def next_centre(plane: Plane, full_page: Coded) -> Tensor:
    """A page's centre is the mean of the page before it, so a key can be encoded when it arrives."""
    x = decode_stored(plane, full_page)
    while x.shape[1] > 1:
        x = torch.add(*x.chunk(2, 1))
    return round_centre(x[:, 0] / plane.tokens)


def first_centre(keys: Tensor) -> Tensor:
    """The centre of a page with none before it: its first key, [pages, width]."""
    x = rotate(keys.float())
    return round_centre(x.where(x.isfinite().all(-1, keepdim=True), 0.0))


def round_centre(centre: Tensor) -> Tensor:
    return centre.bfloat16().nan_to_num(0.0, 0.0, 0.0)


def _encode_floats(codec: Codec, x: Tensor, fixed_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    assert codec.dtype is not None
    assert codec.largest is not None
    # Divided by a tensor, because a GPU would multiply by a number's rounded reciprocal.
    largest = x.abs().amax(-1, True)
    scales = _round_up_to_bfloat16((largest / torch.full_like(largest, codec.largest)).clamp(min=_SMALLEST_SCALE))
    x = x / (scales if fixed_scale is None else fixed_scale[..., None])
    held = x.clamp(-codec.largest, codec.largest)
    codes = _fp8_codes(codec, held) if codec.is_fp8 else raw_bits(held.to(codec.dtype))
    if fixed_scale is None:
        return codes, scales, None
    return codes, torch.ones_like(scales), (x.abs() > codec.largest).sum(-1)


def _fp8_codes(codec: Codec, x: Tensor) -> Tensor:
    """Rounds to nearest even with no FP8 tensor, which MPS lacks. x is within the codec's range."""
    mantissa, bias = (3, 7) if codec.dtype == torch.float8_e4m3fn else (2, 15)
    bits = x.view(torch.int32)
    exponent = (bits >> 23 & 0xFF).clamp(min=128 - bias)
    per_step = (254 + mantissa - exponent << 23).view(torch.float32)
    codes = (x.abs() * per_step).round().int() + (exponent - 128 + bias << mantissa)
    return (codes | bits >> 24 & 0x80).to(torch.uint8)


@cache
def _fp8_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().to(device)


def _encode_integers(codec: Codec, x: Tensor, centre: Tensor | None) -> tuple[Tensor, Tensor]:
    centred = torch.zeros_like(x[..., :1], dtype=torch.bool)
    if centre is not None:
        remainder = x - centre.float()[:, None]
        centred = remainder.abs().amax(-1, True) < x.abs().amax(-1, True)
        x = remainder.where(centred, x)
    largest = x.abs().amax(-1, True)
    vanishing, largest = largest < _SMALLEST_SCALE, largest.clamp(min=_SMALLEST_SCALE)
    if codec.is_narrow:
        gain, scales = _search_step(codec, x, largest)
    else:
        scales = _round_up_to_bfloat16(largest / 128)
        gain = 1 / scales
    scales = scales.masked_fill(vanishing, 0.0)
    return (_nearest_level(codec, x * gain) + _zero_code(codec)).int(), (-scales).where(centred, scales)


def _search_step(codec: Codec, x: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    """The best-fitting step, then a scale that keeps dot products unbiased, which least squares would not."""
    to_grid = torch.full_like(largest, _SEARCH_GRID) / largest
    target = (x * to_grid).round()
    best, gain, match = torch.full_like(largest, -1.0), largest, largest
    for reach in codec.reaches:
        candidate = torch.full_like(largest, reach) / largest
        levels = _nearest_level(codec, x * candidate)
        product = (levels * target).sum(-1, True)
        fit = product * product / (levels * levels).sum(-1, True)
        better = fit > best
        best, gain, match = fit.where(better, best), candidate.where(better, gain), product.where(better, match)
    return gain, (target * target).sum(-1, True) / match.clamp(min=1) / to_grid


def _zero_code(codec: Codec) -> float:
    return ((1 << codec.bits) - 1) / 2


def _nearest_level(codec: Codec, x: Tensor) -> Tensor:
    return (x.floor() + 0.5).clamp(-_zero_code(codec), _zero_code(codec))


def _round_up_to_bfloat16(x: Tensor) -> Tensor:
    return (x.view(torch.int32) + 0xFFFF & -0x10000).view(torch.float32)
