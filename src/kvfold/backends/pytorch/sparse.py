"""Sparse attention in plain PyTorch, which defines what is read.

A cluster's logits have a mean m, from its mean key, and a standard deviation d, from its spread and the bundle's
profile. Its mass is estimated as 16 exp(m + min(d^2 / 2, 2d)). Its risk is 0.4 d times that mass's share of a row's
attention, since a summary is exact where d is 0. Each 32 rows read the clusters whose root mean square risk reaches
the threshold divided by the number of clusters. Every other cluster counts as one token, with its mean key and value.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import ClusterSpan, Softmax
from kvfold.backends.pytorch.logits import Block, Queries, decoded_block, logits_of
from kvfold.formats.clusters import summary_parts, uncluster
from kvfold.formats.layout import BUNDLE_PAGES, BUNDLE_TOKENS, CLUSTER_TOKENS, PAGE_TOKENS

ROWS_TOGETHER = 32
# The directions in which a query looks have more variance than a profile of single channels shows.
_SPREAD_GAIN = 1.3
# The estimate leans high so that nothing is missed. An unread cluster gets this part of its excess over the mean key.
_UNREAD_GAIN = 0.5
_RISK_GAIN = 0.4  # a typical d is 2.5, so that a threshold is about a share of an average cluster's attention


def cluster_logits(
    span: ClusterSpan, queries: Queries, softmax: Softmax, elsewhere: Tensor, share_of_rows: float
) -> Iterator[tuple[Tensor, Block]]:
    """Blocks and their logits, which together stand for the clusters. `elsewhere` is each row's log mass on the rest.

    It adds what these queries skip to the span's count, weighted by their `share_of_rows`.
    """
    streams, bundles = len(span.skipped), int(span.summaries.stops[0]) // PAGE_TOKENS
    layout, summary = span.pages.memory.layout, span.summaries.memory.layout
    summaries = span.summaries.memory.read(span.summaries.table[:, :bundles].ravel()).unflatten(0, (streams, bundles))
    members, spreads, profile = (x.unflatten(0, (streams, -1)) for x in summary_parts(summary, summaries.flatten(0, 1)))
    means = decoded_block(span.summaries, summaries.flatten(0, 1), np.zeros((streams, bundles * PAGE_TOKENS), np.int64))
    logits = logits_of(queries, means, softmax) + math.log(CLUSTER_TOKENS)

    latent, plain = queries.vectors.tensor_split([layout.values.width * softmax.latent], -1)
    plain = plain if means.channels is None else plain.take_along_dim(means.channels[:, None, None], -1)
    squares = torch.cat([plain, latent], -1).square()
    gains = (_SPREAD_GAIN * squares @ profile[:, None, :, : squares.shape[-1]].mT).sqrt()
    deviations = (gains[..., None] * spreads[:, None, None]).flatten(-2)
    excess = torch.minimum(deviations.square() / 2, 2 * deviations)
    total = (logits + excess).logsumexp(-1, keepdim=True).logaddexp(elsewhere)
    is_read = _chosen(_RISK_GAIN * deviations * (logits + excess - total).exp(), span.threshold / logits.shape[-1])
    unread = (~is_read).float().mean((1, 2)).sum(-1).cpu().numpy()
    span.skipped[:] += unread * CLUSTER_TOKENS * share_of_rows

    yield (logits + _UNREAD_GAIN * excess).masked_fill(is_read, -torch.inf), means
    for bundle, wanted in enumerate(is_read.split(PAGE_TOKENS, -1)):
        if wanted.any():
            pages = span.pages.memory.read(span.pages.table[:, bundle * BUNDLE_PAGES :][:, :BUNDLE_PAGES].ravel())
            uncluster(layout, pages, summaries[:, bundle])
            block = decoded_block(span.pages, pages, np.zeros((streams, BUNDLE_TOKENS), np.int64))
            clusters = members[:, bundle].argsort(1) // CLUSTER_TOKENS
            is_unread = ~wanted.take_along_dim(clusters[:, None, None], -1)
            yield logits_of(queries, block, softmax).masked_fill(is_unread, -torch.inf), block


def _chosen(risks: Tensor, bar: float) -> Tensor:
    """Both are [streams, group, queries, clusters]. Rows are counted query by query, and what is NaN is read."""
    rows = risks.transpose(1, 2).flatten(1, 2)
    chosen = [~(x.square().mean(1, keepdim=True).sqrt() < bar).expand_as(x) for x in rows.split(ROWS_TOGETHER, 1)]
    return torch.unflatten(torch.cat(chosen, 1), 1, (risks.shape[2], -1)).transpose(1, 2)
