"""Moves the codes and scales of other formats into the layouts of `formats.weights`, with no loss.

It works on 32-bit words, four codes at a time. The word's number is the first axis, so that each operation runs over
long stretches of memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfold.formats.weights import BLOCK, LAYOUTS, PANEL, WIDEST_SPAN

Array = NDArray[Any]
_EACH_BYTE, _NIBBLES = 0x01010101, 0x0F0F0F0F


class Parts(NamedTuple):
    """Of some panels. A group is the source's own run of blocks."""

    quads: Array  # [blocks of a group, 8, panels, groups, outputs of a panel]
    shared: list[Array]  # the head's fields, each [panels, groups, outputs]
    own: Array | None = None  # each block's bytes of the head, [bytes of a group, panels, groups, outputs]
    nibbles: Array | None = None  # each block's nibble of the head's last word, likewise


def _field(raw: Array, start: int, count: int, dtype: Any = np.uint32) -> Array:
    """From bytes [panels, outputs, groups, size] to [count, panels, groups, outputs]."""
    part: Array = raw[..., start : start + count * np.dtype(dtype).itemsize].view(dtype)
    return part.transpose(3, 0, 2, 1).copy()


def _split(words: Array, runs: int) -> Array:
    """ggml puts a run's first half in the low nibbles and its second half in the high ones."""
    words = words.reshape(runs, -1, *words.shape[1:])
    quads = np.empty((runs, 2, *words.shape[1:]), np.uint32)
    np.bitwise_and(words, _NIBBLES, out=quads[:, 0])
    np.bitwise_and(words >> 4, _NIBBLES, out=quads[:, 1])
    return quads.reshape(-1, 8, *words.shape[2:])


def _nibble_blocks(raw: Array, scale: Any = np.uint16) -> Parts:
    return Parts(_split(_field(raw, np.dtype(scale).itemsize, 4), 1), [*_field(raw, 0, 1, scale)])


def _q5_0(raw: Array) -> Parts:
    quads, (upper,) = _split(_field(raw, 6, 4), 1), _field(raw, 2, 1)
    for index, quad in enumerate(quads[0]):
        quad |= ((upper >> 4 * index & 15) * 0x00204081 & _EACH_BYTE) << 4  # the product spreads four bits over bytes
    return Parts(quads, [*_field(raw, 0, 1, np.uint16)])


def _q8_0(raw: Array) -> Parts:
    return Parts(_field(raw, 2, 8)[None] ^ np.uint32(0x80 * _EACH_BYTE), [*_field(raw, 0, 1, np.uint16)])


def _k_quants(raw: Array, bits: int) -> Parts:
    quads = _split(_field(raw, raw.shape[3] - 128, 32), 4)
    if bits == 5:
        upper = _field(raw, 16, 8)
        for index, block in enumerate(quads):
            block |= (upper >> index & _EACH_BYTE) << 4
    first, second, rest = np.split(_field(raw, 4, 12, np.uint8), 3)
    scales = np.concatenate([first & 63, rest & 15 | first >> 6 << 4])
    drops = np.concatenate([second & 63, rest >> 4 | second >> 6 << 4])
    return Parts(quads, [*_field(raw, 0, 2, np.uint16)], scales | drops << 6, drops >> 2)


def _q6_k(raw: Array) -> Parts:
    quads, upper = _split(_field(raw, 0, 32), 2), np.split(_field(raw, 128, 16), 2)
    for index, block in enumerate(quads):
        block |= (upper[index // 4] >> index % 4 * 2 & 3 * _EACH_BYTE) << 4
    return Parts(quads, [*_field(raw, 208, 1, np.uint16)], _field(raw, 192, 16, np.uint8))


def _iq4_xs(raw: Array) -> Parts:
    (scale, upper), (lower,) = _field(raw, 0, 2, np.uint16), _field(raw, 4, 1)
    own = np.stack([lower >> 4 * index & 15 | (upper >> 2 * index & 3) << 4 for index in range(8)])
    return Parts(_split(_field(raw, 8, 32), 8), [scale], own.astype(np.int8) - 32)


class Source(NamedTuple):
    layout: str
    blocks: int  # in a group
    size: int  # of a group, in bytes
    read: Callable[[Array], Parts]


GGUF_TYPES = {
    "Q4_0": Source("int4", 1, 18, _nibble_blocks),
    "Q5_0": Source("int5", 1, 22, _q5_0),
    "Q8_0": Source("int8", 1, 34, _q8_0),
    "Q4_K": Source("q4_k", 8, 144, partial(_k_quants, bits=4)),
    "Q5_K": Source("q5_k", 8, 176, partial(_k_quants, bits=5)),
    "Q6_K": Source("q6_k", 8, 210, _q6_k),
    "IQ4_NL": Source("iq4_nl", 1, 18, _nibble_blocks),
    "IQ4_XS": Source("iq4_xs", 8, 136, _iq4_xs),
    "MXFP4": Source("mxfp4", 1, 17, partial(_nibble_blocks, scale=np.uint8)),
}


def in_panels(rows: Array, groups: int) -> Array:
    """From [rows, width] to [panels, outputs, groups, width of a group]."""
    if len(rows) % PANEL:
        rows = np.pad(rows, ((0, -len(rows) % PANEL), (0, 0)))
    return np.ascontiguousarray(rows).reshape(-1, PANEL, groups, rows.shape[1] // groups)


def plain_parts(codes: Array, fields: list[Array], span: int) -> Parts:
    """Of a byte for each code, [rows, inputs], and fields [rows, spans]."""
    spans = fields[0].shape[1]
    codes = in_panels(np.pad(codes, ((0, 0), (0, spans * span * BLOCK - codes.shape[1]))), spans)
    quads = _field(codes, 0, 8 * span)
    return Parts(quads.reshape(span, 8, *quads.shape[1:]), [in_panels(x, spans)[..., 0].swapaxes(1, 2) for x in fields])


def widest_span(order: Array, group: int) -> int:
    """The most blocks that stay together, if block i is to be the source's `order[i]`."""
    spans = (1 << n for n in reversed(range(WIDEST_SPAN.bit_length())) if group % (1 << n) == 0)
    return next(n for n in spans if (order.reshape(-1, n) // group == order[::n, None] // group).all())


def write_parts(parts: Parts, layout: str, to: Array, order: Array | None = None) -> None:
    """Into bytes [panels, spans, size]."""
    (panels, spans, _), group = to.shape, len(parts.quads)
    blocks = group * parts.quads.shape[3]

    def by_block(x: Array) -> Array:
        """From [a group's values, panels, groups, outputs] to [panels, spans, blocks of a span, values]."""
        x = x.transpose(1, 2, 0, 3).reshape(panels, blocks, -1)
        return (x if order is None else x[:, order]).reshape(panels, spans, blocks // spans, -1)

    fields = [x if order is None else x[:, order[:: blocks // spans] // group] for x in parts.shared]
    if parts.nibbles is not None:
        shifts = 4 * np.arange(blocks // spans, dtype=np.uint32)[:, None]
        fields.append(np.bitwise_or.reduce(by_block(parts.nibbles) << shifts, 2))
    if parts.own is not None:
        fields.append(by_block(parts.own))
    lines = _lines(parts.quads, LAYOUTS[layout].bits, is_float=LAYOUTS[layout].levels is None)
    fields.append(by_block(lines.reshape(-1, *lines.shape[2:])))
    np.concatenate([np.ascontiguousarray(x).reshape(panels, spans, -1).view(np.uint8) for x in fields], 2, out=to)


def _lines(quads: Array, bits: int, is_float: bool) -> Array:
    if is_float:
        return (
            quads.view(np.uint8).reshape(*quads.shape, 4).swapaxes(-1, -2).copy().view(np.uint32).reshape(quads.shape)
        )
    if bits == 8:
        crossed = (quads ^ quads >> 8) & 0xFF00
        return quads ^ crossed * 0x101  # type: ignore[no-any-return]
    lines, more = np.zeros((len(quads), bits, *quads.shape[2:]), np.uint32), bits - 4
    lower = quads & _NIBBLES if more else quads
    np.bitwise_or(lower[:, 0::2], lower[:, 1::2] << 4, out=lines[:, :4])
    for index in range(8 if more else 0):
        lines[:, 4 + index * more // 8] |= (quads[:, index] ^ lower[:, index]) >> 4 << index * more % 8
    return lines
