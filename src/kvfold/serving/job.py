"""A request that the engine has taken, as its caller holds it."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue

from kvfold.errors import InvalidInput
from kvfold.serving.requests import Choice, Delta, EngineClosed, Event, Failed, Finished, PromptScores, Request, Result

# Tokens and log probabilities that nobody has read, at which a job waits for its reader. Each takes about 150 bytes.
MAX_UNREAD = 100_000


def refuse_fork(owner: int) -> None:
    if os.getpid() != owner:
        raise EngineClosed("This engine belongs to the process that this one was forked from. Make a new one here.")


class Job:
    """Its events can be read once: by `on_event`, by one loop, or by `result`. Any thread may use its methods."""

    def __init__(
        self, request: Request, on_event: Callable[[Event], object] | None, notify: Callable[["Job"], None]
    ) -> None:
        self.request = request
        self.is_cancelled = False
        self._on_event, self._notify_engine, self._owner = on_event, notify, os.getpid()
        self._is_taken = on_event is not None
        self._is_held = self._is_draining = False
        self._is_backed_up = False
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._weight = 1 + (request.logprobs or 0)
        self._wake_reader: Callable[[], object] | None = None
        self._result: Result | None = None

    @property
    def is_paused(self) -> bool:
        return self._is_held or (self._is_backed_up and not self._is_draining)

    def cancel(self) -> None:
        """It does nothing to a job that has ended."""
        self.is_cancelled = True
        self._notify_engine(self)

    def pause(self) -> None:
        """From the next step until `resume`, the job makes no tokens, and others may have its places."""
        self._is_held = True
        self._notify_engine(self)

    def resume(self) -> None:
        self._is_held = False
        self._notify_engine(self)

    def drain(self) -> None:
        """Lets it finish though nobody reads its events yet, since the engine is closing."""
        self._is_draining = True
        self._notify_engine(self)

    def result(self) -> Result:
        if self._result is None:
            choices, scores = [Choice() for _ in range(self.request.n)], None
            for event in self:
                if isinstance(event, Delta):
                    choice = choices[event.choice]
                    choice.token_ids += [] if event.token_id is None else [event.token_id]
                    choice.logprobs += [] if event.logprob is None else [event.logprob]
                    choice.text += event.text
                    choice.finish_reason, choice.stop_string = event.finish_reason, event.stop_string
                elif isinstance(event, PromptScores):
                    scores = event.logprobs
                elif isinstance(event, Finished):
                    self._result = Result(choices, event.usage, scores)
                elif isinstance(event, Failed):
                    raise event.error
        assert self._result is not None
        return self._result

    def __iter__(self) -> Iterator[Event]:
        self._take()
        try:
            while not isinstance(event := self._next(), Finished | Failed):
                yield event
        except BaseException:
            self.cancel()
            raise
        yield event

    async def __aiter__(self) -> AsyncIterator[Event]:
        self._take()
        loop, has_news = asyncio.get_running_loop(), asyncio.Event()
        self._wake_reader = lambda: loop.call_soon_threadsafe(has_news.set)
        try:
            while True:
                while self._events.empty():
                    await has_news.wait()
                    has_news.clear()
                if isinstance(event := self._next(), Finished | Failed):
                    break
                yield event
        except BaseException:
            self.cancel()
            raise
        yield event

    def emit(self, event: Event) -> None:
        """For the engine's thread."""
        if self._on_event is None:
            if self._events.qsize() * self._weight >= MAX_UNREAD and not self._is_backed_up:
                self._is_backed_up = True  # before the event, so that the reader is sure to see it
                self._notify_engine(self)
            self._events.put(event)
            if self._wake_reader is not None:
                with suppress(RuntimeError):  # its loop has closed
                    self._wake_reader()
            return
        try:
            self._on_event(event)
        except BaseException:  # such as asyncio's CancelledError, which must not end the engine's thread
            if not self.is_cancelled:
                logging.getLogger(__name__).exception("A job's on_event raised an error, so the job is cancelled.")
            self.cancel()

    def _next(self) -> Event:
        event = self._events.get()
        if self._is_backed_up and self._events.qsize() * self._weight <= MAX_UNREAD // 2:
            self._is_backed_up = False
            self._notify_engine(self)
        return event

    def _take(self) -> None:
        refuse_fork(self._owner)
        if self._is_taken:
            raise InvalidInput("This job's events have a reader already. Keep what that one gets.")
        self._is_taken = True
