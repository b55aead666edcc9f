"""Chooses tokens from logits, with the controls of transformers' generate() and in its order."""

import math
from array import array
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.errors import InvalidInput
from kvfold.runtime.sampling import GREEDY_BELOW, Logprob, Sampling

_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that one seed's second choice is not the next seed's first


def likeliest(logits: Tensor) -> list[int | None]:
    """For each row; None if its logits are not numbers."""
    if logits.is_cpu:  # NumPy's is vectorised, and several times as fast as PyTorch's. Both stop at a NaN.
        best = (scores := logits.numpy()).argmax(1)
        tokens, values = best.tolist(), scores[np.arange(len(best)), best].tolist()
    else:
        values, tokens = (x.tolist() for x in logits.max(1))
    return [token if math.isfinite(value) else None for token, value in zip(tokens, values, strict=True)]


def logprobs_of(logits: Tensor, tokens: list[int], top: int) -> list[Logprob]:
    """Row `i` of the logits is the one that predicts `tokens[i]`."""
    scores = logits.log_softmax(1)
    own = scores.gather(1, torch.tensor(tokens, device=scores.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in scores.topk(min(top, scores.shape[1])))
    tops = (tuple(zip(*row, strict=True)) for row in zip(ids, values, strict=True))
    return list(map(Logprob, tokens, own, tops))


class Sampler:
    """For one choice of a request. Its random numbers are its own, so other requests cannot change its answer.

    `config` is the checkpoint's generation config. `mask` sets the scores of forbidden tokens to minus infinity.
    """

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        choice: int,
        config: Any,
        end_tokens: Collection[int] = (),
        min_tokens: int = 0,
        mask: Callable[[Tensor], object] | None = None,
    ) -> None:
        self.tokens = array("q")
        self._sampling, self._prompt, self._mask = sampling, prompt, mask
        self._end_tokens, self._min_tokens = list(end_tokens), 0 if mask else min_tokens
        given = sampling.repetition_penalty
        self._penalty = float((config.repetition_penalty or 1) if given is None else given)
        self._unrepeated = config.no_repeat_ngram_size or 0
        ends = np.ravel(config.eos_token_id).tolist()
        words = [list(x) for x in config.bad_words_ids or () if len(x) > 1 or x[0] not in ends]
        self._banned = [*words, *([token] for token in config.suppress_tokens or ())]
        self._reads_history = bool(self._penalty != 1 or self._unrepeated or self._banned)
        self._has_penalties = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._generator = None if sampling.temperature < GREEDY_BELOW else _generator(sampling.seed, choice)
        self._is_plain = not (
            self._generator or self._reads_history or self._has_penalties or sampling.logit_bias or mask
        )

    def choose(self, logits: Tensor, row: int, best: int) -> int:
        """`best` is the row's likeliest token, which was found for the whole step at once.

        The caller adds the token that it settles on to `tokens`.
        """
        if self._is_plain and len(self.tokens) >= self._min_tokens:
            return best
        scores = logits[row].to("cpu", copy=True)
        self._adjust(scores)
        best = int(scores.numpy().argmax())
        if not math.isfinite(scores[best]):
            raise InvalidInput("The request's biases, penalties and grammar leave no token to choose. Loosen them.")
        return best if self._generator is None else self._draw(narrowed(scores, self._sampling).softmax(0))

    def _adjust(self, scores: Tensor) -> None:
        sampling, values = self._sampling, scores.numpy()
        if sampling.logit_bias:
            values[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
        if self._reads_history:
            ids = np.concatenate([self._prompt, self.tokens])
            if self._penalty != 1:
                seen = values[ids]
                values[ids] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)
            values[[token for token in self._ruled_out(ids) if token < len(values)]] = -np.inf
        if self._has_penalties and self.tokens:
            made, counts = np.unique(self.tokens, return_counts=True)
            values[made] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if len(self.tokens) < self._min_tokens:
            values[self._end_tokens] = -np.inf
        if self._mask:
            self._mask(scores)

    def _ruled_out(self, ids: NDArray[np.int64]) -> list[int]:
        tokens = [word[-1] for word in self._banned if ids[len(ids) + 1 - len(word) :].tolist() == word[:-1]]
        if 0 < (size := self._unrepeated) <= len(ids):
            runs = np.lib.stride_tricks.sliding_window_view(ids, size)
            tokens += runs[(runs[:, :-1] == ids[len(ids) + 1 - size :]).all(1), -1].tolist()
        return tokens

    def _draw(self, shares: Tensor) -> int:
        if self._sampling.seed is not None:
            # As generate() draws. Rounding in the logits hardly ever changes this, but it is slower.
            return int(torch.multinomial(shares[None], 1, generator=self._generator))
        sums = shares.cumsum(0, dtype=torch.float64)
        point = torch.rand((), dtype=torch.float64, generator=self._generator) * sums[-1]
        return int(torch.searchsorted(sums, point, right=True))


def narrowed(scores: Tensor, sampling: Sampling) -> Tensor:
    """The scores at the temperature, with minus infinity for each token that may not be drawn."""
    scores = scores / sampling.temperature
    if 0 < sampling.top_k < len(scores):
        scores[scores < scores.topk(sampling.top_k).values[-1]] = -math.inf
    if sampling.top_p < 1:
        # Sorting a whole vocabulary takes longer than a small model's step, so only tokens that can stay are sorted.
        shares = scores.softmax(0)
        likely = (shares >= min((1 - sampling.top_p) / len(shares), float(shares.max()))).nonzero()[:, 0]
        falling, order = shares[likely].sort(descending=True, stable=True)
        kept = likely[order[: 1 + int((falling.cumsum(0)[:-1] < sampling.top_p).sum())]]
        scores = torch.full_like(scores, -math.inf).index_copy_(0, kept, scores[kept])
    if sampling.min_p:
        shares = scores.softmax(0)
        scores[shares < sampling.min_p * shares.max()] = -math.inf
    return scores


def _generator(seed: int | None, choice: int) -> torch.Generator:
    generator = torch.Generator()
    if seed is None:
        generator.seed()
        return generator
    return generator.manual_seed((seed + choice * _SEED_STRIDE) % 2**64)
