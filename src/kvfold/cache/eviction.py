"""Decides which tokens a policy evicts."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvfold.backends.base import Job, Softmax
from kvfold.cache.history import History
from kvfold.cache.ragged import Mask, Ragged, first
from kvfold.errors import InvalidInput
from kvfold.formats import PAGE_TOKENS
from kvfold.pages import Counts
from kvfold.policies import KVzip, Policy
from kvfold.policies.selection import select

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


def last_queries(queries: Tensor, counts: Counts, wanted: int) -> tuple[Tensor, Counts]:
    """Of the first `counts[row]` in [rows, heads, tokens, width], the last `wanted`, again at the front."""
    taken = np.minimum(counts, wanted)
    starts = counts - taken
    if len(set(starts.tolist())) == 1:
        return queries[:, :, starts[0] : starts[0] + taken.max()], taken
    index = np.minimum(starts[:, None] + np.arange(taken.max()), queries.shape[2] - 1)
    return queries.take_along_dim(torch.from_numpy(index).to(queries.device)[:, None, :, None], 2), taken


def observe(history: History, policy: Policy, queries: Tensor, counts: Counts, softmax: Softmax) -> History:
    """Records the attention from the queries of the history's last `counts[row]` tokens."""
    if not counts.any():
        return history
    queries, counts = last_queries(queries, counts, policy.observed_queries)
    present = first(history.held)
    weights = queries.new_zeros(len(queries), softmax.heads, 1, present.shape[1], dtype=torch.float32)
    history.spec.body.backend.weigh(Job(queries, weights, history.spans(), counts), softmax, policy.pools_by_maximum)
    joined = policy.remember(
        torch.from_numpy(history.dense_attention()),
        weights.view(present.shape).cpu(),
        torch.from_numpy(counts.repeat(softmax.heads)[:, None]),
    )
    return history._replace(attention=Ragged.of(joined.float().numpy(), present))


def plan_eviction(
    policy: Policy, layers: Sequence[tuple[History, float]], prompted: Mask, final: bool
) -> list[Mask] | None:
    """What each history keeps, or None if all stays. The `layers`, each with its depth, compete for the slots.

    `prompted` [rows] says which rows have just read a prompt and not a generated token. Unless that
    prompt is `final`, a ratio waits for a page's worth of excess, so a short question copies nothing.
    """
    histories = [history for history, _ in layers]
    held = np.concatenate([history.held.reshape(len(prompted), -1) for history in histories], 1)
    targets = {}
    for row, (tokens, total) in enumerate(zip(histories[0].tokens.tolist(), held.sum(1).tolist(), strict=True)):
        mean = policy.budget or round(tokens * (1 - (policy.compression_ratio or 0)))
        target = max(policy.layer_tokens(mean, layers[0][1], tokens), policy.protected_tokens)
        excess = total / held.shape[1] - target
        if excess <= 0:
            continue
        if policy.budget and not prompted[row]:
            # Cutting a little deeper buys some steps with no compaction.
            targets[row] = max(target - min(PAGE_TOKENS, target // 8), policy.protected_tokens)
        elif policy.budget or (prompted[row] and (final or excess >= PAGE_TOKENS)):
            targets[row] = target
    return _select_tokens(policy, histories, targets) if targets else None


def _select_tokens(policy: Policy, histories: list[History], targets: dict[int, int]) -> list[Mask]:
    rows, width = len(histories[0].tokens), max(int(history.held.max()) for history in histories)

    def side_by_side(per_layer: list[Tensor], fill: int) -> Tensor:
        """[rows, the heads of all the layers, width]"""
        return torch.cat(
            [pad(x.cpu(), (0, width - x.shape[1]), value=fill).view(rows, -1, width) for x in per_layer], 1
        )

    scores = side_by_side([_score(policy, history) for history in histories], 0)
    positions = side_by_side([torch.from_numpy(history.dense_positions()) for history in histories], -1)
    keep = positions >= 0
    for row, target in targets.items():
        protected = (positions[row] < policy.sinks) | (
            positions[row] >= histories[0].tokens[row] - policy.recent_tokens
        )
        secured = 0 if isinstance(policy, KVzip) else int(_SECURED_SHARE * target) if policy.adaptive else target
        secured = max(secured, policy.protected_tokens)
        keep[row] = select(scores[row], keep[row], protected, secured, target * keep.shape[1])
    parts = keep.split([history.spec.geometry.heads for history in histories], 1)
    return [part.flatten(0, 1)[:, : history.held.max()].numpy() for part, history in zip(parts, histories, strict=True)]


def _score(policy: Policy, history: History) -> Tensor:
    tokens = LayerTokens(history)
    scores = policy.score(tokens)
    if not isinstance(scores, Tensor) or scores.shape != tokens.present.shape:
        raise InvalidInput(f"{type(policy).__name__}.score must return a tensor {list(tokens.present.shape)}.")
    return scores.detach().float().contiguous()
