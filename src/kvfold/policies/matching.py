"""Attention matching (after Zweiger et al., arXiv 2602.16284), on KVzip's replay."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from kvfold.checks import whole_number
from kvfold.policies.base import Findings, HeldTokens, Replay, ReplayedLayer
from kvfold.policies.fit import References, logits_of
from kvfold.policies.kvzip import KVzip

_BLOCK_QUERIES = 128
_FEWEST_QUERIES = 512
# A replay looks at each part of the text alike, but what comes next looks mostly at its end. This far back, a token's
# score is doubled, and nearer ones gain more.
_NEAR_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class AttentionMatching(KVzip):
    """Keeps what the model needs to repeat the text, and refits it to stand in for what is evicted.

    Each kept token gets a logit bias and a new value, with which its head answers a sample of the replay's queries,
    the reference queries, as the whole text did.
    """

    reference_queries: int = 2048  # for each KV head, at most

    refits: ClassVar[bool] = True
    least_share: ClassVar[float] = 1 / 3

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("reference_queries", self.reference_queries, 16)

    def score(self, tokens: HeldTokens) -> Tensor:
        distances = tokens.positions.amax(1, True) + 1 - tokens.positions
        scores = tokens.attention * (1 + _NEAR_TOKENS / distances)
        # Under a ratio, only the text that has just been replayed has scores. What was fitted earlier stays.
        return scores if self.budget else scores.where(scores > 0, torch.inf)

    @property
    def most_queries(self) -> int:
        """The reference queries of one KV head. A budget bounds them too."""
        return min(self.reference_queries, max(self.budget // 2, _FEWEST_QUERIES) if self.budget else 2**62)

    @property
    def reserved_tokens(self) -> int:
        # A query takes about as much as a token at 4 bits, and the first ones fit where a chunk would.
        return max(self.most_queries - _FEWEST_QUERIES, 0)

    def _examine(self, seen: ReplayedLayer, replay: Replay, start: int, stop: int) -> Findings:
        """KVzip's scores, and this chunk's share of the reference queries."""
        queries, keys, sinks = seen.scaled_queries(), seen.own_keys(), seen.sink_logits()
        (_, group, tokens, _), device = queries.shape, queries.device
        count = self.most_queries * stop // len(replay.text) - self.most_queries * start // len(replay.text)
        order = torch.randperm(tokens * group, generator=torch.Generator().manual_seed(start), device="cpu")
        parts = []
        for chosen in order[: max(count, 1)].sort().values.split(_BLOCK_QUERIES):
            visible = keys[:, : int(chosen[-1]) // group + 1]
            places, members = (chosen // group).to(device), (chosen % group).to(device)
            sample = queries[:, members, places]
            units = sample.abs().amax(-1, True).clamp(min=1e-30) / 127
            codes = (sample / units).round().to(torch.int8)
            logits = logits_of(codes * units, visible, seen.softcap)
            logits.masked_fill_(torch.arange(visible.shape[1], device=device) > places[:, None], -torch.inf)
            parts.append(References(codes, units, logits.logsumexp(-1).logaddexp(sinks[:, members]), seen.softcap))
        return super()._examine(seen, replay, start, stop)._replace(references=References.join(parts))
