"""When a history's tokens go into clusters, under sparse attention. That depends on its length alone, given room."""

from contextlib import suppress

import numpy as np

from kvfold.cache.clusters import Clusters, NextBundle
from kvfold.cache.history import History
from kvfold.errors import OutOfPages
from kvfold.formats import BUNDLE_PAGES, BUNDLE_TOKENS, SMALL_PAGE_TOKENS

# The newest tokens draw too much attention to be summarised. They also cover all that a history keeps as recent.
_NEAR_TOKENS = 128


def readable(history: History) -> History:
    """For a step, which cannot read the bundles that a crop has cut or come too near."""
    return history.with_bundles(_bundles_at(history, history.tokens)) if history.clusters else history


def bundled(history: History, new_tokens: int = 0, made: dict[bytes, Clusters] | None = None) -> History:
    """With the bundles that are due, as far as there is room. The rest are read whole until there is.

    The last `new_tokens` are in no other history, and so are clustered where they lie. `made` remembers bundles for
    the other histories of a file.
    """
    if history.spec.summaries is None or history.body.longest < BUNDLE_TOKENS:
        return history
    with suppress(OutOfPages):
        for _ in range(_bundles_due(history, history.tokens)):
            history = _with_next_bundle(history, new_tokens, {} if made is None else made)
    has_full_pages = history.body.longest >= BUNDLE_TOKENS
    return history._replace(next_bundle=NextBundle()) if has_full_pages and not history.next_bundle else history


def tokens_until_bundle(history: History) -> int:
    bundles = _bundles_at(history, history.tokens) + 1
    return history.spec.lead_tokens + bundles * BUNDLE_TOKENS + _NEAR_TOKENS - history.tokens


def summary_bytes(history: History, tokens: int) -> int:
    """What sparse attention adds to such a history at that length."""
    pool = history.spec.summaries
    return len(history.held) * _bundles_at(history, tokens) * pool.allocator.page_bytes if pool else 0


def bundling_bytes(history: History, tokens: int) -> int:
    """The room that it takes to make the bundles which are due at that length, while the old pages live."""
    if (pool := history.spec.summaries) is None:
        return 0
    bundle = BUNDLE_PAGES * history.spec.body.allocator.page_bytes + pool.allocator.page_bytes
    return len(history.held) * _bundles_due(history, tokens) * bundle


def _bundles_at(history: History, tokens: int) -> int:
    return max(tokens - history.spec.lead_tokens - _NEAR_TOKENS, 0) // BUNDLE_TOKENS


def _bundles_due(history: History, tokens: int) -> int:
    return max(_bundles_at(history, tokens) - history.clustered // BUNDLE_TOKENS, 0)


def _with_next_bundle(history: History, new_tokens: int, made: dict[bytes, Clusters]) -> History:
    body, shared = history.body, history.next_bundle
    if (clusters := shared.made() if shared else None) is None:
        ids = body.table.ids[:, :BUNDLE_PAGES].copy()
        if (bundle := made.get(ids.tobytes())) is None:
            own = body.listing(ids, np.full(len(ids), BUNDLE_TOKENS)) if body.longest <= new_tokens else None
            bundle = made[ids.tobytes()] = Clusters.of_bundle(history.spec, ids, own)
        clusters = Clusters.chain([history.clusters, bundle]) if history.clusters else bundle
        if shared:
            shared.offer(clusters)
    body = body.keep_last(body.longest - BUNDLE_TOKENS)
    recent = history.recent.keep_last(_NEAR_TOKENS - SMALL_PAGE_TOKENS)  # spare ones could reach into the clusters
    return history._replace(clusters=clusters, body=body, recent=recent, next_bundle=None)
