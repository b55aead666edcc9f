"""One answer from generate(), streamed and timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from kvfold.hf.cache import Cache


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token; None if there was no other


class _Streamer(BaseStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], object]) -> None:
        self.token_ids: list[int] = []
        self.times: list[float] = []
        self.text = ""
        self._tokenizer, self._show = tokenizer, show

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:  # the prompt comes first
            self.token_ids += value.flatten().tolist()
            # A token may end in the middle of a character.
            self._advance(self._decoded().rstrip("\ufffd").rstrip())

    def end(self) -> None:
        self._advance(self._decoded().rstrip())

    def _decoded(self) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(self.token_ids, **options)).lstrip()

    def _advance(self, text: str) -> None:
        if len(text) > len(self.text):
            self._show(text[len(self.text) :])
            self.text = text


def stream_answer(
    model: Any, tokenizer: Any, prompt: list[int], cache: Cache, max_new_tokens: int, show: Callable[[str], object]
) -> Answer:
    """Greedy. `cache` holds a proper prefix of `prompt`."""
    streamer, ids = _Streamer(tokenizer, show), torch.tensor([prompt], device=model.device)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        cache=cache,
        streamer=streamer,
        max_new_tokens=max_new_tokens,
        **GREEDY,
    )
    began, first, *later = streamer.times
    return Answer(streamer.text, streamer.token_ids, first - began, len(later) / (later[-1] - first) if later else None)


# These override whatever a checkpoint's generation config asks for.
GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True, "cache_implementation": None}
