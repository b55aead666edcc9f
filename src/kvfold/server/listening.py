"""Runs the application on a socket until a signal comes, and then lets running requests end."""

import asyncio
import resource
import socket
import time
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 1024
HEAD_SECONDS = 20.0
UNREAD_SECONDS = 60.0

_IDLE_SECONDS = 75  # longer than clients keep theirs, so that they never write to a closing connection
_SECONDS_TO_SEND_THE_LAST_BYTES = 5
_SPARE_DESCRIPTORS = 256  # for the store's files and the grammars' processes


class _Connection(H11Protocol):
    """uvicorn waits for ever for a request to begin and for a response to be read, and takes any number of sockets."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        room = max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2) if descriptors > 0 else MAX_CONNECTIONS
        super().connection_made(transport)
        self._heard_at, self._is_new_request = time.monotonic(), False
        self._end_in(HEAD_SECONDS)
        if len(self.connections) > min(room, MAX_CONNECTIONS):
            waiting = [x for x in self.connections if isinstance(x, _Connection) and x is not self and x._is_waiting]
            # With none to drop, the newcomer stays long enough to be told that the server is full.
            if waiting or len(self.connections) > room:
                dropped = min(waiting, key=lambda x: x._heard_at, default=self)
                self.connections.discard(dropped)
                dropped.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        if self._is_new_request:
            self._is_new_request = False
            self._end_in(HEAD_SECONDS)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._heard_at, self._is_new_request = time.monotonic(), True
        self._end_in(_IDLE_SECONDS + _SECONDS_TO_SEND_THE_LAST_BYTES)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._end_in(UNREAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        super().connection_lost(exc)

    @property
    def _is_answering(self) -> bool:
        cycle: Any = self.cycle
        return cycle is not None and not cycle.response_complete

    @property
    def _is_waiting(self) -> bool:
        """For its client: to begin a request, to finish one, or to read."""
        return not self._is_answering or self.cycle.more_body or self.flow.write_paused

    def _end_in(self, seconds: float) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(seconds, self._end_unless_busy)

    def _end_unless_busy(self) -> None:
        if not self._is_answering or self.flow.write_paused:
            self.transport.abort()


class Server(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, close: Callable[[float], None], drain_seconds: float, on_ready: Callable[[], object]
    ) -> None:
        patience = int(drain_seconds) + _SECONDS_TO_SEND_THE_LAST_BYTES
        # The access log would show query strings, in which a client may have put anything.
        config = uvicorn.Config(
            app,
            log_level="error",
            access_log=False,
            lifespan="off",
            http=_Connection,
            ws="none",
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=patience,
        )
        super().__init__(config)
        self._close, self._drain_seconds, self._on_ready = close, drain_seconds, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(super().shutdown(sockets), asyncio.to_thread(self._close, self._drain_seconds))
