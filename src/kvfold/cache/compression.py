"""Applies a cache's policies to its layers: first observe, then plan, and only then move any page."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import Softmax
from kvfold.cache.compaction import compact, rebuild
from kvfold.cache.eviction import last_queries, observe, plan_eviction
from kvfold.cache.history import History
from kvfold.cache.ragged import Mask, first
from kvfold.cache.spec import RECENT_TOKENS
from kvfold.pages import Counts
from kvfold.policies import KVzip, Policy, ThinK
from kvfold.policies.base import ALL_QUERIES


class Observation(NamedTuple):
    """A pass's queries in one layer, [rows, heads, tokens, width], with each row's real ones first."""

    queries: Tensor
    softmax: Softmax


class Change(NamedTuple):
    keep: Mask | None  # None keeps every token
    prune: bool


@dataclass(frozen=True)
class Compression:
    evict: Policy | None
    prune: ThinK | None
    layers: tuple[int, ...]  # those with no sliding window, which bounds a layer already

    @property
    def observed_queries(self) -> int:
        return max(policy.observed_queries for policy in (self.evict, self.prune) if policy is not None)

    @property
    def has_budget(self) -> bool:
        return self.evict is not None and self.evict.budget is not None

    def observe(self, history: History, seen: Observation, counts: Counts, prompted: bool, replayed: bool) -> History:
        """Lets the policies see the queries of the last `counts[row]` tokens."""
        evict, prune = self.evict, self.prune
        # Under a ratio, a window of generated queries would be stale before the next prompt is scored.
        is_wanted = evict and (prompted or evict.budget or evict.observed_queries == ALL_QUERIES)
        if evict and evict.observed_queries and is_wanted and not replayed:
            history = observe(history, evict, seen.queries, counts, seen.softmax)
        if prune and history.channels is None and counts.any():
            history = history._replace(query_energy=_query_energy(history, prune, seen.queries, counts))
        return history

    def plan(self, histories: Mapping[int, History], prompted: Mask, final: bool, may_prune: bool) -> dict[int, Change]:
        """The changes that are due. It runs the policies' own code, which may raise."""
        keeps: dict[int, Mask] = {}
        if self.evict is not None and (self.has_budget or prompted.any()):
            for group in [list(histories)] if isinstance(self.evict, KVzip) else [[layer] for layer in histories]:
                layers = [(histories[layer], self._depth(layer)) for layer in group]
                keeps.update(zip(group, plan_eviction(self.evict, layers, prompted, final) or [], strict=False))
        changes = {
            layer: Change(keeps.get(layer), may_prune and self._is_ready_to_prune(history))
            for layer, history in histories.items()
        }
        return {layer: change for layer, change in changes.items() if change.keep is not None or change.prune}

    def apply(
        self,
        history: History,
        change: Change,
        empty: Callable[[bool], History],
        exact: tuple[Tensor, Tensor] | None = None,
    ) -> History:
        """`empty(pruned)` is an empty history of the layer. Given `exact`, the history's tokens as the model
        gave them, those that stay are encoded from that."""
        if exact is None and not change.prune:
            return history if change.keep is None else compact(history, change.keep)
        keep, geometry = first(history.held) if change.keep is None else change.keep, history.spec.geometry
        if exact is None:
            keys, values = (x.view(-1, geometry.heads, *x.shape[1:]) for x in history.decode())
            exact = keys.to(geometry.key_dtype), values.to(geometry.value_dtype)
        target = empty(change.prune)
        if change.prune and self.prune and history.query_energy is not None:
            kept_keys = exact[0].flatten(0, 1)[:, : keep.shape[1]].float()
            kept_keys = kept_keys.where(torch.from_numpy(keep).to(geometry.device)[..., None], 0.0)
            energy = torch.from_numpy(history.query_energy).to(geometry.device)
            target = target._replace(channels=self.prune.channels(energy, kept_keys).int().cpu().numpy())
        return rebuild(history, keep, target, *exact)

    def _depth(self, layer: int) -> float:
        return self.layers.index(layer) / (len(self.layers) - 1) if len(self.layers) > 1 else 0.5

    def _is_ready_to_prune(self, history: History) -> bool:
        # Until then every key is a recent one, or some row has shown no query.
        return history.query_energy is not None and history.fewest > 0 and history.tokens.max() > RECENT_TOKENS


def _query_energy(history: History, prune: ThinK, queries: Tensor, counts: Counts) -> NDArray[np.float32]:
    """[streams, width]: squares summed over the last queries and their group. Earlier passes fade."""
    heads = history.spec.geometry.heads
    queries, counts = last_queries(queries, counts, prune.observed_queries)
    real = torch.from_numpy(first(counts)).to(queries.device)[:, None, :, None]
    squares = queries.float().square().where(real, 0.0)
    energy = squares.reshape(len(counts) * heads, -1, queries.shape[3]).sum(1).cpu().numpy()
    if history.query_energy is not None:
        energy += history.query_energy * (1 - counts.repeat(heads)[:, None] / prune.observed_queries)
    return energy
