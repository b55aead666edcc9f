"""Answers a request's body with a response's bytes, on one engine. It knows nothing of sockets."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from prometheus_client.core import Metric
from pydantic_core import from_json

from kvfold.server.chat_completions import ChatCompletion
from kvfold.server.chats import ChatFormat
from kvfold.server.completions import Completion
from kvfold.server.exchange import Exchange, Json, ServedModel
from kvfold.server.messages import AnthropicMessage, TokenCount
from kvfold.server.metrics import Metrics
from kvfold.server.problems import Problem, problem_of
from kvfold.server.responses import Response
from kvfold.serving.requests import Delta, Event, Failed, Finished
from kvfold.text.replies import sampling_defaults

PROTOCOLS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Response,
    "/v1/messages": AnthropicMessage,
    "/v1/messages/count_tokens": TokenCount,
}
HEARTBEAT_SECONDS = 5.0
EVENT_STREAM = "text/event-stream"


class Head(NamedTuple):
    status: int
    media_type: str = "application/json"


Output = AsyncGenerator[Head | bytes, None]  # a head, and then the body in pieces


class Answerer(Protocol):
    """What stands behind the app: a `Service`, or replicas of one."""

    name: str
    context: int | None

    def answer(self, path: str, body: bytes) -> Output:
        """Closing the output early cancels the work."""

    async def metrics(self) -> list[Metric]: ...

    def close(self, timeout: float | None = None) -> None: ...


class Service:
    def __init__(self, engine: Any, model: Any, tokenizer: Any, name: str, **chat_options: Any) -> None:
        """`chat_options` are those of `ChatFormat`."""
        self.engine, self.name = engine, name
        self.context: int | None = engine.context_length
        chats = ChatFormat(tokenizer, model.config, self.context, **chat_options)
        self._served = ServedModel(name, tokenizer, self.context, chats, sampling_defaults(model))
        self._metrics = Metrics(engine.stats)
        # Tokenising and compiling a schema must not hold up other clients' streams.
        self._threads = ThreadPoolExecutor(4, "kvfold-http")

    async def answer(self, path: str, body: bytes) -> Output:
        work, in_thread = (
            _Work(self.engine, self._metrics),
            partial(asyncio.get_running_loop().run_in_executor, self._threads),
        )
        is_streaming = False
        try:
            exchange = await in_thread(self._begin, path, body, work)
            if not exchange.body.stream:
                while not work.is_over:
                    await work.wait(None)
                whole = await in_thread(_whole, exchange, work)
                yield Head(200)
                yield whole
                return
            await work.wait(HEARTBEAT_SECONDS)  # so that a request that fails at once gets its own status
            events = work.events()
            if (first := next(events, None)) is not None:
                exchange.take(*first)
            is_streaming, said = True, exchange.opening()
            yield Head(200, EVENT_STREAM)
            spoke_at = time.monotonic()
            while True:
                is_over = work.is_over
                for index, event in work.events():
                    said += exchange.take(index, event)
                if is_over:
                    break
                if said or time.monotonic() - spoke_at >= HEARTBEAT_SECONDS:
                    yield stream_bytes(type(exchange), said or [exchange.heartbeat()])
                    said, spoke_at = [], time.monotonic()
                await work.wait(HEARTBEAT_SECONDS)
            yield stream_bytes(type(exchange), said + exchange.closing()) + (
                b"" if exchange.NAMES_EVENTS else b"data: [DONE]\n\n"
            )
        except Exception as error:
            problem = problem_of(error)
            if is_streaming:
                yield stream_bytes(type(exchange), [*said, exchange.failure(problem, path)])
            else:
                yield Head(problem.status)
                yield encoded(problem.body(path))
        finally:
            work.cancel()

    async def metrics(self) -> list[Metric]:
        return list(self._metrics.collect())

    def close(self, timeout: float | None = None) -> None:
        self.engine.close(timeout)

    def _begin(self, path: str, body: bytes, work: "_Work") -> Exchange:
        exchange = PROTOCOLS[path](parsed(path, body), self._served)
        work.submit(exchange)
        return exchange


class _Work:
    """The jobs of one exchange, and their events on the way from the engine's thread to the event loop."""

    def __init__(self, engine: Any, metrics: Metrics) -> None:
        self._engine, self._metrics, self._loop = engine, metrics, asyncio.get_running_loop()
        self._arrived = time.monotonic()
        self._jobs: list[Any] = []
        self._events: deque[tuple[int, Event]] = deque()
        self._token_times: dict[tuple[int, int], float] = {}
        self._news = asyncio.Event()
        self._unfinished = 0
        self._is_streamed = self._is_cancelled = self._has_failed = self._is_waking = False

    @property
    def is_over(self) -> bool:
        return self._has_failed or not self._unfinished

    def submit(self, exchange: Exchange) -> None:
        self._unfinished, self._is_streamed = len(exchange.requests), exchange.body.stream
        for index, request in enumerate(exchange.requests):
            if not self._is_cancelled:
                self._jobs.append(self._engine.submit(request, partial(self._on_event, index)))
        if self._is_cancelled:  # the client left while this thread was busy
            self.cancel()

    def cancel(self) -> None:
        self._is_cancelled = True
        while self._jobs:
            with suppress(IndexError):
                self._jobs.pop().cancel()

    async def wait(self, timeout: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._news.wait()
        self._news.clear()
        self._is_waking = False

    def events(self) -> Iterator[tuple[int, Event]]:
        while self._events:
            index, event = self._events.popleft()
            if isinstance(event, Failed):
                raise event.error
            yield index, event

    def _on_event(self, index: int, event: Event) -> None:
        self._events.append((index, event))
        now, is_last = time.monotonic(), isinstance(event, Finished | Failed)
        if isinstance(event, Delta):
            if (before := self._token_times.get((index, event.choice))) is not None:
                self._metrics.between_tokens.observe(now - before)
            elif event.choice == 0:
                self._metrics.first_token.observe(now - self._arrived)
            self._token_times[index, event.choice] = now
        elif isinstance(event, Finished):
            self._metrics.whole_request.observe(now - self._arrived)
            self._unfinished -= 1
        elif isinstance(event, Failed):
            self._has_failed = True
        # Each waking takes the interpreter from the engine, so a whole response gets only one.
        if is_last or (self._is_streamed and not self._is_waking):
            self._is_waking = True
            with suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(self._news.set)


def parsed(path: str, body: bytes) -> Any:
    try:
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise Problem(400, f"The body is not JSON in UTF-8: {error}.") from error
    return PROTOCOLS[path].BODY.model_validate(fields)


def encoded(value: Json) -> bytes:
    """In ASCII, since some clients split a stream at Unicode's other line ends too."""
    return json.dumps(value, separators=(",", ":")).encode()


def _whole(exchange: Exchange, work: _Work) -> bytes:
    for index, event in work.events():
        exchange.take(index, event)
    exchange.closing()
    return encoded(exchange.whole())


def stream_bytes(protocol: type[Exchange], events: Iterable[Json]) -> bytes:
    return b"".join(
        (f"event: {event['type']}\n".encode() if protocol.NAMES_EVENTS else b"") + b"data: " + encoded(event) + b"\n\n"
        for event in events
    )
