"""OpenAI's /v1/completions. A prompt is given whole, so it may spell the model's special tokens."""

import json
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Literal

from pydantic import Field

from kvfold.errors import InvalidInput
from kvfold.server import bodies
from kvfold.server.bodies import MAX_PROMPTS, Body, Count
from kvfold.server.exchange import Exchange, Json, ServedModel, finite, new_id, openai_usage
from kvfold.serving.requests import MAX_LOGPROBS, Delta, Event, Logprob, PromptScores, Request
from kvfold.text.chats import check_fits
from kvfold.text.conversation import CHARACTERS_THAT_NAME_A_CHAT
from kvfold.text.stream import Detokenizer
from kvfold.text.tokens import check_length

_Ids = Annotated[list[Count], Field(fail_fast=True)]


class _Body(Body):
    prompt: str | _Ids | Annotated[list[str | _Ids], Field(fail_fast=True, max_length=MAX_PROMPTS)]
    max_tokens: Count = 16
    n: bodies.Choices = 1
    best_of: int | None = None
    stop: str | bodies.Stops = []
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    echo: bool = False
    suffix: Literal[""] = ""
    stream_options: bodies.StreamOptions = bodies.StreamOptions()
    add_special_tokens: bool = True
    skip_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        prompt: list[str | list[int]] = self.prompt  # type: ignore[assignment]
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else prompt  # type: ignore[list-item]

    def affinity(self) -> str:
        return bodies.affinity_of(json.dumps([self.cache_salt, self.prompts()[0][:CHARACTERS_THAT_NAME_A_CHAT]]))


class _Places:
    """Where the tokens of one choice begin in the text that is returned."""

    def __init__(self, detokenizer: Detokenizer, echoed: int) -> None:
        self._detokenizer, self._decoded, self._returned = detokenizer, echoed, echoed
        self._waiting: list[tuple[Logprob, int]] = []

    def take(self, delta: Delta, has_stops: bool) -> list[tuple[Logprob, int]]:
        """A token waits while its text may be the start of a stop string, which would never be returned."""
        if delta.logprob:
            self._waiting.append((delta.logprob, self._decoded))
            self._decoded += len(self._detokenizer.add(delta.logprob.token_id))
        self._returned += len(delta.text)
        is_final = delta.finish_reason or not has_stops
        ready = [(x, min(place, self._returned)) for x, place in self._waiting if is_final or place <= self._returned]
        del self._waiting[: len(ready)]
        return ready


class Completion(Exchange):
    BODY = _Body

    def __init__(self, body: _Body, served: ServedModel) -> None:
        super().__init__(body, served)
        if body.best_of not in (None, body.n):
            raise InvalidInput("best_of is not supported. Ask for n choices with logprobs, and pick among them.")
        self._id, self._prompts = new_id("cmpl-"), body.prompts()
        if len(self._prompts) * body.n > MAX_PROMPTS:
            raise InvalidInput(f"A request may ask for {MAX_PROMPTS} completions in all. Split it.")
        options: Json = body.options(served.sampling_defaults, served.stores_always) | {
            "n": body.n,
            "stop": [body.stop] if isinstance(body.stop, str) else body.stop,
            "logprobs": body.logprobs,
            "echo": body.echo and body.logprobs is not None,
            "skip_special_tokens": body.skip_special_tokens,
        }
        self.requests = [Request(self._encoded(prompt), body.max_tokens, **options) for prompt in self._prompts]
        self._scores: dict[int, list[Logprob]] = {}
        self._choices: dict[int, list[Json]] = {}
        self._places: dict[int, _Places] = {}
        for request in self.requests:
            check_fits(request.prompt, served.context)

    def heartbeat(self) -> Json:
        return self._envelope([{"index": 0, "text": "", "logprobs": None, "finish_reason": None}])

    def translate(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, PromptScores):
            self._scores[index] = event.logprobs
        if not isinstance(event, Delta):
            return
        number = index * self.body.n + event.choice
        text, logprobs, prompt = event.text, list[tuple[Logprob, int]](), self.requests[index].prompt
        if number not in self._choices:
            echoed, places = self._echoed(index) if self.body.echo else ("", [])
            text, logprobs = echoed + text, list(zip(self._scores.get(index, []), places, strict=False))
            if self.body.logprobs is not None:
                detokenizer = Detokenizer(self.served.tokenizer, prompt, self.body.skip_special_tokens)
                self._places[number] = _Places(detokenizer, len(echoed))
        logprobs += self._places[number].take(event, bool(self.body.stop)) if number in self._places else []
        ending = {"logprobs": self._logprobs(logprobs), "finish_reason": event.finish_reason}
        piece = {"index": number, "text": text} | ending
        self._choices.setdefault(number, []).extend([] if self.body.stream else [piece])
        if text or logprobs or event.finish_reason:
            yield self._envelope([piece])

    def closing(self) -> list[Json]:
        return [self._envelope([]) | {"usage": openai_usage(self.usage)}] * self.body.stream_options.include_usage

    def whole(self) -> Json:
        choices = []
        for _, pieces in sorted(self._choices.items()):
            columns = pieces[0]["logprobs"]
            logprobs = columns and {name: [x for each in pieces for x in each["logprobs"][name]] for name in columns}
            choices.append(pieces[-1] | {"text": "".join(piece["text"] for piece in pieces), "logprobs": logprobs})
        return self._envelope(choices) | {"usage": openai_usage(self.usage)}

    def _encoded(self, prompt: str | list[int]) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        tokenizer = self.served.tokenizer
        check_length(tokenizer, prompt, self.served.context)
        return list(tokenizer.encode(prompt, add_special_tokens=self.body.add_special_tokens, verbose=False))

    def _envelope(self, choices: list[Json]) -> Json:
        kind = "text_completion"
        return {"id": self._id, "object": kind, "created": self.created, "model": self.served.name, "choices": choices}

    def _echoed(self, index: int) -> tuple[str, list[int]]:
        """A prompt's text, and where each of its tokens begins in that."""
        prompt, tokenizer = self._prompts[index], self.served.tokenizer
        if isinstance(prompt, str) and self.body.logprobs is None:
            return prompt, []
        if isinstance(prompt, str):
            options = {"add_special_tokens": self.body.add_special_tokens, "verbose": False}
            spans = tokenizer(prompt, return_offsets_mapping=True, **options)["offset_mapping"]
            ends = accumulate((end for _, end in spans), max, initial=0)  # some spans leave a leading space out
            starts = (min(start, before) for (start, _), before in zip(spans, ends, strict=False))
            return prompt, list(accumulate(starts, max))
        detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
        texts = list(map(detokenizer.add, prompt))
        return "".join(texts) + detokenizer.flush(), list(accumulate(map(len, texts[:-1]), initial=0))

    def _logprobs(self, placed: list[tuple[Logprob, int]]) -> Json | None:
        if self.body.logprobs is None:
            return None
        spell, logprobs = self.served.token_text, [logprob for logprob, _ in placed]

        def top(each: Logprob, own: float) -> Json:
            """Of tokens that are spelled alike, the likelier is kept."""
            pairs = sorted({*each.top, (each.token_id, own)}, key=lambda pair: pair[1])
            return dict(reversed({spell(token_id): finite(logprob) for token_id, logprob in pairs}.items()))

        return {
            "tokens": [spell(each.token_id) for each in logprobs],
            "token_logprobs": [None if each.logprob is None else finite(each.logprob) for each in logprobs],
            "top_logprobs": [None if each.logprob is None else top(each, each.logprob) for each in logprobs],
            "text_offset": [place for _, place in placed],
        }
