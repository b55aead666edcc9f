"""Chooses tokens from logits."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvfold.errors import InvalidInput
from kvfold.hf.processors import history_processors, warpers
from kvfold.serving.grammar import Grammar
from kvfold.serving.requests import GREEDY_BELOW, Logprob, Request

_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that one seed's second choice is not the next seed's first


def likeliest(logits: Tensor) -> list[int | None]:
    """For each row; None if its logits are not numbers."""
    # NumPy's is vectorised, and several times as fast as PyTorch's on a CPU. Both stop at a NaN.
    best = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
    is_finite = logits.gather(1, best[:, None])[:, 0].isfinite()
    return [token if is_good else None for token, is_good in zip(best.tolist(), is_finite.tolist(), strict=True)]


def logprobs_of(logits: Tensor, tokens: list[int], top: int) -> list[Logprob]:
    """Row `i` of the logits is the one that predicts `tokens[i]`."""
    scores = logits.log_softmax(1)
    own = scores.gather(1, torch.tensor(tokens, device=scores.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in scores.topk(min(top, scores.shape[1])))
    tops = (tuple(zip(*row, strict=True)) for row in zip(ids, values, strict=True))
    return list(map(Logprob, tokens, own, tops))


class Sampler:
    """For one choice. Its random numbers are its own, so other requests cannot change its answer."""

    def __init__(
        self, request: Request, choice: int, config: Any, end_tokens: Collection[int], grammar: Grammar | None
    ) -> None:
        self.tokens: list[int] = []
        self.grammar = grammar
        self._request, self._end_tokens = request, list(end_tokens)
        self._min_tokens = 0 if grammar else request.min_new_tokens
        sampling = request.sampling
        self._processors = history_processors(config, sampling.repetition_penalty)
        self._is_greedy = sampling.temperature < GREEDY_BELOW
        self._warpers = (
            [] if self._is_greedy else warpers(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        )
        self._generator = torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed((sampling.seed + choice * _SEED_STRIDE) % 2**64)
        self._has_penalties = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._is_plain = self._is_greedy and not (
            self._processors or self._has_penalties or sampling.logit_bias or grammar
        )

    def choose(self, logits: Tensor, row: int, best: int) -> int:
        """`best` is the row's likeliest token, which was found for the whole step at once."""
        if not self._is_plain or len(self.tokens) < self._min_tokens:
            scores = self._adjusted(logits[row : row + 1].to("cpu", copy=True))
            best = int(scores.numpy().argmax())
            if not scores[0, best].isfinite():
                raise InvalidInput("The request's biases, penalties and grammar leave no token to choose. Loosen them.")
            best = best if self._is_greedy else self._draw(scores)
            if self.grammar:
                self.grammar.accept(best)
        self.tokens.append(best)
        return best

    def _adjusted(self, scores: Tensor) -> Tensor:
        sampling = self._request.sampling
        if sampling.logit_bias:
            scores[0, list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()), dtype=scores.dtype)
        if self._processors:
            ids = torch.from_numpy(np.concatenate([self._request.prompt, np.array(self.tokens, np.int64)]))[None]
            for processor in self._processors:
                scores = processor(ids, scores)
        if self._has_penalties and self.tokens:
            seen, counts = torch.tensor(self.tokens).unique(return_counts=True)
            scores[0, seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if len(self.tokens) < self._min_tokens:
            scores[0, self._end_tokens] = float("-inf")
        if self.grammar:
            self.grammar.mask(scores[0])
        return scores

    def _draw(self, scores: Tensor) -> int:
        for warper in self._warpers:
            scores = warper(None, scores)
        shares = scores.softmax(1)
        if self._request.sampling.seed is not None:
            # As generate() draws. Rounding in the logits hardly ever changes this, but it is slower.
            return int(torch.multinomial(shares, 1, generator=self._generator))
        sums = shares[0].cumsum(0, dtype=torch.float64)
        point = torch.rand((), dtype=torch.float64, generator=self._generator) * sums[-1]
        return int(torch.searchsorted(sums, point, right=True))
