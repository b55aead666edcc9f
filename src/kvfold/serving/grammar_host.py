"""The program that runs llguidance, which a schema can crash, stall or inflate. It imports nothing of kvfold's.

It builds the vocabulary once. Then, for each socket that it is sent, it forks a process that serves one request within
limits that the system enforces. A message is a choice's number, a value and some bytes.
"""

import json
import os
import resource
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

MAX_SECONDS = 2.0  # of the processor's time, for compiling and for each mask
MAX_MEMORY = 128 << 20

GOES_ON, COMPLETE, FAILED = range(3)  # the value of a reply; that of a request is a token
NO_TOKEN = -1

_HEADER = struct.Struct("<iiI")
_SLOW_SECONDS, _NICENESS = 0.05, 10
# Given free whitespace, a small model can go on with it for ever.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
DEATHS = {
    signal.SIGPROF: f"it takes more than {MAX_SECONDS:g} seconds to compile, or to find the next tokens",
    signal.SIGABRT: f"it needs more than {MAX_MEMORY >> 20} MiB of memory",
    signal.SIGSEGV: "it is nested too deeply",
}


class Message(NamedTuple):
    choice: int
    value: int
    data: bytes = b""


def send(channel: socket.socket, message: Message) -> None:
    channel.sendall(_HEADER.pack(message.choice, message.value, len(message.data)) + message.data)


def receive(channel: socket.socket) -> Message:
    choice, value, size = _HEADER.unpack(_read(channel, _HEADER.size))
    return Message(choice, value, _read(channel, size))


def _read(channel: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := channel.recv(size - len(data))):
            raise ConnectionError("the other process has ended")
        data += piece
    return bytes(data)


def _host(control: socket.socket) -> None:
    from llguidance import LLTokenizer

    try:
        options = json.loads(receive(control).data)
        vocabulary = LLTokenizer(receive(control).data.decode(), **options)
    except ValueError as error:
        return send(control, Message(0, FAILED, str(error).encode()))
    send(control, Message(0, GOES_ON))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as channel, suppress(OSError):  # a fork can fail
            if not os.fork():
                try:
                    control.close()
                    _supervise(channel, vocabulary)
                finally:
                    os._exit(0)


def _supervise(channel: socket.socket, vocabulary: Any) -> None:
    """Only a parent learns why a process died."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        try:
            _serve(channel, vocabulary)
        except MemoryError:
            os.abort()
        except ValueError as error:
            send(channel, Message(0, FAILED, str(error).encode()))
    elif os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
        death = signal.Signals(os.WTERMSIG(status))
        send(channel, Message(0, FAILED, DEATHS.get(death, f"its process was ended by {death.name}").encode()))


def _serve(channel: socket.socket, vocabulary: Any) -> None:
    from llguidance import LLMatcher, LLParserLimits

    _, is_trial, data = receive(channel)
    is_lark, text, prefill, ends = json.loads(data)
    with suppress(FileNotFoundError):  # only Linux enforces it
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MAX_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    if is_nice := bool(is_trial):
        os.nice(_NICENESS)
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    if is_lark:
        grammar = LLMatcher.grammar_from_lark(text)
    else:
        grammar = LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)
    start = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if prefill and not start.is_error() and not start.consume_tokens(prefill):
        raise ValueError("the start of the answer that was given does not fit it")
    matchers: dict[int, LLMatcher] = {}
    while True:
        choice, token, _ = receive(channel)
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        began = time.process_time()
        matcher = matchers[choice] = start.deep_copy() if token == NO_TOKEN else matchers[choice]
        is_ended = token in ends and matcher.is_accepting()
        if token != NO_TOKEN and not is_ended:
            matcher.consume_token(token)
        state, mask = COMPLETE if is_ended or matcher.is_stopped() else GOES_ON, bytearray(matcher.compute_bitmask())
        for end in ends if ends and matcher.is_accepting() else ():
            mask[end // 8] |= 1 << end % 8
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        send(channel, Message(choice, state, bytes(mask)))
        if not is_nice and token != NO_TOKEN and time.process_time() - began > _SLOW_SECONDS:
            is_nice = bool(os.nice(_NICENESS))  # from now on it gets the time that the model leaves


if __name__ == "__main__":
    _host(socket.socket(fileno=sys.stdin.fileno()))
