"""Questions about one document, as `ask` and `batch` put them to the engine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvfold.cache.sharing import shared_tokens
from kvfold.hf.caching.stats import CacheStats
from kvfold.serving.engine import Engine
from kvfold.serving.job import Job
from kvfold.serving.requests import Delta, Failed, Finished, FinishReason, Progress, Request, Sampling
from kvfold.terminal import Trimmed
from kvfold.text.prompts import Prompts
from kvfold.text.replies import Part, Text, reply_form

Show = Callable[[str], object]


class Answer(NamedTuple):
    text: str
    reasoning: str
    new_tokens: int
    finish_reason: FinishReason  # "length" if it was cut short
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token; None if there was no other
    cache: CacheStats
    tokens_used: int  # of the context, by the prompt and the answer


class Answerer:
    """`documents` are the paths of the files that the prompts hold, by which the store lists them."""

    def __init__(self, engine: Engine, prompts: Prompts, documents: Sequence[str] = ()) -> None:
        self.prompts, self.prefix = prompts, prompts.prefix()
        self._engine, self._documents, self._form = engine, documents, reply_form(prompts.tokenizer)

    def read(self, on_progress: Callable[[int], object] = int) -> CacheStats:
        """Reads the document before any question. `on_progress` is told how many of `prefix` are done."""
        for event in self._engine.submit(self._request(self.prefix, len(self.prefix), max_new_tokens=0)):
            if isinstance(event, Progress):
                on_progress(event.read_tokens)
            elif isinstance(event, Failed):
                raise event.error
        assert isinstance(event, Finished)
        assert event.cache is not None
        return event.cache

    def submit(
        self, turns: Sequence[str], max_new_tokens: int, sampling: Sampling | None = None, is_chat: bool = False
    ) -> "Answering":
        """Returns at once. `turns` end with the question.

        A chat, whose document has been `read`, keeps its turns in memory. Other questions share only the document, so
        that none changes another's answer.
        """
        prompt = self.prompts.conversation(turns)
        fields = {"max_new_tokens": max_new_tokens, "sampling": sampling or Sampling()}
        request = self._request(prompt, shared_tokens(self.prefix, prompt[:-1]), **fields)
        request = replace(request, share_all=is_chat, store=not is_chat, **self._form.request_fields(prompt))
        return Answering(self._engine.submit(request), self._form.parser(prompt))

    def _request(self, prompt: list[int], document: int, **fields: Any) -> Request:
        return Request(
            prompt,
            boundaries=[document],
            share_all=False,
            model_inputs=self.prompts.model_inputs(len(prompt)),
            documents=self._documents,
            cache_stats=True,
            **fields,
        )


class Answering:
    """An answer that is on its way."""

    def __init__(self, job: Job, parser: Any) -> None:
        self.job, self._parser, self._began = job, parser, time.perf_counter()

    def wait(self, show: Show = len, show_reasoning: Show = len) -> Answer:
        """Shows the text as it comes. An interrupt cancels the answer."""
        texts, times = {"answer": Trimmed(show), "reasoning": Trimmed(show_reasoning)}, list[float]()
        reason: FinishReason | None = None

        def add(parts: list[Part]) -> None:
            for part in parts:
                if isinstance(part, Text):
                    texts[part.kind].add(part.text)

        try:
            for event in self.job:
                if isinstance(event, Delta):
                    times.append(time.perf_counter())
                    add(self._parser.feed(event.text, event.token_id))
                    reason = event.finish_reason
                elif isinstance(event, Failed):
                    raise event.error
        finally:
            self.job.cancel()
        assert isinstance(event, Finished)
        assert event.cache is not None
        assert reason is not None
        add(self._parser.finish())
        speed = (len(times) - 1) / (times[-1] - times[0]) if times[-1] > times[0] else None
        used = event.usage.prompt_tokens + event.usage.new_tokens
        figures = event.usage.new_tokens, reason, times[0] - self._began, speed, event.cache
        return Answer(texts["answer"].text, texts["reasoning"].text, *figures, used)
