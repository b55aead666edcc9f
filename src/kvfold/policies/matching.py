"""Attention matching (after Zweiger et al., arXiv 2602.16284), on KVzip's replay."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvfold.checks import whole_number
from kvfold.policies.base import Findings, HeldTokens, Replay, ReplayedLayer
from kvfold.policies.fit import References, logits_of
from kvfold.policies.kvzip import KVzip

_BLOCK_QUERIES = 128
_BLOCK_LOGITS, _BLOCK_LOGITS_OFF_CPU = 1 << 18, 1 << 24
_LEAST_WEIGHT = 1e-15  # subnormal squares would be slow
_FEWEST_QUERIES = 512
# The rehearsal takes up to a quarter of the text. Its passes are short, to stay near the positions that come next.
_REHEARSED_TOKENS, _REHEARSAL_PASS = 512, 256
# What an even share of the rehearsal's attention adds to a token's score. More favours going on with the text, and
# less favours quoting from it.
_EVEN_SHARE_BONUS = 1 / 3
# A budget also evicts with no rehearsal. This far back, a token's score is then doubled, and nearer ones gain more.
_NEAR_TOKENS = 512
# An early layer's error passes through all the others. Unweighted, SmolLM3-3B's first fifth got an eighth of the tokens
# and caused almost half of the loss. Steeper weights lose facts, which later layers look up.
_EARLY_WEIGHT, _LATE_WEIGHT = 1.6, 0.7


@dataclass(frozen=True, kw_only=True)
class AttentionMatching(KVzip):
    """Keeps what the model needs to repeat the text and to go on with it, and refits that to stand in for the rest.

    Each kept token gets a logit bias and a new value, with which its head answers a sample of those two kinds of
    queries, the reference queries, as the whole text did.
    """

    reference_queries: int = 2048  # for each KV head, at most

    refits: ClassVar[bool] = True
    least_share: ClassVar[float] = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("reference_queries", self.reference_queries, 16)

    def score(self, tokens: HeldTokens) -> Tensor:
        if self.budget:
            return tokens.attention * (1 + _NEAR_TOKENS / (tokens.positions.amax(1, True) + 1 - tokens.positions))
        # Only the text that has just been replayed has scores. What was fitted earlier stays.
        return tokens.attention.where(tokens.attention > 0, torch.inf)

    def layer_weight(self, depth: float) -> float:
        return _EARLY_WEIGHT if depth <= 0.2 else _LATE_WEIGHT if depth >= 0.8 else 1.0

    @property
    def most_queries(self) -> int:
        """The reference queries of one KV head. A budget bounds them too."""
        return min(self.reference_queries, max(self.budget // 2, _FEWEST_QUERIES) if self.budget else 2**62)

    @property
    def reserved_tokens(self) -> int:
        # A query takes about as much as a token at 4 bits, and the first ones fit where a chunk would.
        return max(self.most_queries - _FEWEST_QUERIES, 0)

    def replay(self, replay: Replay) -> dict[int, Findings]:
        """The model repeats the text, and then rehearses: it reads the end again, as if that were new and came next.

        A model that copies looks at little but the next token to copy, so only the rehearsal shows what most heads do.
        """
        length, samples, bonuses = len(replay.text), defaultdict(list), dict[int, Tensor]()
        rehearsed, copying = min(_REHEARSED_TOKENS, length // 4), self.most_queries // 4

        def sample(seen: ReplayedLayer, start: int, stop: int, tokens: int, total: int) -> None:
            count = total * stop // tokens - total * start // tokens
            samples[seen.layer].append(replay.count(_sample(seen, max(count, 1), start)))

        def score(seen: ReplayedLayer, start: int, stop: int) -> Tensor:
            sample(seen, start, stop, length, copying)
            heads = enumerate(seen.text_keys(replay.sinks, start, stop))
            return torch.stack([_attention_norms(seen, head, keys)[start - stop :] for head, keys in heads]).cpu()

        def rehearse(start: int, stop: int, seen: ReplayedLayer) -> None:
            sample(seen, start, stop, rehearsed, self.most_queries - copying)
            bonus = seen.mean_attention() * (_EVEN_SHARE_BONUS * length * (stop - start) / rehearsed)
            bonuses[seen.layer] = (bonuses.get(seen.layer, 0) + bonus).bfloat16()

        scores, size = self._repeat(replay, score), min(_REHEARSAL_PASS, self._chunk_size(replay))
        for start in range(0, rehearsed, size):
            ids = replay.text[start - rehearsed :][:size]
            replay.run(ids, partial(rehearse, start, start + len(ids)), hidden=rehearsed - start)
        return {
            layer: Findings(each, replay.count(References.join(samples.pop(layer), bonuses.pop(layer, None))))
            for layer, each in scores.items()
        }


def _sample(seen: ReplayedLayer, count: int, seed: int) -> References:
    """Up to `count` of each KV head's queries."""
    queries, keys, sinks = seen.scaled_queries, seen.own_keys, seen.sink_logits()
    (_, group, tokens, _), device = queries.shape, queries.device
    order = torch.randperm(tokens * group, generator=torch.Generator().manual_seed(seed), device="cpu")
    parts = []
    for chosen in order[:count].sort().values.split(_BLOCK_QUERIES):
        visible = keys[:, : int(chosen[-1]) // group + 1]
        places, members = (chosen // group).to(device), (chosen % group).to(device)
        sample = queries[:, members, places]
        units = sample.abs().amax(-1, True).clamp(min=1e-30) / 127
        codes = (sample / units).round().to(torch.int8)
        logits = logits_of(codes * units, visible, seen.softcap)
        logits.masked_fill_(torch.arange(visible.shape[1], device=device) > places[:, None], -torch.inf)
        parts.append(References(codes, units, logits.logsumexp(-1).logaddexp(sinks[:, members]), seen.softcap))
    return References.join(parts)


def _attention_norms(seen: ReplayedLayer, head: int, keys: Tensor) -> Tensor:
    """For each of `keys`, the root of its summed squared weights, in a softmax over them and the replay's own.

    Unlike KVzip's maximum, this favours a token that several queries or query heads need.
    """
    queries, sinks = seen.scaled_queries[head].transpose(0, 1), seen.sink_logits()[head]
    (tokens, group, _), count, sums = queries.shape, len(keys), keys.new_zeros(len(keys))
    keys = pad(torch.cat([keys, seen.own_keys[head]]), (0, 0, 0, 1))
    rows = max((_BLOCK_LOGITS if keys.is_cpu else _BLOCK_LOGITS_OFF_CPU) // len(keys), 128)
    size = min(-(-rows // group), tokens)
    is_later = torch.ones(size, size, dtype=torch.bool, device=keys.device).triu(1)[:, None]
    for start in range(0, tokens, size):
        block = queries[start : start + size].contiguous()
        logits = logits_of(block, keys[: count + start + len(block) + 1], seen.softcap)
        logits[..., count + start : -1].masked_fill_(is_later[: len(block), :, : len(block)], -torch.inf)
        logits[..., -1] = sinks
        sums += logits.softmax(2)[..., :count].clamp_(min=_LEAST_WEIGHT).square_().sum((0, 1))
    return sums.sqrt()
