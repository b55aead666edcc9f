"""Sends tokens to the device, and has them encoded there."""

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import Counts, Ids, Write
from kvfold.backends.ranges import require, written_range
from kvfold.backends.webgpu.device import open_device
from kvfold.backends.webgpu.memory import WebGPUMemory, buffer_bytes
from kvfold.backends.webgpu.shaders import pipeline, upload_words
from kvfold.formats import Plane
from kvfold.formats.packing import raw_bits


def append_tokens(memory: WebGPUMemory, table: Ids, stored: Counts, write: Write) -> int:
    firsts, counts = written_range(memory, table, stored, write)
    if not counts.any():
        return 0
    layout, device, streams = memory.layout, open_device(), len(stored)
    require((stored + counts).max() <= table.shape[1] * layout.page_tokens, "a token range is outside its page table")
    require(streams <= device.max_workgroups, "there are too many streams for WebGPU")
    step = max(1, buffer_bytes() // (4 * streams * (layout.keys.width + layout.values.width)))
    step = min(step, device.max_workgroups // streams * layout.page_tokens // 4)
    clipped = 0
    for start in range(int(firsts.min()), int((firsts + counts).max()), step):
        before, after = (np.clip(edge - firsts, 0, counts) for edge in (start, start + step))
        keys, values = (x[:, :, start : start + step] for x in (write.keys, write.values))
        piece = Write(keys, values, firsts + before - start, after - before, write.fp8_scales, write.centres)
        clipped += _append_piece(memory, table, stored + before, piece)
    return clipped


def _append_piece(memory: WebGPUMemory, table: Ids, stored: Counts, write: Write) -> int:
    assert write.firsts is not None
    assert write.counts is not None
    layout, device = memory.layout, open_device()
    size, (_, heads, tokens, _) = layout.page_tokens, write.keys.shape
    touched = np.where(write.counts > 0, -(-(stored % size + write.counts) // size), 0)
    streams, nth = np.nonzero(np.arange(touched.max()) < touched[:, None])
    columns = stored[streams] // size + nth
    skipped = columns * size - stored[streams]  # the new tokens that come before the page
    first, end = np.maximum(-skipped, 0), np.minimum(write.counts[streams] - skipped, size)
    source = streams * tokens + write.firsts[streams] + skipped + first
    scales = np.zeros((2, heads), np.float32) if write.fp8_scales is None else write.fp8_scales
    has_centre = (columns > 0) | (write.centres is not None)
    # As `Task` in append.wgsl, but for the page.
    tasks = np.stack((streams, first, end, source, has_centre, *scales.view(np.int32)[:, streams % heads]), 1)

    given = device.upload(torch.cat((_words(layout.keys, write.keys), _words(layout.values, write.values)), -1))
    centres, clipped = device.zeros(4 * len(stored) * layout.keys.width), device.zeros(4)
    if write.centres is not None:
        device.write(centres, write.centres.tobytes())
    # A predicted centre needs the page before it to be finished.
    predicted = layout.keys.centre is not None and write.centres is None
    for turn in [nth == n for n in range(touched.max())] if predicted else [nth >= 0]:
        if predicted and (opened := turn & (first == 0) & has_centre).any():
            for slab, which, pages in memory.locate(table[streams[opened], columns[opened] - 1]):
                previous = upload_words(np.stack((pages, streams[opened][which]), 1))
                device.dispatch(pipeline("centre", layout), [slab, previous, centres], [len(which)])
        for slab, which, pages in memory.locate(table[streams[turn], columns[turn]]):
            buffers = [slab, upload_words(np.column_stack((pages, tasks[turn][which]))), given, centres, clipped]
            device.dispatch(pipeline("append", layout), buffers, [len(which)])
    return 0 if write.fp8_scales is None else int(device.download(clipped, torch.int32))


def _words(plane: Plane, x: Tensor) -> Tensor:
    return raw_bits(x if plane.codec.is_exact else x.float()).int()
