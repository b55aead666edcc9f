"""A request that the engine has taken, as its caller holds it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue

from kvfold.errors import InvalidInput
from kvfold.serving.requests import Choice, Delta, Event, Failed, Finished, PromptScores, Request, Result


class Job:
    """Its events can be read once: by `on_event`, by one loop, or by `result`."""

    def __init__(self, request: Request, on_event: Callable[[Event], object] | None, wake: Callable[[], None]) -> None:
        self.request = request
        self.is_cancelled = False
        self._on_event, self._wake_engine = on_event, wake
        self._is_taken = on_event is not None
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._wake_reader: Callable[[], object] | None = None
        self._result: Result | None = None

    def cancel(self) -> None:
        """It does nothing to a job that has ended."""
        self.is_cancelled = True
        self._wake_engine()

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
            while not isinstance(event := self._events.get(), Finished | Failed):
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
                if isinstance(event := self._events.get(), Finished | Failed):
                    break
                yield event
        except BaseException:
            self.cancel()
            raise
        yield event

    def emit(self, event: Event) -> None:
        """For the engine's thread."""
        if self._on_event is None:
            self._events.put(event)
            if self._wake_reader is not None:
                with suppress(RuntimeError):  # its loop has closed
                    self._wake_reader()
            return
        try:
            self._on_event(event)
        except Exception:
            if not self.is_cancelled:
                logging.getLogger(__name__).exception("A job's on_event raised an error, so the job is cancelled.")
            self.cancel()

    def _take(self) -> None:
        if self._is_taken:
            raise InvalidInput("This job's events have a reader already. Keep what that one gets.")
        self._is_taken = True
