"""Servers as processes on loopback, for `serving.py`. Each has `complete(prompts, count, cap)`, for one batch."""

import http.client
import json
import os
import select
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

_START_SECONDS = 240
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}


class Process:
    def __init__(self, command: list[Any], threads: int, **pipes: Any) -> None:
        environment = {name: value for name, value in os.environ.items() if name != "KVFOLD_API_KEY"}
        environment |= _OFFLINE | {"OMP_NUM_THREADS": str(threads)}
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        pipes = {"stdout": self._log, "stderr": self._log} | pipes
        self._process: Any = subprocess.Popen(list(map(str, command)), env=environment, text=True, **pipes)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(2)

    def stop(self, patience: float) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        self._process.wait()

    def _failure(self) -> RuntimeError:
        self._log.seek(0)
        return RuntimeError(" ".join(self._log.read()[-300:].split()))


class HttpServer(Process):
    """`fields` go into every request."""

    def __init__(self, command: list[Any], threads: int, **fields: Any) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        super().__init__([*command, "--host", "127.0.0.1", "--port", self._port], threads)
        self._fields, end = {"temperature": 0} | fields, time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < end:
            with suppress(OSError):
                if self.send("/health").getresponse().status == 200:
                    return
            time.sleep(0.2)
        self.stop(0)
        raise self._failure()

    def send(self, path: str, body: Any = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=600)
        data = body and json.dumps(self._fields | body)
        connection.request("POST" if body else "GET", path, data, {"content-type": "application/json"})
        return connection

    def complete(self, prompts: list[str], count: int, cap: float) -> int:
        """Each prompt has a client of its own. Returns how many tokens came, or raises TimeoutError at the cap."""

        def tokens(connection: http.client.HTTPConnection) -> int:
            reply = json.load(connection.getresponse())
            if "usage" not in reply:
                raise RuntimeError(str(reply)[:300])
            return reply["usage"]["completion_tokens"]

        connections = [self.send("/v1/completions", {"prompt": text, "max_tokens": count}) for text in prompts]
        sockets = [connection.sock for connection in connections]
        with ThreadPoolExecutor(len(prompts)) as clients:
            done, late = wait([clients.submit(tokens, connection) for connection in connections], cap)
            for each in sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
        if late:
            raise TimeoutError
        return sum(future.result() for future in done)

    def chat(self, messages: list[dict[str, str]], count: int) -> tuple[float, str, dict[str, Any]]:
        """The seconds to the first streamed token, the answer and the usage."""
        body = {"messages": messages, "max_tokens": count, "stream": True, "stream_options": {"include_usage": True}}
        began, first, text, event = time.perf_counter(), None, "", {}
        for line in self.send("/v1/chat/completions", body).getresponse():
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                text += "".join(choice["delta"].get("content", "") for choice in event["choices"])
                first = first or (time.perf_counter() if text else None)
        return (first or time.perf_counter()) - began, text, event["usage"]


class OpenVinoBatching(Process):
    """It gets token ids through a pipe, so it pays for neither HTTP nor text."""

    def __init__(self, environment: Path, folder: Path, threads: int, encode: Any) -> None:
        command = [environment / "bin/python", Path(__file__).with_name("openvino_batching.py"), folder, threads]
        super().__init__(command, threads, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._encode, self._is_busy = encode, False

    def complete(self, prompts: list[str], count: int, cap: float) -> int:
        if self._is_busy:  # a batch cannot be cancelled
            self._process.stdout.readline()
        print(json.dumps([[self._encode(x) for x in prompts], count]), file=self._process.stdin, flush=True)
        self._is_busy = not select.select([self._process.stdout], [], [], cap)[0]
        if self._is_busy:
            raise TimeoutError
        if not (line := self._process.stdout.readline()):
            raise self._failure()
        return int(line)
