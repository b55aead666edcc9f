"""Where the reading of a prompt stops, so that later prompts can go on from there."""

from collections.abc import Collection

import numpy as np

from kvfold.cache.settings import Settings
from kvfold.formats import PAGE_TOKENS
from kvfold.runtime.feed import DOCUMENT_TOKENS

_ROUND_TOKENS = 512
_FEWEST, _MOST, _MOST_BYTES = 4, 64, 1 << 30  # checkpoints of one conversation
_WINDOW_TOKEN_BYTES = 2048  # in one layer of a usual model


def checkpoint_count(settings: Settings, max_bytes: int | None) -> int:
    """How many one conversation may have."""
    size = settings.snapshots.row_bytes + sum(settings.model.windows.values()) * _WINDOW_TOKEN_BYTES
    budget = _MOST_BYTES if max_bytes is None else min(_MOST_BYTES, max_bytes // 4)
    return min(max(budget // max(size, 1), _FEWEST), _MOST)


def thinned(lengths: Collection[int], count: int) -> list[int]:
    """The first, the last two, and others that lie further apart the further back they are."""
    kept = sorted(lengths)
    if len(kept) > 4 * _MOST:
        kept = kept[: -_MOST : len(kept) // (2 * _MOST)] + kept[-_MOST:]
    while len(kept) > count:
        at = np.array(kept)
        del kept[1 + int(((at[2:-1] - at[:-3]) / (at[-1] - at[:-3])).argmin())]
    return kept


def checkpoints(length: int, messages: Collection[int], reused: int, known: int, shortest: int, count: int) -> set[int]:
    """For a cache that cannot go back. `known` is where the prompt leaves all earlier ones."""
    likely = known, (length - PAGE_TOKENS) // _ROUND_TOKENS * _ROUND_TOKENS
    ends = thinned({x for x in messages if max(reused + 1, shortest) <= x <= length}, max(count - 2, _FEWEST - 1))
    return {*ends, *(x for x in likely if max(reused + PAGE_TOKENS, shortest) <= x < length)}


def documents(ends: Collection[int], reused: int) -> set[int]:
    """Of a prompt's `ends`, those up to which a policy that replays compresses it. Less than that is a question."""
    chosen = [reused]
    for end in sorted(ends):
        if end - chosen[-1] >= DOCUMENT_TOKENS:
            chosen.append(end)
    return set(chosen) - {0} or {max(ends)}
