"""Appends tokens to pages with the reference encoder, on any device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import Counts, Ids, Write
from kvfold.backends.memory import Memory
from kvfold.formats.codecs import encode, first_centre, next_centre, round_centre
from kvfold.formats.packing import biases_of, merge, unpack

_PAGES_AT_ONCE = 16  # for each stream


def append_tokens(memory: Memory, table: Ids, stored: Counts, write: Write) -> int:
    layout, device = memory.layout, memory.device
    size, (_, heads, tokens, _) = layout.page_tokens, write.keys.shape
    firsts = np.zeros_like(stored) if write.firsts is None else write.firsts
    counts = tokens - firsts if write.counts is None else write.counts
    touched = np.where(counts > 0, -(-(stored % size + counts) // size), 0)
    # A predicted centre needs the page before it to be finished.
    step = 1 if layout.keys.centre is not None and write.centres is None else _PAGES_AT_ONCE

    def on_device(array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(device)

    clipped = 0
    for done in range(0, int(touched.max(initial=0)), step):
        streams, nth = np.nonzero(done + np.arange(step) < touched[:, None])
        columns = stored[streams] // size + done + nth
        index = columns[:, None] * size + np.arange(size) - stored[streams, None]
        written = on_device((index >= 0) & (index < counts[streams, None]))
        source = on_device(streams[:, None] // heads), on_device(streams[:, None] % heads)
        source_tokens = on_device(np.clip(firsts[streams, None] + index, 0, tokens - 1))
        opened = on_device(index[:, :1] >= 0)
        pages = memory.read(np.where(index[:, 0] >= 0, np.int32(-1), table[streams, columns]))

        for side, (plane, given) in enumerate(((layout.keys, write.keys), (layout.values, write.values))):
            x, old = given[(*source, source_tokens)], unpack(plane, pages)
            centre = scale = None
            if old.centre is not None:
                if write.centres is not None:
                    centre = round_centre(on_device(write.centres[streams]))
                else:
                    previous = np.where(columns > 0, table[streams, columns - 1], np.int32(-1))
                    centre = next_centre(plane, unpack(plane, memory.read(previous)))
                    centre = centre.where(on_device(previous[:, None] >= 0), first_centre(x[:, 0]))
                centre = centre.where(opened, old.centre)
            if write.fp8_scales is not None:
                scale = on_device(write.fp8_scales[side, streams % heads, None])
            new, clips = encode(plane, x, centre, scale)
            merge(plane, old, new, written, pages)
            clipped += 0 if clips is None else int((clips * written).sum())
        if (biases := biases_of(layout, pages)) is not None:
            biases.masked_fill_(written, 0.0)
        memory.write(table[streams, columns], pages)
    return clipped
