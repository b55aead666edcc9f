"""Results go to standard output; progress and figures go to standard error."""

import sys


def note(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
