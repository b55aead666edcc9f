"""OpenAI's /v1/completions. A prompt is given whole, so it may spell the model's special tokens."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from kvfold.errors import InvalidInput
from kvfold.server import bodies
from kvfold.server.bodies import MAX_PROMPTS, Body, Count
from kvfold.server.exchange import Exchange, Json, ServedModel, finite, new_id, openai_usage
from kvfold.serving.requests import MAX_LOGPROBS, Delta, Event, Logprob, PromptScores, Request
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


class Completion(Exchange):
    BODY = _Body

    def __init__(self, body: _Body, served: ServedModel) -> None:
        super().__init__(body, served)
        if body.best_of not in (None, body.n):
            raise InvalidInput("best_of is not supported. Ask for n choices with logprobs, and pick among them.")
        self._id, self._prompts = new_id("cmpl-"), body.prompts()
        if len(self._prompts) * body.n > MAX_PROMPTS:
            raise InvalidInput(f"A request may ask for {MAX_PROMPTS} completions in all. Split it.")
        options: Json = body.options(served.sampling_defaults) | {
            "n": body.n,
            "stop": [body.stop] if isinstance(body.stop, str) else body.stop,
            "logprobs": body.logprobs,
            "echo": body.echo and body.logprobs is not None,
            "skip_special_tokens": body.skip_special_tokens,
        }
        self.requests = [Request(self._encoded(prompt), body.max_tokens, **options) for prompt in self._prompts]
        self._scores: dict[int, list[Logprob]] = {}
        self._choices: dict[int, list[Json]] = {}
        self._offsets: dict[int, int] = {}

    def heartbeat(self) -> Json:
        return self._envelope([{"index": 0, "text": "", "logprobs": None, "finish_reason": None}])

    def translate(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, PromptScores):
            self._scores[index] = event.logprobs
        if not isinstance(event, Delta):
            return
        number = index * self.body.n + event.choice
        text, logprobs = event.text, [event.logprob] if event.logprob else []
        if self.body.echo and number not in self._choices:
            prompt = self._prompts[index]
            text = (prompt if isinstance(prompt, str) else self.served.tokenizer.decode(prompt)) + text
            logprobs = self._scores.get(index, []) + logprobs
        ending = {"logprobs": self._logprobs(number, logprobs), "finish_reason": event.finish_reason}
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

    def _logprobs(self, number: int, logprobs: list[Logprob]) -> Json | None:
        if self.body.logprobs is None:
            return None
        spell, offsets = self.served.token_text, []
        for each in logprobs:
            offsets.append(offset := self._offsets.get(number, 0))
            starts_of_characters = sum(byte & 0xC0 != 0x80 for byte in self.served.token_bytes(each.token_id))
            self._offsets[number] = offset + starts_of_characters

        def top(each: Logprob, own: float) -> Json:
            """Of tokens that are spelled alike, the likelier is kept."""
            pairs = sorted({*each.top, (each.token_id, own)}, key=lambda pair: pair[1])
            return dict(reversed({spell(token_id): finite(logprob) for token_id, logprob in pairs}.items()))

        return {
            "tokens": [spell(each.token_id) for each in logprobs],
            "token_logprobs": [None if each.logprob is None else finite(each.logprob) for each in logprobs],
            "top_logprobs": [None if each.logprob is None else top(each, each.logprob) for each in logprobs],
            "text_offset": offsets,
        }
