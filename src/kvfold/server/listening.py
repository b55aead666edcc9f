"""Runs the application on a socket until a signal comes, and then lets running requests end."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

_SECONDS_TO_SEND_THE_LAST_BYTES = 5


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
            ws="none",
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that they never write to a closing one
            timeout_graceful_shutdown=patience,
        )
        super().__init__(config)
        self._close, self._drain_seconds, self._on_ready = close, drain_seconds, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(super().shutdown(sockets), asyncio.to_thread(self._close, self._drain_seconds))
