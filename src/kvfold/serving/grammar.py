"""Keeps an answer within a JSON schema or a grammar, with token masks from a process of the request's own."""

import copy
import hashlib
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from torch import Tensor

from kvfold.errors import BackendUnavailable, InvalidInput, KVFoldError
from kvfold.serving import grammar_host as host
from kvfold.serving.grammar_host import Message
from kvfold.serving.requests import Request

MAX_GRAMMAR_BYTES = 4 << 20

_PATIENCE_SECONDS = 0.005
_CHECKS_TO_REMEMBER = 256


class BadGrammar(InvalidInput):
    """A schema or grammar is wrong, or passes a limit."""

    def __str__(self) -> str:
        cause = " ".join(self.args[0].split())[:300].rstrip(".")
        return f"The schema or grammar cannot be used: {cause}. Correct or simplify it."


class Grammar:
    """Where one answer stands in a grammar. The process starts at the first use, and ends with the last copy."""

    def __init__(self, process: "_Process") -> None:
        self._process, self._choice = process, next(process.numbers)
        self._sent_at: float | None = None
        self._is_quick = False

    @property
    def is_complete(self) -> bool:
        return self._reply().value == host.COMPLETE

    def copy(self) -> "Grammar":
        """Another answer, at the grammar's start."""
        return Grammar(self._process)

    def is_ready(self, wake: Callable[[], object]) -> bool:
        """Whether `mask` and `is_complete` would return without waiting. If not, `wake` is called once they would."""
        patience = self._begin() + _PATIENCE_SECONDS - time.monotonic()
        return self._process.replies.wait(self._choice, max(patience, 0) if self._is_quick else 0, wake)

    def mask(self, scores: Tensor) -> None:
        allowed = np.unpackbits(np.frombuffer(self._reply().data, np.uint8), count=len(scores), bitorder="little")
        np.copyto(scores.numpy(), -np.inf, where=allowed == 0)

    def accept(self, token: int) -> None:
        self._reply()
        self._is_quick = self._process.replies.times[self._choice] - self._begin() < _PATIENCE_SECONDS
        self._sent_at = time.monotonic()
        self._process.send(Message(self._choice, token))

    def _begin(self) -> float:
        if self._sent_at is None:
            self._sent_at = time.monotonic()
            self._process.send(Message(self._choice, host.NO_TOKEN))
        return self._sent_at

    def _reply(self) -> Message:
        self._begin()
        return self._process.replies.get(self._choice)


class GrammarCompiler:
    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, sorted(end_tokens)
        self._lock = threading.Lock()
        self._host: tuple[subprocess.Popen[bytes], socket.socket] | None = None  # it waits for the first schema
        self._stop_host: Callable[[], object] = lambda: None
        self._checked: deque[bytes] = deque(maxlen=_CHECKS_TO_REMEMBER)

    def compile(self, request: Request) -> Grammar | None:
        """Tries the grammar now, in a process that then ends, so that a request in the queue holds none."""
        if request.json_schema is None and request.grammar is None:
            return None
        if find_spec("llguidance") is None:
            raise BackendUnavailable("Schemas and grammars need llguidance. Run pip install llguidance.")
        try:
            text = json.dumps(request.json_schema) if request.grammar is None else request.grammar
            if len(text.encode()) > MAX_GRAMMAR_BYTES:
                raise ValueError(f"it is longer than {MAX_GRAMMAR_BYTES:,} bytes")
            tokens = (list(map(int, x)) for x in (request.grammar_start, request.stop_token_ids))
            data = json.dumps([request.grammar is not None, text, *tokens]).encode()
        except (RecursionError, TypeError, ValueError) as error:
            raise BadGrammar(str(error)) from error
        if (digest := hashlib.sha256(data).digest()) not in self._checked:
            trial = _Process(self._open, Message(0, True, data))
            trial.send(Message(0, host.NO_TOKEN))
            trial.replies.get(0)
            self._checked.append(digest)
        return Grammar(_Process(self._open, Message(0, False, data)))

    def close(self) -> None:
        self._stop_host()

    def _open(self, channel: socket.socket) -> None:
        """Has the host fork a process that serves `channel`."""
        with self._lock:
            if self._host is None or self._host[0].poll() is not None:
                self._host = self._start_host()
            socket.send_fds(self._host[1], [b"\0"], [channel.fileno()])

    def _start_host(self) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError("the tokenizer is not a fast one")
        backend = copy.copy(self._tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        size, ends = max(self._vocabulary, len(self._tokenizer)), self._end_tokens or self._tokenizer.eos_token_id
        control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", host.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "RUST_BACKTRACE": "0"},
                start_new_session=True,  # Ctrl-C is for this process, which still has answers to finish
            )
        self._stop_host()
        self._stop_host = weakref.finalize(self, _stop, process, control)
        host.send(control, Message(0, 0, json.dumps({"n_vocab": size, "eos_token": ends}).encode()))
        host.send(control, Message(0, 0, backend.to_str().encode()))
        if (reply := host.receive(control)).value == host.FAILED:
            self._stop_host()
            raise ValueError(reply.data.decode())
        return process, control


class _Process:
    """One request's process, which serves all of its choices."""

    def __init__(self, open_channel: Callable[[socket.socket], None], grammar: Message) -> None:
        self.numbers, self.replies = itertools.count(), _Replies()
        self._open_channel, self._grammar, self._is_started = open_channel, grammar, False

    def send(self, message: Message) -> None:
        """Never waits."""
        self.replies.expect(message)
        if not self._is_started:
            self._is_started = True
            weakref.finalize(self, self.replies.hang_up, os.getpid())
            arguments = self._open_channel, self._grammar
            threading.Thread(target=self.replies.collect, args=arguments, name="kvfold-grammar", daemon=True).start()


class _Replies:
    """The latest reply to each choice, as a thread collects them. It holds no `_Process`, so that one can end it."""

    def __init__(self) -> None:
        self.times: dict[int, float] = {}
        self._latest: dict[int, Message] = {}
        self._changed = threading.Condition()
        self._wakes: dict[int, Callable[[], object]] = {}
        self._unsent: list[Message] = []
        self._channel: socket.socket | None = None
        self._failure: Callable[[], KVFoldError] | None = None
        self._is_wanted = True

    def expect(self, message: Message) -> None:
        with self._changed:
            self._latest.pop(message.choice, None)
            if self._channel is None:
                self._unsent.append(message)
            else:
                with suppress(OSError):  # `collect` learns the cause
                    host.send(self._channel, message)

    def wait(self, choice: int, seconds: float | None, wake: Callable[[], object] | None = None) -> bool:
        with self._changed:
            is_here = self._changed.wait_for(lambda: choice in self._latest or self._failure is not None, seconds)
            if wake is not None and not is_here:
                self._wakes[choice] = wake
            return is_here

    def get(self, choice: int) -> Message:
        self.wait(choice, None)
        if self._failure is not None:
            raise self._failure()
        return self._latest[choice]

    def hang_up(self, owner: int) -> None:
        if owner == os.getpid():  # a forked child shares the socket
            self._is_wanted = False
            if self._channel is not None:
                with suppress(OSError):
                    self._channel.shutdown(socket.SHUT_RDWR)

    def collect(self, open_channel: Callable[[socket.socket], None], grammar: Message) -> None:
        try:
            channel, theirs = socket.socketpair()
            with channel:
                with theirs:
                    open_channel(theirs)
                host.send(channel, grammar)
                with self._changed:
                    self._channel = channel
                    for message in self._unsent:
                        self.expect(message)
                while self._is_wanted and (reply := host.receive(channel)).value != host.FAILED:
                    with self._changed:
                        self._latest[reply.choice], self.times[reply.choice] = reply, time.monotonic()
                    self._announce([reply.choice])
            self._failure = lambda: BadGrammar(reply.data.decode())
        except Exception as error:
            cause = f"The process that runs schemas and grammars failed: {str(error).rstrip('.')}."
            self._failure = lambda: BackendUnavailable(cause)
        self._announce(None)

    def _announce(self, choices: list[int] | None) -> None:
        with self._changed:
            self._changed.notify_all()
            wakes = [self._wakes.pop(x) for x in choices or list(self._wakes) if x in self._wakes]
        for wake in wakes:
            wake()


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    control.close()
    process.kill()  # in a forked child this does nothing, since the process is not that one's
    process.wait()
