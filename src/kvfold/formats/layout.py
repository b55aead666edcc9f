"""Where each part of a page lies. `docs/formats.md` draws it."""

from dataclasses import dataclass
from functools import cache

import torch

MAX_WIDTH = 576
PAGE_TOKENS = 64
SMALL_PAGE_TOKENS = 16
# For sparse attention, a bundle of pages has its tokens in clusters of similar keys, and one page of their summaries.
CLUSTER_TOKENS = BUNDLE_PAGES = 16
BUNDLE_TOKENS = BUNDLE_PAGES * PAGE_TOKENS


@dataclass(frozen=True)
class Codec:
    """How one element is stored."""

    name: str
    bits: int
    dtype: torch.dtype | None = None  # None for integer codes
    largest: float | None = None  # what a scaled float codec maps a token's largest element to
    # For narrow integers: where the encoder tries putting a token's largest element, in steps from zero.
    reaches: tuple[float, ...] = ()

    @property
    def is_integer(self) -> bool:
        return self.dtype is None

    @property
    def is_narrow(self) -> bool:
        return self.bits < 8

    @property
    def is_exact(self) -> bool:
        return self.dtype is not None and self.largest is None

    @property
    def is_fp8(self) -> bool:
        return self.dtype is not None and self.bits == 8


# The native code numbers codecs in this order, and has a row for each integer width in csrc/simd/codecs.h.
CODECS = {
    codec.name: codec
    for codec in (
        Codec("float32", 32, torch.float32),
        Codec("bfloat16", 16, torch.bfloat16),
        Codec("float16", 16, torch.float16),
        Codec("scaled_float16", 16, torch.float16, 32768.0),
        Codec("fp8_e4m3", 8, torch.float8_e4m3fn, 448.0),
        Codec("fp8_e5m2", 8, torch.float8_e5m2, 57344.0),
        Codec("int8", 8),
        Codec("int4", 4, reaches=(7.5, 8.0, 8.5, 9.0, 9.5, 10.0)),
        Codec("int2", 2, reaches=(1.75, 2.125, 2.5, 2.875, 3.25, 3.625)),
    )
}


@dataclass(frozen=True)
class Plane:
    """The keys or the values of a page, as byte ranges. A part that the codec lacks is None."""

    codec: Codec
    is_keys: bool
    width: int
    padded_width: int
    tokens: int
    codes: slice
    scales: slice | None
    centre: slice | None
    page_scale: slice | None


@dataclass(frozen=True, eq=False)
class Layout:
    """One page: `page_tokens` tokens of one KV head. Equal layouts are the same object.

    `biases` holds a float16 for each token, which attention adds to its logit after the scale and the soft cap. It
    comes last, so the other parts lie where they would without it. An append writes 0 there for each of its tokens.

    In a page of summaries, a token is a cluster's mean key and value. Its `summary_parts` are the members, an int16 for
    each slot of the bundle, which is the token that lies there; the spreads, a float32 for each cluster, which is its
    keys' root mean square distance from their mean; and the profile, each channel's float32 share of that variance.
    """

    keys: Plane
    values: Plane
    page_tokens: int
    page_bytes: int
    biases: slice | None
    summary_parts: tuple[slice, ...]

    @staticmethod
    def of(keys: Codec, key_width: int, values: Codec, value_width: int, page_tokens: int, /) -> "Layout":
        """Without biases."""
        return Layout._build(keys, key_width, values, value_width, page_tokens, False, False)

    def with_biases(self) -> "Layout":
        keys, values = self.keys, self.values
        return Layout._build(keys.codec, keys.width, values.codec, values.width, self.page_tokens, True, False)

    def summarised(self) -> "Layout":
        """That of the summaries of such pages."""
        keys, values = (CODECS["int4" if x.codec.is_narrow else "int8"] for x in (self.keys, self.values))
        return Layout._build(keys, self.keys.width, values, self.values.width, PAGE_TOKENS, False, True)

    @staticmethod
    @cache
    def _build(
        keys: Codec, key_width: int, values: Codec, value_width: int, page_tokens: int, biased: bool, summarises: bool
    ) -> "Layout":
        size = 0

        def take(count: int, alignment: int = 4) -> slice:
            nonlocal size
            start, size = size, _round_up(size + count, alignment)
            return slice(start, start + count)

        codecs, widths = (keys, values), (key_width, value_width)
        padded = _round_up(key_width, 32 // keys.bits if keys.is_integer else 1), _round_up(value_width, 4)
        codes = [take(padded[i] * page_tokens * codecs[i].bits // 8, 64) for i in (0, 1)]
        scales = [None if codec.is_exact else take(2 * page_tokens) for codec in codecs]
        centres = take(2 * key_width) if keys.is_integer else None, None
        page_scales = [take(4) if codec.is_fp8 else None for codec in codecs]
        key_plane, value_plane = (
            Plane(codecs[i], i == 0, widths[i], padded[i], page_tokens, codes[i], scales[i], centres[i], page_scales[i])
            for i in (0, 1)
        )
        biases = take(2 * page_tokens) if biased else None
        extra = (2 * BUNDLE_TOKENS, 4 * page_tokens, 4 * _round_up(key_width + value_width, 16)) if summarises else ()
        summary_parts = tuple(map(take, extra))
        return Layout(key_plane, value_plane, page_tokens, _round_up(size, 64), biases, summary_parts)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
