"""Shows a policy the queries and the tokens of a sequence, and decides which tokens it evicts."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvfold.backends.base import AttentionJob
from kvfold.cache.history import History
from kvfold.cache.ragged import Mask, Ragged, first
from kvfold.cache.sequence import Observation, Pending, Sequence
from kvfold.errors import InvalidInput
from kvfold.formats import PAGE_TOKENS
from kvfold.policies import Policy
from kvfold.policies.selection import select, value_distances

_SECURED_SHARE = 0.2  # of its budget, for each head under AdaKV


class LayerTokens:
    """The `HeldTokens` of a history."""

    def __init__(self, history: History) -> None:
        self._history, self._device = history, history.spec.geometry.device

    @cached_property
    def present(self) -> Tensor:
        return torch.from_numpy(first(self._history.held)).to(self._device)

    @cached_property
    def positions(self) -> Tensor:
        return torch.from_numpy(self._history.dense_positions()).to(self._device, torch.int64)

    @cached_property
    def attention(self) -> Tensor:
        return torch.from_numpy(self._history.dense_attention()).to(self._device)

    @cached_property
    def _decoded(self) -> tuple[Tensor, Tensor]:
        return self._history.decode()

    @property
    def keys(self) -> Tensor:
        keys, values = self._decoded
        return torch.cat([values, keys], -1) if self._history.spec.latent else keys

    @property
    def values(self) -> Tensor:
        return self._decoded[1]


def remember_attention(history: History, policy: Policy, seen: Mapping[int, Observation], count: int) -> History:
    """Records the attention from the first `count` queries of each layer, which are of the history's last tokens."""
    taken, softmax = min(count, policy.observed_queries), seen[history.layers[0]].softmax
    if len(history.layers) > 1 and any(x.softmax.sinks is not None or x.softmax != softmax for x in seen.values()):
        return History.stack([remember_attention(history.of_layer(x), policy, seen, count) for x in history.layers])
    queries = torch.stack([seen[layer].queries[:, count - taken : count] for layer in history.layers])
    present = first(history.held)
    weights = queries.new_zeros(len(queries), softmax.heads, 1, present.shape[1], dtype=torch.float32)
    history.spec.body.backend.weigh(AttentionJob(queries, weights, history.spans()), softmax, policy.pools_by_maximum)
    before = torch.from_numpy(history.dense_attention())
    joined = policy.remember(before, weights.view(present.shape).cpu(), torch.full((len(present), 1), taken))
    return history.with_records(attention=Ragged.of(joined.float().numpy(), present))


def eviction_targets(sequence: Sequence, pending: Pending) -> dict[tuple[int, ...], int]:
    """Each set of layers that compete and hold too much, and the tokens that it keeps for each head.

    Unless a prompt is final, a ratio waits for a page's worth of excess, so a short question copies nothing.
    """
    policy, compressed = sequence.settings.evict, sequence.settings.compressed
    # A ratio leaves no need to evict without a fit.
    if policy is None or not (policy.budget or (pending.references if policy.refits else pending.prompted)):
        return {}
    held: dict[int, list[int]] = {}
    for history in sequence.histories:
        if not history.spec.window:
            held.update(zip(history.layers, history.held.reshape(len(history.layers), -1).tolist(), strict=True))
    tokens, protected, targets = sequence.length, policy.protected_tokens, {}
    # A ratio applies to what follows the system prompt.
    system = 0 if policy.budget else policy.system_tokens(sequence.token_ids)
    mean = policy.budget or system + round((tokens - system) * (1 - (policy.compression_ratio or 0)))
    protected = max(protected, system + policy.recent_tokens)
    for layers in [compressed] if policy.layers_compete else [(layer,) for layer in held]:
        depth = compressed.index(layers[0]) / (len(compressed) - 1) if len(compressed) > 1 else 0.5
        target = max(policy.layer_tokens(mean, depth, tokens), protected)
        counts = [count for layer in layers for count in held[layer]]
        if policy.refits and not policy.budget:
            target = max(target, _least_for_a_fit(sequence, policy, protected))
        if (excess := sum(counts) / len(counts) - target) <= 0:
            continue
        if policy.budget and (not pending.prompted or pending.references):
            # Cutting a little deeper buys some steps with no compaction, which would have no fit.
            targets[layers] = max(target - min(PAGE_TOKENS, target // 8), protected)
        elif policy.budget or pending.is_final or excess >= PAGE_TOKENS:
            targets[layers] = target
    return targets


def unjudged_tokens(sequence: Sequence) -> int:
    """How many of its last tokens have met no eviction or, under a budget, have no score."""
    counts = []
    for history in sequence.histories:
        if not history.spec.window:
            record = history.records.attention if sequence.settings.has_budget else history.records.positions
            counts.append(int((history.held - (0 if record is None else record.lengths)).min()))
    return min(counts, default=0)


def _least_for_a_fit(sequence: Sequence, policy: Policy, protected: int) -> int:
    """What is protected or was fitted stays, and the new text needs tokens of its own to be fitted to."""
    records = [x.records.positions.lengths for x in sequence.histories if x.records.positions is not None]
    return (math.ceil(np.concatenate(records).mean()) if records else protected) + 2 * policy.recent_tokens


def select_tokens(
    policy: Policy, layers: list[History], target: int, sinks: int, bonuses: list[Tensor | None]
) -> list[Mask]:
    """What each of the competing layers keeps, once its bonuses are added to its scores. The first `sinks` stay."""
    width = max(int(history.held.max()) for history in layers)

    def side_by_side(per_layer: list[Tensor], fill: int) -> Tensor:
        return torch.cat([pad(x.cpu(), (0, width - x.shape[1]), value=fill) for x in per_layer])

    weights = (policy.layer_weight(index / max(len(layers) - 1, 1)) for index in range(len(layers)))
    scores = side_by_side([_score(policy, x, b) * w for x, b, w in zip(layers, bonuses, weights, strict=True)], 0)
    positions = side_by_side([torch.from_numpy(history.dense_positions()) for history in layers], -1)
    protected = (positions < sinks) | (positions >= layers[0].tokens - policy.recent_tokens)
    # What was fitted under a ratio stays, and the rest share what is left.
    settled = (scores == torch.inf) & (positions >= 0) & (policy.refits and not policy.budget)
    total = max(target * len(scores) - int(settled.sum()), 0)
    mean, least = total // len(scores), int((protected & ~settled & (positions >= 0)).sum(1).max())
    if policy.layers_compete:
        secured = least + int(policy.least_share * max(mean - least, 0))
    else:
        secured = max(int(_SECURED_SHARE * mean) if policy.adaptive else mean, least)
    keep = select(scores, (positions >= 0) & ~settled, protected, secured, total) | settled
    parts = keep.split([history.spec.geometry.heads for history in layers])
    return [part[:, : history.held.max()].numpy() for part, history in zip(parts, layers, strict=True)]


def _score(policy: Policy, history: History, bonuses: Tensor | None) -> Tensor:
    tokens = LayerTokens(history)
    scores = policy.score(tokens)
    if not isinstance(scores, Tensor) or scores.shape != tokens.present.shape:
        raise InvalidInput(f"{type(policy).__name__}.score must return a tensor {list(tokens.present.shape)}.")
    scores = scores.detach().float().contiguous()
    if bonuses is None:
        return scores
    with torch.autocast(scores.device.type, enabled=False):
        return (scores + bonuses.to(scores.device)) * value_distances(tokens.values, tokens.present)
