"""Moves a plane between a page's bytes and tensors with one entry for each token."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvfold.formats.layout import Layout, Plane

_RAW_BITS = {8: torch.uint8, 16: torch.int16, 32: torch.int32}


class Coded(NamedTuple):
    """A plane of several pages. Parts that the codec lacks are None."""

    codes: Tensor  # [pages, tokens, width]: integer codes, or the bits of floats
    scales: Tensor | None = None  # [pages, tokens] bfloat16; the sign marks a centred key
    centre: Tensor | None = None  # [pages, width] bfloat16
    page_scale: Tensor | None = None  # [pages, 1] float32


def raw_bits(x: Tensor) -> Tensor:
    """Floats as integers, which every device can select and copy."""
    return x.view(_RAW_BITS[8 * x.element_size()])


def unpack(plane: Plane, pages: Tensor) -> Coded:
    """`pages` is [pages, page_bytes] uint8."""

    def part(where: slice | None, dtype: torch.dtype) -> Tensor | None:
        return None if where is None else pages[:, where].view(dtype)

    lanes = plane.tokens if plane.is_keys else plane.padded_width
    if plane.codec.is_integer:
        words = pages[:, plane.codes].view(torch.int32).unflatten(1, (-1, 1, lanes))
        codes = (words >> _shifts(plane, pages.device) & (1 << plane.codec.bits) - 1).flatten(1, 2)
    else:
        codes = pages[:, plane.codes].view(_RAW_BITS[plane.codec.bits]).unflatten(1, (-1, lanes))
    return Coded(
        (codes.mT if plane.is_keys else codes)[..., : plane.width],
        part(plane.scales, torch.bfloat16),
        part(plane.centre, torch.bfloat16),
        part(plane.page_scale, torch.float32),
    )


def pack(plane: Plane, coded: Coded, pages: Tensor) -> None:
    """The inverse of `unpack`, written into `pages`."""
    codes = torch.nn.functional.pad(coded.codes, (0, plane.padded_width - plane.width))
    codes = codes.mT if plane.is_keys else codes
    if plane.codec.is_integer:
        shifts = _shifts(plane, pages.device)
        codes = (codes.unflatten(1, (-1, len(shifts))) << shifts).sum(2, dtype=torch.int32)
    parts = zip((plane.codes, plane.scales, plane.centre, plane.page_scale), (codes, *coded[1:]), strict=True)
    for where, part in parts:
        if where is not None and part is not None:
            pages[:, where] = part.flatten().contiguous().view(torch.uint8).view(len(pages), -1)


def merge(plane: Plane, old: Coded, new: Coded, written: Tensor, pages: Tensor) -> None:
    """Packs `new` where `written` [pages, tokens] is True, and `old` in the other slots."""
    scales = None
    if new.scales is not None and old.scales is not None:
        scales = raw_bits(new.scales).where(written, raw_bits(old.scales))
    pack(plane, new._replace(codes=new.codes.where(written[..., None], old.codes), scales=scales), pages)


def biases_of(layout: Layout, pages: Tensor) -> Tensor | None:
    """[pages, tokens] float16: a view, so it can be written too."""
    return None if layout.biases is None else pages[:, layout.biases].view(torch.float16)


def _shifts(plane: Plane, device: torch.device) -> Tensor:
    """Even elements fill a word's low half and odd ones its high half, for 16-bit dot products."""
    element = torch.arange(32 // plane.codec.bits, dtype=torch.int32, device=device)[:, None]
    return 16 * (element % 2) + plane.codec.bits * (element // 2)
