"""Reads prompts into caches, and notes the most bytes that each held on the way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvfold.cache.sequence import unpaged_bytes
from kvfold.hf.attaching.steps import replayed
from kvfold.hf.caching.cache import Cache
from kvfold.hf.caching.prefill import prefill
from kvfold.hf.caching.state import CacheState
from kvfold.policies import ReplayPolicy
from kvfold.setting import Setting
from kvfold.storage.cache_file import Rows


class Read(NamedTuple):
    cache: Cache
    peak_nbytes: int


class _Watched(CacheState):
    """Counts what lies outside pages too, and can stop before the last compaction of a prefill."""

    stops_short = False
    most_unpaged = 0

    def publish(self, new: list[Rows], undo: list[Rows] | None = None, compress: bool = True) -> None:
        if self.chunks is not None:
            new[0] = new[0]._replace(sequences=[replayed(self.model(), x) for x in new[0].sequences])
            self.most_unpaged = max(self.most_unpaged, unpaged_bytes(new[0].sequences))
            compress = compress and not (self.stops_short and self.chunks[0].is_last)
        super().publish(new, undo, compress)


def replays(setting: Setting) -> bool:
    return isinstance(setting.cache_options(None)["evict"], ReplayPolicy)


def families(settings: Sequence[Setting]) -> list[list[Setting]]:
    """Settings that differ only in the ratio of a replay share one reading of each prompt."""
    found: dict[Setting, list[Setting]] = {}
    for setting in settings:
        is_shared = setting.compression_ratio and replays(setting)
        found.setdefault(replace(setting, compression_ratio=0.5) if is_shared else setting, []).append(setting)
    return list(found.values())


def read_family(
    model: Any, tokenizer: Any, family: Sequence[Setting], prompts: Sequence[list[int]], **options: Any
) -> list[Read]:
    """A cache of the prompts, padded on the left, for each setting of one of the `families`."""
    first = Cache(model, **family[0].cache_options(tokenizer), **options)
    first.state = watched = _Watched(model, first.state.settings)
    watched.stops_short = len(family) > 1
    ids, mask = left_padded(prompts)
    prefill(model, ids, first, attention_mask=mask, progress=False)
    peak = watched.settings.pools.budget.peak + watched.most_unpaged
    if len(family) == 1:
        return [Read(first, max(peak, first.nbytes))]
    reads = []
    for setting in family:
        cache = first.fork()
        cache.state.settings = settings = replace(first.state.settings, evict=setting.cache_options(tokenizer)["evict"])
        cache.state.publish(
            [watched.rows._replace(sequences=[x._replace(settings=settings) for x in watched.rows.sequences])]
        )
        # On its own, it would hold one layer's new pages beside the old.
        reads.append(Read(cache, peak + cache.nbytes // len(settings.compressed)))
    return reads


def left_padded(rows: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    """Ids and their mask."""
    lengths = torch.tensor([len(row) for row in rows])
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side="left")
    return ids, (torch.arange(ids.shape[1]).flip(0) < lengths[:, None]).long()
