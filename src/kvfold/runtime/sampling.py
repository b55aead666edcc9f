"""What a caller says about choosing tokens, and is told about them. It imports nothing heavy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

GREEDY_BELOW = 1e-5  # a temperature: dividing the logits by less could overflow


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. The defaults give what `generate(do_sample=False)` gives."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float | None = None  # as in transformers; None is the checkpoint's
    presence_penalty: float = 0.0  # these two as in OpenAI's API, over the answer
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


class Logprob(NamedTuple):
    """From the model's own distribution, before any sampling control."""

    token_id: int
    logprob: float | None  # None for a prompt's first token
    top: tuple[tuple[int, float], ...] = ()  # token ids and their log probabilities, likeliest first
