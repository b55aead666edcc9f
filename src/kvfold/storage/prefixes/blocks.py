"""The pages of a run of tokens, for the layers of one row that hold every token."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.history import History
from kvfold.cache.pools import Pools
from kvfold.cache.segment import Segment
from kvfold.cache.spec import LEAD_TOKENS, LayerSpec
from kvfold.storage.container import Contents, require
from kvfold.storage.histories import clean_pages, describe_history, page_fill, read_geometry, zero_unused

# A multiple of the page size. Smaller blocks take more requests; larger ones more reading for a short match.
BLOCK_TOKENS = 512


def make_block(histories: list[History], start: int, length: int, clipped: int) -> tuple[Contents, int]:
    """The block that begins at `start` of `length` tokens, and where it stops. A page that it shares with the
    block before it is in both."""
    lead = next((history.spec.lead_tokens for history in histories), 0)
    stop = min(lead + (max(start - lead, 0) // BLOCK_TOKENS + 1) * BLOCK_TOKENS, length)
    contents = Contents({"layers": {}})
    for history in histories:  # all its layers at once, which takes a fraction of the calls
        for layer in history.layers:
            contents.manifest["layers"][str(layer)], clipped = describe_history(history, clipped), 0
        for part, segment, columns, tokens in _parts(history, start, stop):
            ids = segment.table.ids[:, columns]
            fill = page_fill(np.full(len(ids), tokens), segment.pool.allocator.page_tokens)[:, columns]
            pages = clean_pages(segment.pool, ids.ravel(), fill.ravel()).unflatten(0, ids.shape)
            for layer in history.layers:
                contents.add(f"layers.{layer}.{part}", pages[history.streams_of(layer)])
    return contents, stop


def blank_history(first_block: Contents, layer: int, empty: History, length: int) -> History:
    """With room for `length` tokens, which blocks then fill."""
    for part, segment, *_ in _parts(empty, 0, 1):  # before anything of the declared size is allocated
        _pages(first_block, layer, part, segment, 1)
    spec, leading = empty.spec, np.full_like(empty.held, min(length, empty.spec.lead_tokens))
    lead, body = Segment.blank(spec.precise, leading), Segment.blank(spec.body, length - leading)
    return empty._replace(lead=lead, body=body, tokens=length)


def copy_block(contents: Contents, histories: Mapping[int, History], start: int, stop: int) -> None:
    """Blocks have to come in order, as each replaces the last page of the one before."""
    for layer, history in histories.items():
        for part, segment, columns, _ in _parts(history, start, stop):
            ids, memory = segment.table.ids[:, columns], segment.pool.memory
            memory.write(ids.ravel(), _pages(contents, layer, part, segment, ids.shape[1]).to(memory.device))


def cut_block(contents: Contents, first_block: Contents, start: int, stop: int) -> None:
    """Erases the tokens from `stop` on, with their keys and values. It needs no model."""
    formats, pools = contents.manifest["setting"].partition("+")[0].split(","), Pools("torch")
    contents.manifest["tokens"] = contents.manifest["tokens"][: stop - start]
    old, contents.tensors = contents.tensors, {}
    for layer, description in contents.manifest["layers"].items():
        spec = LayerSpec.build(pools, read_geometry(description, torch.device("cpu")), (formats[0], formats[-1]))
        lead = LEAD_TOKENS if f"layers.{layer}.lead" in first_block.tensors else 0
        spans = ("lead", spec.precise, start, min(stop, lead)), ("body", spec.body, max(start - lead, 0), stop - lead)
        for part, pool, begin, end in (span for span in spans if span[2] < span[3]):
            layout, pages = pool.memory.layout, old[name := f"layers.{layer}.{part}"]
            require(pages.shape[2] == layout.page_bytes, "its pages have another layout")
            fill = page_fill(np.full(len(pages), end), layout.page_tokens)[:, begin // layout.page_tokens :]
            kept = pages[:, : fill.shape[1]].flatten(0, 1).clone()
            contents.add(name, zero_unused(layout, kept, fill.ravel()).unflatten(0, fill.shape))


def _pages(contents: Contents, layer: int, part: str, segment: Segment, count: int) -> Tensor:
    """The first `count` of each head."""
    shape = len(segment.lengths), None, segment.pool.allocator.page_bytes
    pages = contents.view(f"layers.{layer}.{part}", torch.uint8, *shape)
    require(pages.shape[1] >= count, "it has too few pages")
    return pages[:, :count].flatten(0, 1)


def _parts(history: History, start: int, stop: int) -> Iterator[tuple[str, Segment, slice, int]]:
    """Each segment that has some of the tokens, the columns of those pages, and its tokens before `stop`."""
    lead = history.spec.lead_tokens
    spans = ("lead", history.lead, start, min(stop, lead)), ("body", history.body, max(start - lead, 0), stop - lead)
    for part, segment, begin, end in spans:
        if begin < end:
            size = segment.pool.allocator.page_tokens
            yield part, segment, slice(begin // size, -(-end // size)), end
