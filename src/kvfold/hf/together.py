"""Greedy answers to several prompts that share a cached prefix, as one batch."""

from collections.abc import Sequence
from typing import Any

import torch

from kvfold.hf.answers import GREEDY
from kvfold.hf.cache import Cache
from kvfold.runtime.feed import DOCUMENT_TOKENS


def can_be_padded(cache: Cache, prompt: list[int]) -> bool:
    """Whether padding between the cached prefix and the rest of `prompt` leaves its answer alone."""
    settings = cache._settings
    return not (
        settings.model.rope_switch is not None  # the longest row picks the frequencies
        or (settings.compressed and len(prompt) - cache.get_seq_length() >= DOCUMENT_TOKENS)  # sets off eviction
    )


def generate_together(model: Any, prompts: Sequence[list[int]], cache: Cache, max_new_tokens: int) -> list[list[int]]:
    """Each prompt's new tokens, up to its end mark. `cache` has one row, a proper prefix of every prompt."""
    shared, longest = cache.get_seq_length(), max(map(len, prompts))
    rows, masks = [], []
    for prompt in prompts:
        gap = longest - len(prompt)
        # A repetition penalty sees padding too, so it is a token that the prompt has already.
        rows.append(prompt[:shared] + prompt[:1] * gap + prompt[shared:])
        masks.append([1] * shared + [0] * gap + [1] * (len(prompt) - shared))
    ids, mask = (torch.tensor(x, device=model.device) for x in (rows, masks))
    options = GREEDY | {"max_new_tokens": max_new_tokens, "return_dict_in_generate": False}
    generated = model.generate(ids, attention_mask=mask, cache=cache, **options)[:, longest:].tolist()
    marks = model.generation_config.eos_token_id
    marks = marks if isinstance(marks, list | tuple) else [marks]
    return [row[: next((n for n, token in enumerate(row, 1) if token in marks), None)] for row in generated]
