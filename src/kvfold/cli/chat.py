"""The keyboard of a chat: line editing, history and commands."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_state_dir

from kvfold.cli.output import note
from kvfold.errors import InvalidInput

_HISTORY_LINES = 1000
_HELP = """\
Type a question and press Enter. The model remembers the earlier turns.
  Up, Down  Recall earlier questions
  Ctrl-C    Stop an answer, or clear the line
  /help     Show this
  /exit     Leave, as Ctrl-D does"""


class Keyboard:
    """Standard input; or the terminal, if standard input held the text."""

    def __init__(self, stdin_is_taken: bool, keeps_history: bool) -> None:
        if stdin_is_taken or not sys.stdin:
            try:
                terminal = os.open("/dev/tty", os.O_RDWR)
            except OSError as error:
                raise InvalidInput(
                    "There is no terminal to chat on. Ask with -q, or give the text as a file."
                ) from error
            os.dup2(terminal, 0)  # readline reads no other descriptor
            sys.stdin = open(0, errors="replace", closefd=False)  # noqa: SIM115
        self.is_terminal = sys.stdin.isatty()
        self._history = Path(user_state_dir("kvfold", appauthor=False), "history") if keeps_history else None

    def questions(self) -> Iterator[str]:
        for line in map(str.strip, self._typed() if self.is_terminal else _piped()):
            if line == "/exit":
                return
            if line == "/help":
                note(_HELP)
            elif self.is_terminal and re.fullmatch(r"/[a-z?]+", line):
                note(f"There is no command {line}. Type /help to list them.")
            elif line:
                yield line

    def _typed(self) -> Iterator[str]:
        note("Ask a question, or type /help. /exit leaves.")
        with _output_on_terminal():
            editor = _line_editor(self._history)
        while True:
            try:
                with _output_on_terminal():
                    print(flush=True)
                    line = input("> ")
            except KeyboardInterrupt:
                continue
            except UnicodeError:
                note(f"error: That line is not valid {sys.stdin.encoding}. Type it again.")
                continue
            except EOFError:
                note("")
                return
            if editor and self._history:
                with suppress(OSError):  # the folder may be read-only
                    self._history.parent.mkdir(0o700, parents=True, exist_ok=True)
                    editor.write_history_file(self._history)
            yield line


def _piped() -> Iterator[str]:
    try:
        yield from sys.stdin
    except UnicodeError as error:
        raise InvalidInput(f"A question is not valid {sys.stdin.encoding}. Send it as UTF-8 text.") from error


def _line_editor(history: Path | None) -> Any:
    try:
        import readline  # which makes input() use it
    except ImportError:
        return None
    readline.set_history_length(_HISTORY_LINES)
    if history:
        with suppress(OSError):
            readline.read_history_file(history)
    return readline


@contextmanager
def _output_on_terminal() -> Iterator[None]:
    """readline draws on standard output, which may be a file that is meant for the answers alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2 if os.isatty(2) else 0, 1)
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
