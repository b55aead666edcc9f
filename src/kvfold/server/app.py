"""The web application: its routes, who may use them, and how much they may send."""

import asyncio
import hmac
import time
from collections.abc import Collection
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from ipaddress import ip_address
from types import SimpleNamespace
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvfold.server.bodies import MAX_BODY_BYTES
from kvfold.server.exchange import new_id
from kvfold.server.log import LOGGER, Record
from kvfold.server.problems import Problem
from kvfold.server.service import EVENT_STREAM, PROTOCOLS, SMALL_BODY_BYTES, Answerer, Head, encoded, stream_bytes

MAX_OPEN_REQUESTS = 1024
MAX_OPEN_BYTES = 32 * MAX_BODY_BYTES
BODY_SECONDS = 60.0

_RECORD = "kvfold.record"
_PIECE_BYTES = 256 << 10


def build_app(
    answerer: Answerer, api_key: str | None = None, origins: Collection[str] = (), any_host: bool = False
) -> ASGIApp:
    """Without a key or `any_host`, a request must address this machine by an IP address or a local name."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    registry = CollectorRegistry()
    meaning = "Requests that were refused, or ended with an error."
    refusals = Counter("kvfold:request_refusals", meaning, ["status", "code"], registry=registry)
    started = int(time.time())
    # OpenAI's and Anthropic's descriptions of a model share no field but the id, so one object is both.
    model = {"id": answerer.name, "object": "model", "created": started, "owned_by": "kvfold", "type": "model"}
    model |= {"display_name": answerer.name, "created_at": datetime.fromtimestamp(started, UTC).isoformat()}
    model |= {"lifecycle": "active", "max_model_len": answerer.context}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        families: Any = SimpleNamespace(collect=[*await answerer.metrics(), *registry.collect()].__iter__)
        return Response(generate_latest(families), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        ends = {"has_more": False, "first_id": answerer.name, "last_id": answerer.name}
        return _json({"object": "list", "data": [model]} | ends)

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str, request: Request) -> Response:
        if name != answerer.name:
            return _refusal(Problem(404, f"This server runs only {answerer.name}.", "model_not_found"), request.scope)
        return _json(model)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. This server takes POST at {', '.join(PROTOCOLS)}, and GET at /v1/models."
        return _refusal(Problem(error.status_code, message, "no_such_route"), request.scope)

    endpoint: Any = _Endpoint(answerer)
    for path in PROTOCOLS:
        app.add_route(path, endpoint, methods=["POST"])
    guarded: ASGIApp = _Guard(app, api_key, origins, any_host or api_key is not None)
    if origins:
        guarded = CORSMiddleware(guarded, allow_origins=list(origins), allow_methods=["*"], allow_headers=["*"])
    return _Logged(guarded, refusals)


class _Logged:
    def __init__(self, app: ASGIApp, refusals: Counter) -> None:
        self._app, self._refusals = app, refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope[_RECORD] = Record()
        is_whole = False

        async def noting(message: Message) -> None:
            nonlocal is_whole
            record.status = record.status or message.get("status")
            await send(message)
            is_whole = "status" not in message and not message.get("more_body")

        try:
            await self._app(scope, receive, noting)
        finally:
            if (record.status or 0) >= 400:
                self._refusals.labels(record.status, record.code or "invalid_request").inc()
            elif not is_whole:
                record.status, record.cause = None, "the connection ended before the response did"
            LOGGER.info("%s", record.line(scope["method"], scope["path"]))


class _Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str], any_host: bool) -> None:
        self._app, self._key, self._origins, self._any_host = app, api_key, origins, any_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = self._problem(Request(scope)) if scope["type"] == "http" else None
        await (self._app if problem is None else _refusal(problem, scope))(scope, receive, send)

    def _problem(self, request: Request) -> Problem | None:
        headers = request.headers
        # A page can send a simple request without asking first, so leaving out the CORS headers is not enough.
        if (origin := headers.get("origin")) is not None and origin not in self._origins and "*" not in self._origins:
            return Problem(
                403,
                "Requests from web pages are refused. Start the server with --allow-origin ORIGIN.",
                "origin_not_allowed",
            )
        if request.scope["path"] == "/health":
            return None
        if not self._any_host and not _is_local_name(headers.get("host", "localhost")):
            return Problem(
                403, "Without an API key, the server answers only to localhost and to IP addresses.", "host_not_allowed"
            )
        if self._key is None:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        if any(hmac.compare_digest(each.encode("latin-1"), self._key.encode()) for each in given):
            return None
        return Problem(
            401, "The API key is missing or wrong. Send it as a bearer token or x-api-key.", "invalid_api_key"
        )


class _Endpoint:
    """Reads a body within the limits, and sends the answer for as long as the client stays."""

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self._open_requests = self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = bytearray()
        self._open_requests += 1
        try:
            await self._read(Request(scope, receive), body)
            tasks = [asyncio.ensure_future(x) for x in (self._send(scope, bytes(body), send), receive())]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)  # all that is left to receive is its end
            finally:
                for task in tasks:
                    task.cancel()
            with suppress(asyncio.CancelledError, OSError):
                await tasks[0]
        except Problem as problem:
            await _unread_refusal(problem, Request(scope))(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._open_requests -= 1
            self._open_bytes -= len(body)

    async def _read(self, request: Request, body: bytearray) -> None:
        too_large = Problem(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        if self._open_requests > MAX_OPEN_REQUESTS:
            raise _busy(f"{MAX_OPEN_REQUESTS:,} requests open")
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    self._open_bytes += len(piece)
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
                    if self._open_bytes > MAX_OPEN_BYTES and len(body) > SMALL_BODY_BYTES:
                        raise _busy(f"{MAX_OPEN_BYTES >> 20} MiB of requests open")
        except TimeoutError:
            raise Problem(
                408, f"The body did not arrive within {BODY_SECONDS:.0f} seconds.", "request_timeout"
            ) from None

    async def _send(self, scope: Scope, body: bytes, send: Send) -> None:
        async with aclosing(self._answerer.answer(scope["path"], body, scope[_RECORD])) as output:
            async for piece in output:
                if isinstance(piece, Head):
                    headers = [(name.encode(), value.encode()) for name, value in _headers(piece).items()]
                    await send({"type": "http.response.start", "status": piece.status, "headers": headers})
                    continue
                for start in range(0, len(piece), _PIECE_BYTES):  # so that a slow reader is seen to make progress
                    part = piece[start : start + _PIECE_BYTES]
                    await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})


def _headers(head: Head) -> dict[str, str]:
    headers = {"content-type": head.media_type, "cache-control": "no-store", "x-accel-buffering": "no"}
    return headers | {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(head.status, {})


def _json(value: dict[str, Any], status: int = 200) -> Response:
    return Response(encoded(value), status, _headers(Head(status)))


def _busy(load: str) -> Problem:
    return Problem(429, f"The server has {load}, which is its limit. Try again shortly.", "rate_limit_exceeded")


def _refusal(problem: Problem, scope: Scope) -> Response:
    scope[_RECORD].refuse(problem)
    return _json(problem.body(scope["path"]), problem.status)


def _unread_refusal(problem: Problem, request: Request) -> Response:
    """Codex sends all the images that it has viewed even to compact, and drops some only for an overflow event."""
    is_stream = EVENT_STREAM in request.headers.get("accept", "")
    if not (problem.status == 413 and request.scope["path"] == "/v1/responses" and is_stream):
        return _refusal(problem, request.scope)
    request.scope[_RECORD].refuse(problem)
    error = {"code": "context_length_exceeded", "message": problem.message}
    response = {"id": new_id("resp_"), "object": "response", "status": "failed", "output": [], "error": error}
    event = {"type": "response.failed", "sequence_number": 0, "response": response}
    return Response(stream_bytes(PROTOCOLS["/v1/responses"], [event]), 200, _headers(Head(200, EVENT_STREAM)))


def _is_local_name(host: str) -> bool:
    """A web page can point a name of its own at this machine, and is then no other origin to the browser."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
    with suppress(ValueError):
        return bool(ip_address(name))
    return name == "localhost" or name.endswith((".localhost", ".internal"))
