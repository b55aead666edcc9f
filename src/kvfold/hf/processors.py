"""transformers' logit processors, for callers that choose tokens themselves."""

from collections.abc import Callable
from typing import Any

import transformers as hf
from torch import Tensor

# Takes the token ids so far and the next token's scores, each [1, n].
Processor = Callable[[Any, Any], Tensor]


def history_processors(config: Any, repetition_penalty: float | None) -> list[Processor]:
    """What generate() applies even when it is greedy, by the checkpoint's generation config."""
    penalty = (config.repetition_penalty or 1) if repetition_penalty is None else repetition_penalty
    processors: list[Processor] = []
    if penalty != 1:
        processors.append(hf.RepetitionPenaltyLogitsProcessor(float(penalty)))
    if config.no_repeat_ngram_size:
        processors.append(hf.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if config.bad_words_ids:
        processors.append(hf.NoBadWordsLogitsProcessor(config.bad_words_ids, config.eos_token_id))
    if config.suppress_tokens:
        processors.append(hf.SuppressTokensLogitsProcessor(config.suppress_tokens))
    return processors


def warpers(temperature: float, top_k: int, top_p: float, min_p: float) -> list[Processor]:
    """In generate()'s order. They ignore the token ids."""
    processors: list[Processor] = []
    if temperature != 1:
        processors.append(hf.TemperatureLogitsWarper(float(temperature)))
    if top_k:
        processors.append(hf.TopKLogitsWarper(top_k))
    if top_p < 1:
        processors.append(lambda ids, scores: _top_p(scores, top_p))
    if min_p:
        processors.append(hf.MinPLogitsWarper(float(min_p)))
    return processors


def _top_p(scores: Tensor, top_p: float) -> Tensor:
    """Sorting a whole vocabulary takes longer than a small model's step, so only tokens that can stay are sorted."""
    shares = scores[0].softmax(0)
    likely = (shares >= min((1 - top_p) / len(shares), float(shares.max()))).nonzero()[:, 0]
    warper: Processor = hf.TopPLogitsWarper(min(top_p / float(shares[likely].sum()), 1.0))
    return scores.new_full(scores.shape, float("-inf")).index_copy_(1, likely, warper(None, scores[:, likely]))
