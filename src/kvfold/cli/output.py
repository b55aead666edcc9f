"""Results go to standard output; progress and figures go to standard error. All that is printed passes through here."""

import sys

from kvfold.terminal import printable, without_sequences


def note(message: str, end: str = "\n") -> None:
    print(printable(message), end=end, file=sys.stderr, flush=True)


def show(text: str) -> None:
    text = printable(text) if sys.stdout.isatty() else without_sequences(text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
