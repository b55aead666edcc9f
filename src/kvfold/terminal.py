"""Makes text fit to print. A terminal obeys the control characters in it."""

import re
from collections.abc import Callable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CONTROL_OR_BREAK = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_SEQUENCE_START = re.compile(r"[\x1b\x80-\x9f]")


def printable(text: str) -> str:
    """With each control character but tab and line feed spelled out, as in \\x1b.

    Each character is judged alone, so a sequence that arrives in pieces is caught too.
    """
    return _CONTROL.sub(_spelled, text)


def one_line(name: object) -> str:
    """For a name within a message, where a line feed would let it pass for a message of its own."""
    return _CONTROL_OR_BREAK.sub(_spelled, str(name))


def without_sequences(text: str) -> str:
    """For a pipe, which may end at a terminal. Only the characters that start an escape sequence are spelled out."""
    return _SEQUENCE_START.sub(_spelled, text)


class Trimmed:
    """Shows a text as it arrives, without the white space at either end."""

    def __init__(self, show: Callable[[str], object]) -> None:
        self.text, self._space, self._show = "", "", show

    def add(self, piece: str) -> None:
        piece = self._space + piece if self.text else piece.lstrip()
        shown = piece.rstrip()
        self.text, self._space = self.text + shown, piece[len(shown) :]
        if shown:
            self._show(shown)


def _spelled(found: re.Match[str]) -> str:
    code = ord(found[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"
