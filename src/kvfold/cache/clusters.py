"""The older part of a history under sparse attention: bundles of pages with their tokens in clusters.

Clustering loses nothing, and depends on a bundle's bytes alone. So files hold ordinary pages, and a history that is
cropped or loaded gets the clusters that it would have had.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import ClusterSpan
from kvfold.cache.segment import Segment
from kvfold.cache.spec import LayerSpec
from kvfold.formats import BUNDLE_PAGES, BUNDLE_TOKENS, PAGE_TOKENS
from kvfold.pages import Ids


class Clusters(NamedTuple):
    """Every stream has the same number of whole bundles."""

    pages: Segment
    summaries: Segment
    tokens: int  # fewer than the pages hold, between a crop and the next step

    @staticmethod
    def of_bundle(spec: LayerSpec, ids: Ids, in_place: Segment | None) -> "Clusters":
        """From the ordinary pages `ids` [streams, 16], into new ones or those. Without room, it writes nothing."""
        assert spec.summaries is not None
        pool, summary_memory = spec.body, spec.summaries.memory
        pages = in_place or Segment.blank(pool, np.full(len(ids), BUNDLE_TOKENS))
        summaries = Segment.blank(spec.summaries, np.full(len(ids), PAGE_TOKENS))
        moved = pool.memory.read(ids.ravel())
        summarised = moved.new_zeros(len(ids), summary_memory.layout.page_bytes)
        pool.backend.cluster(pool.memory, summary_memory, moved, summarised, spec.latent)
        summary_memory.write(summaries.table.ids.ravel(), summarised)
        pool.memory.write(pages.table.ids.ravel(), moved)
        return Clusters(pages, summaries, BUNDLE_TOKENS)

    @staticmethod
    def chain(parts: Sequence["Clusters"]) -> "Clusters":
        pages, summaries, tokens = zip(*parts, strict=True)
        return Clusters(Segment.chain(pages), Segment.chain(summaries), sum(tokens))

    @staticmethod
    def stack(parts: Sequence["Clusters"]) -> "Clusters":
        pages, summaries, tokens = zip(*parts, strict=True)
        return Clusters(Segment.stack(pages), Segment.stack(summaries), tokens[0])

    @property
    def bundles(self) -> int:
        return self.summaries.longest // PAGE_TOKENS

    def select(self, streams: slice) -> "Clusters":
        return Clusters(self.pages.select(streams), self.summaries.select(streams), self.tokens)

    def truncate(self, tokens: int) -> "Clusters | None":
        """It takes no new pages, so it keeps all of a bundle that it cuts."""
        bundles = np.full_like(self.pages.lengths, -(-tokens // BUNDLE_TOKENS))
        pages, summaries = self.pages.truncate(bundles * BUNDLE_TOKENS), self.summaries.truncate(bundles * PAGE_TOKENS)
        return Clusters(pages, summaries, tokens) if tokens else None

    def read_bundle(self, bundle: int) -> Tensor:
        """[streams, 16, page bytes]: its pages as they were before it was clustered."""
        pool, summary_memory = self.pages.pool, self.summaries.pool.memory
        pages = pool.memory.read(self.pages.table.ids[:, bundle * BUNDLE_PAGES :][:, :BUNDLE_PAGES].ravel())
        summaries = summary_memory.read(self.summaries.table.ids[:, bundle])
        pool.backend.uncluster(pool.memory, summary_memory, pages, summaries)
        return torch.unflatten(pages, 0, (-1, BUNDLE_PAGES))

    def restore_among(self, ids: Ids, pages: Tensor) -> None:
        """`pages` are copies of the distinct pages `ids`, on the CPU. Those that are its own become ordinary ones."""
        own, order = self.pages.table.ids.reshape(-1, self.bundles, BUNDLE_PAGES), ids.argsort()
        is_among = np.isin(own, ids)
        for bundle in np.flatnonzero(is_among.any((0, 2))).tolist():
            places = order[np.searchsorted(ids, own[:, bundle][is_among[:, bundle]], sorter=order)]
            pages.numpy()[places] = self.read_bundle(bundle).cpu().numpy()[is_among[:, bundle]]

    def restored(self, bundle: int) -> Segment:
        """The tokens that it holds of that bundle, in new, ordinary pages."""
        tokens = min(self.tokens - bundle * BUNDLE_TOKENS, BUNDLE_TOKENS)
        segment = Segment.blank(self.pages.pool, np.full_like(self.pages.lengths, tokens))
        ids = segment.table.ids
        segment.pool.memory.write(ids.ravel(), self.read_bundle(bundle)[:, : ids.shape[1]].flatten(0, 1))
        return segment

    def span(self, threshold: float, channels: Ids | None) -> ClusterSpan:
        pages, summaries = self.pages.span(None, channels), self.summaries.span(None, channels)
        return ClusterSpan(pages, summaries, threshold, np.zeros(len(pages.stops), np.float32))


class NextBundle:
    """Goes with the full pages that begin a body. Of the forks that share them, only the first clusters them."""

    def __init__(self, made: Clusters | None = None) -> None:
        self._segments: list[weakref.ref[Segment]] = []
        if made:
            self.offer(made)

    def offer(self, clusters: Clusters) -> None:
        """All the clusters up to and with this bundle. They are not kept alive."""
        self._segments = [weakref.ref(clusters.pages), weakref.ref(clusters.summaries)]

    def made(self) -> Clusters | None:
        pages, summaries = [segment() for segment in self._segments] or (None, None)
        return Clusters(pages, summaries, pages.longest) if pages and summaries else None
