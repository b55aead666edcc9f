"""A page's byte layout, and the PyTorch encode and decode that define it."""

from kvfold.formats.layout import (
    BUNDLE_PAGES,
    BUNDLE_TOKENS,
    CODECS,
    MAX_WIDTH,
    PAGE_TOKENS,
    SMALL_PAGE_TOKENS,
    Codec,
    Layout,
    Plane,
)
from kvfold.formats.names import EXACT, Format, codec_for, parse_format

__all__ = [
    "BUNDLE_PAGES",
    "BUNDLE_TOKENS",
    "CODECS",
    "EXACT",
    "MAX_WIDTH",
    "PAGE_TOKENS",
    "SMALL_PAGE_TOKENS",
    "Codec",
    "Format",
    "Layout",
    "Plane",
    "codec_for",
    "parse_format",
]
