"""One answer from generate(), streamed and timed, with the model's reasoning kept apart from it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from kvfold.hf.caching.cache import Cache
from kvfold.terminal import Trimmed
from kvfold.text.replies import Part, ReplyForm, Text, sampling_defaults

# These override whatever a checkpoint's generation config asks for.
GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True, "cache_implementation": None}

_TOKENS_THAT_OPEN_A_REPLY = 64


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token; None if there was no other
    reasoning: str = ""


class _Streamer(BaseStreamer):
    def __init__(self, tokenizer: Any, form: ReplyForm, prompt: list[int], texts: Mapping[str, Trimmed]) -> None:
        self.token_ids: list[int] = []
        self.times: list[float] = []
        self._tokenizer, self._texts, self._parsed = tokenizer, texts, 0
        self._parser, self._skips_special = form.parser(prompt, ()), form.skips_special

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:  # the prompt comes first
            self.token_ids += value.flatten().tolist()
            self._advance(self._decoded().rstrip("\ufffd"))  # a token may end in the middle of a character

    def end(self) -> None:
        self._advance(self._decoded())
        self._show(self._parser.finish())

    def _decoded(self) -> str:
        options = {"skip_special_tokens": self._skips_special, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(self.token_ids, **options))

    def _advance(self, text: str) -> None:
        if len(text) > self._parsed:
            self._show(self._parser.feed(text[self._parsed :], self.token_ids[-1]))
            self._parsed = len(text)

    def _show(self, parts: list[Part]) -> None:
        for part in parts:
            if isinstance(part, Text):
                self._texts[part.kind].add(part.text)


def stream_answer(
    model: Any,
    tokenizer: Any,
    prompt: list[int],
    cache: Cache,
    max_new_tokens: int,
    show: Callable[[str], object],
    show_reasoning: Callable[[str], object] = len,
    sampling: Mapping[str, float] = {},
) -> Answer:
    """`cache` holds a proper prefix of `prompt`.

    `sampling` has generate()'s options and a `seed`. With no temperature above 0, the answer is greedy.
    """
    answer, reasoning = Trimmed(show), Trimmed(show_reasoning)
    form = ReplyForm(tokenizer, model.config, tokenizer.decode(prompt[-_TOKENS_THAT_OPEN_A_REPLY:]))
    streamer = _Streamer(tokenizer, form, prompt, {"answer": answer, "reasoning": reasoning})
    ids = torch.tensor([prompt], device=model.device)
    if "seed" in sampling:
        torch.manual_seed(sampling["seed"])
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        cache=cache,
        streamer=streamer,
        max_new_tokens=max_new_tokens,
        **_options(model, sampling),
    )
    began, first, *later = streamer.times
    speed = len(later) / (later[-1] - first) if later else None
    return Answer(answer.text, streamer.token_ids, first - began, speed, reasoning.text)


def _options(model: Any, sampling: Mapping[str, float]) -> dict[str, Any]:
    if not sampling.get("temperature"):
        return GREEDY | {name: x for name, x in sampling.items() if name == "repetition_penalty"}
    # As on the server, what is not given is the checkpoint's choice, and not transformers' top_k of 50.
    chosen = {"top_k": 0} | sampling_defaults(model) | {name: x for name, x in sampling.items() if name != "seed"}
    return GREEDY | {"do_sample": True} | chosen
