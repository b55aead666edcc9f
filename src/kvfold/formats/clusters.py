"""Puts the tokens of a bundle of pages in clusters of similar keys, and back. No code or scale changes.

A clustered page differs from an ordinary one in two ways. Its keys lie a cluster at a time, so that one is read with no
gaps. And its centre is still that of the page which stood in its place, and serves the keys that came from there.
"""

import torch
from torch import Tensor

from kvfold.formats.codecs import decode, encode, round_centre
from kvfold.formats.layout import BUNDLE_PAGES, BUNDLE_TOKENS, CLUSTER_TOKENS, PAGE_TOKENS, Layout, Plane
from kvfold.formats.packing import Coded, pack, raw_bits, unpack
from kvfold.formats.rotation import rotate

_ITERATIONS = 3
_TINY = 2.0**-100


def cluster(layout: Layout, pages: Tensor, summaries: Tensor, latent: bool) -> None:
    """Rearranges `pages` [bundles * 16, page bytes], and fills `summaries` [bundles, their page bytes], which are 0.

    With `latent`, the values are a part of the keys.
    """
    count, summary = len(summaries), layout.summarised()
    keys, values = (decode(x, unpack(x, pages)).reshape(count, BUNDLE_TOKENS, -1) for x in (layout.keys, layout.values))
    points = torch.cat([keys, values if latent else torch.zeros_like(values)], -1)
    members = _sorted_by_halving(points if latent else keys)
    _move_tokens(layout, pages, members)
    _transpose_keys(layout.keys, pages, into_clusters=True)

    keys, values, points = (
        x.take_along_dim(members[..., None], 1).unflatten(1, (-1, CLUSTER_TOKENS)) for x in (keys, values, points)
    )
    centre = round_centre(rotate(keys.mean((1, 2))))
    pack(summary.keys, encode(summary.keys, keys.mean(2), centre)[0], summaries)
    pack(summary.values, encode(summary.values, values.mean(2))[0], summaries)
    variances = points.var(2, correction=0)
    profile = variances.sum(1) / variances.sum((1, 2))[:, None].clamp(min=_TINY)
    for part, x in zip(summary_parts(summary, summaries), (members, variances.sum(2).sqrt(), profile), strict=True):
        part.copy_(x)


def uncluster(layout: Layout, pages: Tensor, summaries: Tensor) -> None:
    """The inverse of `cluster`, also in place."""
    _transpose_keys(layout.keys, pages, into_clusters=False)
    _move_tokens(layout, pages, summary_parts(layout.summarised(), summaries)[0].argsort(1))


def summary_parts(summary: Layout, summaries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the members [bundles, 1024], spreads [bundles, 64] and profile [bundles, key width + value width]."""
    members, spreads, profile = (summaries[:, part] for part in summary.summary_parts)
    width = summary.keys.width + summary.values.width
    return members.view(torch.int16), spreads.view(torch.float32), profile.view(torch.float32)[:, :width]


def _sorted_by_halving(points: Tensor) -> Tensor:
    """[bundles, tokens]. Each run of tokens is sorted along its main direction, and then each of its halves."""
    count, size, width = points.shape
    order = torch.arange(size, device=points.device).repeat(count, 1)
    while size > CLUSTER_TOKENS:
        runs = points.take_along_dim(order[..., None], 1).view(-1, size, width)
        runs = runs - runs.mean(1, keepdim=True)
        direction = runs.take_along_dim(runs.square().sum(2, keepdim=True).argmax(1, keepdim=True), 1).mT
        for _ in range(_ITERATIONS):
            direction = runs.mT @ (runs @ direction)
            direction = direction / direction.abs().amax(1, keepdim=True).clamp(min=_TINY)
        ranks = (runs @ direction)[..., 0].argsort(dim=1, stable=True)
        order, size = order.view(-1, size).gather(1, ranks).view(count, -1), size // 2
    return order


def _move_tokens(layout: Layout, pages: Tensor, sources: Tensor) -> None:
    """Slot i of a bundle gets its token `sources[i]`."""
    firsts = torch.arange(len(sources), device=pages.device)[:, None] * BUNDLE_PAGES * PAGE_TOKENS
    index = (sources + firsts).view(-1, PAGE_TOKENS)
    for plane in (layout.keys, layout.values):
        codes, scales, *_ = unpack(plane, pages)
        moved = None if scales is None else raw_bits(scales).flatten()[index]
        pack(plane, Coded(codes.flatten(0, 1)[index], moved), pages)


def _transpose_keys(keys: Plane, pages: Tensor, into_clusters: bool) -> None:
    """Between [rows, clusters, 16 lanes] and [clusters, rows, 16 lanes]."""
    run = CLUSTER_TOKENS * (4 if keys.codec.is_integer else keys.codec.bits // 8)
    clusters = PAGE_TOKENS // CLUSTER_TOKENS
    codes = pages[:, keys.codes].unflatten(1, (-1, clusters, run) if into_clusters else (clusters, -1, run))
    pages[:, keys.codes] = codes.transpose(1, 2).flatten(1).clone()
