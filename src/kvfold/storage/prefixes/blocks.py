"""The pages of a run of tokens, for the layers of one row that hold every token."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.history import History
from kvfold.cache.pools import Pool, Pools
from kvfold.cache.segment import Segment
from kvfold.cache.spec import LEAD_TOKENS, LayerSpec
from kvfold.pages import Ids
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
        for part, pool, ids, columns, tokens in _parts(history, start, stop):
            fill = page_fill(np.full(len(ids), tokens), pool.allocator.page_tokens)[:, columns]
            clusters = [history.clusters] if history.clusters and part == "body" else []
            pages = clean_pages(pool, ids.ravel(), fill.ravel(), clusters).unflatten(0, ids.shape)
            for layer in history.layers:
                contents.add(f"layers.{layer}.{part}", pages[history.streams_of(layer)])
    return contents, stop


def blank_history(first_block: Contents, layer: int, empty: History, length: int) -> History:
    """With room for `length` tokens, which blocks then fill."""
    for part, pool, ids, *_ in _parts(empty, 0, 1):  # before anything of the declared size is allocated
        _pages(first_block, layer, part, pool, len(ids), 1)
    spec, leading = empty.spec, np.full_like(empty.held, min(length, empty.spec.lead_tokens))
    lead, body = Segment.blank(spec.precise, leading), Segment.blank(spec.body, length - leading)
    return empty._replace(lead=lead, body=body, tokens=length)


def copy_block(contents: Contents, histories: Mapping[int, History], start: int, stop: int) -> None:
    """Blocks have to come in order, as each replaces the last page of the one before."""
    for layer, history in histories.items():
        for part, pool, ids, *_ in _parts(history, start, stop):
            pool.memory.write(ids.ravel(), _pages(contents, layer, part, pool, *ids.shape).to(pool.memory.device))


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


def _pages(contents: Contents, layer: int, part: str, pool: Pool, heads: int, count: int) -> Tensor:
    """The first `count` of each head."""
    pages = contents.view(f"layers.{layer}.{part}", torch.uint8, heads, None, pool.allocator.page_bytes)
    require(pages.shape[1] >= count, "it has too few pages")
    return pages[:, :count].flatten(0, 1)


def _parts(history: History, start: int, stop: int) -> Iterator[tuple[str, Pool, Ids, slice, int]]:
    """Each part that has some of the tokens, those pages and their columns, and the part's tokens before `stop`."""
    spec, lead = history.spec, history.spec.lead_tokens
    for part, pool, ids, begin, end in (
        ("lead", spec.precise, history.lead.table.ids, start, min(stop, lead)),
        ("body", spec.body, history.body_ids, max(start - lead, 0), stop - lead),
    ):
        if begin < end:
            columns = slice(begin // pool.allocator.page_tokens, -(-end // pool.allocator.page_tokens))
            yield part, pool, ids[:, columns], columns, end
