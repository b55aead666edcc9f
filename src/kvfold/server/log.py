"""The server's log: one line for each request, which holds nothing of its prompt or its answer."""

import logging
import os
import queue
import re
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import quote

import numpy as np

from kvfold.cache.sharing import Tokens, shared_tokens
from kvfold.server.problems import Problem
from kvfold.serving.grammar import BadGrammar
from kvfold.serving.grammar_host import DEATHS
from kvfold.serving.requests import Usage
from kvfold.terminal import one_line

LOGGER = logging.getLogger("kvfold.serve")

_PROMPTS_TO_REMEMBER = 64
_LINES_TO_HOLD = 10_000
_FIELD = re.compile(r"[a-z0-9_.]{1,80}")
_SHORTEST_WORDS = 8


@dataclass
class Record:
    """What became of one request. Whoever learns a part fills it in."""

    status: int | None = None  # None if the client left first
    code: str | None = None  # of a refusal or a failure, and one of a few
    cause: str | None = None
    usage: Usage | None = None
    first_token_seconds: float | None = None
    parted: str | None = None
    arrived: float = field(default_factory=time.monotonic)

    def refuse(self, problem: Problem, error: BaseException | None = None) -> None:
        """`error` is what the problem was made from."""
        field = problem.field if problem.field and _FIELD.fullmatch(problem.field) else None
        details = field or _own_words(error) if problem.status < 500 else None
        self.status, self.code = problem.status, problem.code
        cause = problem.cause.partition(":")[0] if field else problem.cause  # its second part is the field's start
        self.cause = f"{cause}: {details}" if details else cause

    def line(self, method: str, path: str) -> str:
        parts = [method[:10], quote(path[:100]), str(self.status or 499)]  # nginx's number for a client that left
        if (usage := self.usage) is not None:
            parts.append(f"read={usage.prompt_tokens - usage.reused_tokens} reused={usage.reused_tokens}")
            parts.append(f"made={usage.new_tokens}")
        if self.first_token_seconds is not None:
            parts.append(f"first={self.first_token_seconds:.3f}s")
        parts.append(f"total={time.monotonic() - self.arrived:.3f}s")
        parts += [f'{name}="{one_line(x)}"' for name, x in (("parted", self.parted), ("cause", self.cause)) if x]
        return " ".join(parts)


def _own_words(error: BaseException | None) -> str:
    """The parts of its message that stand in the code that raised it. The rest may quote the request."""
    if isinstance(error, BadGrammar):  # it is raised far from where its cause is written
        return next((limit for limit in DEATHS.values() if limit == error.args[0]), "")
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
    message, constants = str(error), frames[-1].f_code.co_consts if frames else ()
    words = [x for x in constants if isinstance(x, str) and len(x) >= _SHORTEST_WORDS and x in message]
    return " ... ".join(x.strip() for x in sorted(words, key=message.index))


class RecentPrompts:
    """Tells where a prompt leaves the earlier one that is most like it."""

    def __init__(self) -> None:
        self._prompts: deque[tuple[str | None, Tokens]] = deque(maxlen=_PROMPTS_TO_REMEMBER)

    def parting(self, prompt: Sequence[int], salt: str | None, message_starts: Sequence[int]) -> str | None:
        """None if it goes on from that one, or is like no other. The prompt is then remembered."""
        tokens = np.array(prompt, np.int32)
        earlier = [other for key, other in self._prompts.copy() if key == salt]
        self._prompts.append((salt, tokens))
        matches = ((count := shared_tokens(tokens, other), count == len(other)) for other in earlier)
        shared, goes_on = max(matches, default=(0, True))
        if goes_on or shared in (0, len(tokens)):
            return None
        if not message_starts:
            return f"token {shared}"
        number = sum(start <= shared for start in message_starts)
        return f"{f'message {number}' if number else 'before message 1'}, token {shared}"


class _Enqueue(logging.Handler):
    def __init__(self, lines: queue.Queue[str | None]) -> None:
        super().__init__()
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))


@contextmanager
def to_standard_error() -> Iterator[None]:
    """A thread does the writing, so that a pipe that nobody reads costs lines and holds up no request."""

    def write() -> None:
        while (line := lines.get()) is not None:
            with suppress(OSError):
                os.write(2, f"{line}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))

    lines, level = queue.Queue[str | None](_LINES_TO_HOLD), LOGGER.level
    handler, writer = _Enqueue(lines), threading.Thread(target=write, name="kvfold-log", daemon=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
    writer.start()
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)
        LOGGER.setLevel(level)
        with suppress(queue.Full):
            lines.put_nowait(None)
        writer.join(1)
