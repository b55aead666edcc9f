"""The engine's jobs for one HTTP request, and their events on the way from its thread to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kvfold.server.log import Record
from kvfold.server.metrics import Metrics
from kvfold.server.problems import Problem
from kvfold.serving.requests import Delta, Event, Failed, Finished, Request, Started, Usage

# What a response may have in memory at once: each token counts, and so does each likely token that is listed with it.
MAX_HELD_ENTRIES = 300_000
MAX_UNREAD_EVENTS = 256


class Work:
    def __init__(self, engine: Any, metrics: Metrics, record: Record | None) -> None:
        """Work with no `record` is the server's own, and is not timed."""
        self.held_entries = 0
        self._engine, self._metrics, self._record, self._loop = engine, metrics, record, asyncio.get_running_loop()
        self._jobs: list[Any] = []
        self._events: deque[tuple[int, Event]] = deque()
        self._token_times: dict[tuple[int, int], float] = {}
        self._news = asyncio.Event()
        self._unfinished = 0
        self._is_streamed = self._is_cancelled = self._has_failed = self._is_waking = self._is_paused = False

    @property
    def is_over(self) -> bool:
        return self._has_failed or not self._unfinished

    def submit(self, requests: Sequence[Request], is_streamed: bool) -> None:
        self._unfinished, self._is_streamed = len(requests), is_streamed
        self.held_entries = sum(len(x.prompt) * x.n * (1 + (x.logprobs or 0)) for x in requests if x.echo)
        if self.held_entries > MAX_HELD_ENTRIES:
            raise _too_much("Send fewer or shorter prompts, or lower n or logprobs.")
        for index, request in enumerate(requests):
            if not self._is_cancelled:
                self._jobs.append(self._engine.submit(request, partial(self._on_event, index), group=self))
        if self._is_cancelled:  # the client left while this thread was busy
            self.cancel()

    def cancel(self) -> None:
        self._is_cancelled = True
        while self._jobs:
            with suppress(IndexError):
                self._jobs.pop().cancel()

    async def wait(self, timeout: float | None) -> None:
        """Until there is news. The jobs go on, if they were paused."""
        if self._is_paused and not self._events:
            self._is_paused = False
            for job in self._jobs.copy():
                job.resume()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._news.wait()
        self._news.clear()
        self._is_waking = False

    def events(self) -> Iterator[tuple[int, Event]]:
        """Those that have come so far."""
        for _ in range(len(self._events)):
            index, event = self._events.popleft()
            if isinstance(event, Failed):
                raise event.error
            yield index, event

    def _on_event(self, index: int, event: Event) -> None:
        if self._has_failed:
            return
        if self._record:
            self._count(self._record, index, event)
        if isinstance(event, Delta) and not self._is_streamed:
            self.held_entries += 1 + (len(event.logprob.top) if event.logprob else 0)
            if self.held_entries > MAX_HELD_ENTRIES:
                event = Failed(_too_much("Ask for a stream, or for less."))
        if self._is_streamed and len(self._events) >= MAX_UNREAD_EVENTS:
            for job in self._jobs.copy():
                job.pause()
            self._is_paused = True
        self._events.append((index, event))
        self._unfinished -= isinstance(event, Finished)
        self._has_failed = isinstance(event, Failed)
        # Each waking takes the interpreter from the engine, so a whole response gets only one.
        if self.is_over or (self._is_streamed and not self._is_waking):
            self._is_waking = True
            with suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(self._news.set)

    def _count(self, record: Record, index: int, event: Event) -> None:
        now = time.monotonic()
        prompt, reused, new = record.usage or Usage(0, 0)
        if isinstance(event, Started):
            record.usage = Usage(prompt + event.usage.prompt_tokens, reused + event.usage.reused_tokens, new)
        elif isinstance(event, Delta):
            record.usage = Usage(prompt, reused, new + (event.token_id is not None))
            record.first_token_seconds = record.first_token_seconds or now - record.arrived
            if (before := self._token_times.get((index, event.choice))) is not None:
                self._metrics.between_tokens.observe(now - before)
            elif event.choice == 0:
                self._metrics.first_token.observe(now - record.arrived)
            self._token_times[index, event.choice] = now
        elif isinstance(event, Finished):
            self._metrics.whole_request.observe(now - record.arrived)


def _too_much(advice: str) -> Problem:
    limit = f"{MAX_HELD_ENTRIES:,} tokens and top log probabilities"
    return Problem(413, f"A response may hold {limit} at once, and this one needs more. {advice}", "response_too_large")
