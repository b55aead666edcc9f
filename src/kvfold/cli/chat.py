"""A chat: its commands, and its keyboard with line editing and history."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kvfold.cli.asking import Documents, Reply, Respondent
from kvfold.cli.output import note
from kvfold.documents.conversion import Memo
from kvfold.errors import InvalidInput, KVFoldError

_HISTORY_LINES = 1000
_HISTORY = "history", os.path.expanduser("~")  # people may share a store
_NEARLY_FULL = 0.8
_WAY_ON = "Type /clear to forget the turns and keep the documents."
_HELP = """\
Type a question and press Enter. The model remembers the earlier turns.
  Up, Down   Recall earlier questions
  Ctrl-C     Stop an answer, or clear the line
  /add PATH  Read another file or folder
  /clear     Forget the turns, and keep the documents
  /help      Show this
  /exit      Leave, as Ctrl-D does"""


class Chat:
    """A question or a command that fails or is interrupted leaves it as it was."""

    def __init__(
        self,
        model: Respondent,
        documents: Documents,
        gather: Callable[[Sequence[str]], Documents],
        answer: Callable[[Sequence[str]], Reply],
    ) -> None:
        self._model, self._documents, self._gather, self._answer = model, documents, gather, answer
        self._turns: list[str] = []

    def run(self, keyboard: "Keyboard") -> None:
        for line in keyboard.lines():
            if line == "/exit":
                return
            try:
                self._obey(line, keyboard.is_terminal)
            except (KVFoldError, KeyboardInterrupt) as error:
                if not keyboard.is_terminal:
                    raise
                note(f"error: {error}" if isinstance(error, KVFoldError) else "\nStopped; that turn is forgotten.")

    def _obey(self, line: str, is_typed: bool) -> None:
        if line == "/help":
            note(_HELP)
        elif line == "/clear":
            self._turns = []
            note("The turns are forgotten, and the documents are kept.")
        elif line.split()[0] == "/add":
            self._add(_paths(line.removeprefix("/add").strip()))
        elif is_typed and re.fullmatch(r"/[a-z?]+", line):
            note(f"There is no command {line}. Type /help to list them.")
        else:
            self._ask(line)

    def _add(self, paths: list[str]) -> None:
        documents = self._documents.followed_by(self._gather(paths))
        self._model.read(documents)
        count = documents.file_count - self._documents.file_count
        self._documents = documents
        note(f"Added {count:,} file{'s' * (count != 1)}.")

    def _ask(self, question: str) -> None:
        try:
            reply = self._answer([*self._turns, question])
        except KVFoldError as error:
            if self._turns and "context" in str(error):
                raise InvalidInput(f"The chat is too long for the model's context. {_WAY_ON}") from error
            raise
        self._turns += question, reply.answer
        if (context := self._model.context) and reply.tokens_used >= _NEARLY_FULL * context:
            note(f"The chat takes {reply.tokens_used:,} of the {context:,} tokens in the model's context. {_WAY_ON}")


def _paths(typed: str) -> list[str]:
    """One path, which may have spaces; or any number as a shell takes them, which is how a dropped file is typed."""
    try:
        paths = [typed] if os.path.exists(os.path.expanduser(typed)) else shlex.split(typed)
    except ValueError:
        paths = [typed]
    if not paths or "-" in paths:
        raise InvalidInput("Give /add the path of a file or a folder.")
    return [os.path.expanduser(path) for path in paths]


class Keyboard:
    """Standard input; or the terminal, if standard input held the text."""

    def __init__(self, stdin_is_taken: bool, memory: Memo | None) -> None:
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
        self._memory = memory and memory.about("chat history")

    def lines(self) -> Iterator[str]:
        return filter(None, map(str.strip, self._typed() if self.is_terminal else _piped()))

    def _typed(self) -> Iterator[str]:
        note("Ask a question, or type /help. /exit leaves.")
        with _output_on_terminal():
            _start_line_editor(self._history())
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
            if self._memory and line.strip():
                self._memory.put([*self._history(), line][-_HISTORY_LINES:], *_HISTORY)
            yield line

    def _history(self) -> list[str]:
        return (self._memory and self._memory.get(*_HISTORY)) or []


def _piped() -> Iterator[str]:
    try:
        yield from sys.stdin
    except UnicodeError as error:
        raise InvalidInput(f"A question is not valid {sys.stdin.encoding}. Send it as UTF-8 text.") from error


def _start_line_editor(history: list[str]) -> None:
    try:
        import readline  # which makes input() use it
    except ImportError:
        return
    for line in history:
        readline.add_history(line)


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
