"""Answers a request's body with a response's bytes, on one engine. It knows nothing of sockets."""

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol

from prometheus_client.core import Metric
from pydantic_core import from_json

from kvfold.server.chat_completions import ChatCompletion
from kvfold.server.completions import Completion
from kvfold.server.exchange import Exchange, Json, ServedModel
from kvfold.server.log import RecentPrompts, Record
from kvfold.server.messages import AnthropicMessage, TokenCount
from kvfold.server.metrics import Metrics
from kvfold.server.problems import Problem, problem_of
from kvfold.server.responses import Response
from kvfold.server.tokenizing import Detokenize, Tokenize
from kvfold.server.work import Work
from kvfold.serving.requests import Event, Request

PROTOCOLS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Response,
    "/v1/messages": AnthropicMessage,
    "/v1/messages/count_tokens": TokenCount,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}
HEARTBEAT_SECONDS = 5.0
EVENT_STREAM = "text/event-stream"
SMALL_BODY_BYTES = 64 << 10
MAX_BRACKETS, MAX_COMMAS = 500_000, 2_000_000

# The threads that prepare requests, by the largest body that they take. Costly requests then queue only behind their
# like. Most threads for small bodies are idle, or wait for a document's converter.
_LANES = {SMALL_BODY_BYTES: 16, 1 << 20: 3, math.inf: 1}
_GRAMMAR_THREADS = 2
_ENTRY_BYTES = 16  # encoding a token takes about as long as preparing so much of a body


class Head(NamedTuple):
    status: int
    media_type: str = "application/json"


Output = AsyncGenerator[Head | bytes, None]  # a head, and then the body in pieces


class Answerer(Protocol):
    """What stands behind the app: a `Service`, or replicas of one."""

    name: str
    context: int | None

    def answer(self, path: str, body: bytes, record: Record) -> Output:
        """Closing the output early cancels the work."""

    async def metrics(self) -> list[Metric]: ...

    def close(self, timeout: float | None = None) -> None: ...


class Service:
    def __init__(self, engine: Any, model: Any, tokenizer: Any, name: str, **chat_options: Any) -> None:
        """`chat_options` are those of `ServedModel`."""
        self.engine, self.name = engine, name
        self.context: int | None = engine.context_length
        self._served = ServedModel(name, model, tokenizer, self.context, **chat_options)
        self._metrics = Metrics(engine.stats)
        self._recent = RecentPrompts()
        self._lanes = {size: ThreadPoolExecutor(threads, "kvfold-http") for size, threads in _LANES.items()}
        self._grammar_lane = ThreadPoolExecutor(_GRAMMAR_THREADS, "kvfold-http")

    async def answer(self, path: str, body: bytes, record: Record) -> Output:
        work, run = Work(self.engine, self._metrics, record), asyncio.get_running_loop().run_in_executor
        is_streaming, judging = False, None
        try:
            exchange = await run(lane := self._lane(len(body)), self._prepare, path, body, work, record)
            if _has_grammar(exchange):
                await run(self._grammar_lane, work.submit, exchange.requests, exchange.body.stream)
            if not exchange.body.stream:
                while not work.is_over:
                    await work.wait(None)
                if exchange.review:
                    await run(self._lane(work.held_entries * _ENTRY_BYTES), _take, exchange, work)
                    await exchange.review.judge(partial(self._run_aside, lane))
                whole = await run(self._lane(work.held_entries * _ENTRY_BYTES), _whole, exchange, work)
                yield Head(200)
                yield whole
                return
            if exchange.requests:
                await work.wait(HEARTBEAT_SECONDS)  # so that a request that fails at once gets its own status
            if (first := next(work.events(), None)) is not None:
                exchange.take(*first)
            is_streaming, said, spoke_at = True, exchange.opening(), time.monotonic()
            yield Head(200, EVENT_STREAM)
            is_costly = any(request.logprobs is not None for request in exchange.requests)
            while True:
                is_over = work.is_over
                news = partial(_news, exchange, work, said, is_over and not exchange.review)
                data = await run(self._lane(work.held_entries * _ENTRY_BYTES), news) if is_costly else news()
                if data or time.monotonic() - spoke_at >= HEARTBEAT_SECONDS:
                    yield data or stream_bytes(type(exchange), [exchange.heartbeat()])
                    spoke_at = time.monotonic()
                if is_over:
                    break
                await work.wait(HEARTBEAT_SECONDS)
            if exchange.review:
                judging = asyncio.create_task(exchange.review.judge(partial(self._run_aside, lane)))
                while not (await asyncio.wait([judging], timeout=HEARTBEAT_SECONDS))[0]:
                    yield stream_bytes(type(exchange), [exchange.heartbeat()])
                yield _news(exchange, work, said, True)
        except Exception as error:
            problem = problem_of(error)
            record.refuse(problem, error)
            if is_streaming:
                yield stream_bytes(type(exchange), [*said, exchange.failure(problem, path)])
            else:
                yield Head(problem.status)
                yield encoded(problem.body(path))
        finally:
            work.cancel()
            if judging:
                judging.cancel()

    async def metrics(self) -> list[Metric]:
        return list(self._metrics.collect())

    def close(self, timeout: float | None = None) -> None:
        self.engine.close(timeout)

    async def _run_aside(self, lane: ThreadPoolExecutor, request: Callable[[], Request]) -> list[Event]:
        work = Work(self.engine, self._metrics, None)
        try:
            await asyncio.get_running_loop().run_in_executor(lane, lambda: work.submit([request()], False))
            while not work.is_over:
                await work.wait(None)
            return [event for _, event in work.events()]
        finally:
            work.cancel()

    def _lane(self, size: int) -> ThreadPoolExecutor:
        return next(lane for largest, lane in self._lanes.items() if size <= largest)

    def _prepare(self, path: str, body: bytes, work: Work, record: Record) -> Exchange:
        exchange = PROTOCOLS[path](parsed(path, body), self._served)
        if not _has_grammar(exchange):
            work.submit(exchange.requests, exchange.body.stream)
        for request in exchange.requests[:1]:
            record.parted = self._recent.parting(request.prompt, request.cache_salt, exchange.message_starts)
        return exchange


def _has_grammar(exchange: Exchange) -> bool:
    return any(request.json_schema is not None or request.grammar is not None for request in exchange.requests)


def parsed(path: str, body: bytes) -> Any:
    # A value takes many times its bytes in memory, and nothing else runs while they are parsed.
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS or body.count(b",") > MAX_COMMAS:
        limits = f"{MAX_BRACKETS:,} opening brackets and {MAX_COMMAS:,} commas"
        raise Problem(413, f"The body has more values than the limit of {limits} allows.", "request_too_large")
    try:
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise Problem(400, f"The body is not JSON in UTF-8: {error}.") from error
    return PROTOCOLS[path].BODY.model_validate(fields)


def encoded(value: Json) -> bytes:
    """In ASCII, since some clients split a stream at Unicode's other line ends too."""
    return json.dumps(value, separators=(",", ":")).encode()


def _take(exchange: Exchange, work: Work) -> None:
    for index, event in work.events():
        exchange.take(index, event)


def _whole(exchange: Exchange, work: Work) -> bytes:
    _take(exchange, work)
    exchange.closing()
    return encoded(exchange.whole())


def _news(exchange: Exchange, work: Work, said: list[Json], is_over: bool) -> bytes:
    """What a stream has not sent yet. If a job has failed, what came before that is left in `said`."""
    for index, event in work.events():
        said += exchange.take(index, event)
    data = stream_bytes(type(exchange), said + (exchange.closing() if is_over else []))
    said.clear()
    return data + b"data: [DONE]\n\n" * (is_over and not exchange.NAMES_EVENTS)


def stream_bytes(protocol: type[Exchange], events: Iterable[Json]) -> bytes:
    return b"".join(
        (f"event: {event['type']}\n".encode() if protocol.NAMES_EVENTS else b"") + b"data: " + encoded(event) + b"\n\n"
        for event in events
    )
