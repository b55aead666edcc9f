"""The program that turns one file into text. It is a process of its own so that it can be bounded.

Its arguments are the kind of file, the most bytes of memory and the most seconds. The file comes on standard input, and
one JSON object goes to standard output. It is given no path and no URL, and follows no link.
"""

import json
import resource
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from kvfold.documents.kinds import KINDS


def convert(kind: str, data: bytes) -> dict[str, Any]:
    unread: list[str] = []  # each completes "The file has ..."
    text = import_module(f"kvfold.documents.converters.{KINDS[kind].converter}").convert(data, unread)
    return {"text": text, "unread": unread}


def main() -> None:
    kind, memory, seconds = sys.argv[1:]
    # The limit on time ends a converter whose parent was killed.
    for limit, most in ((resource.RLIMIT_DATA, memory), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(limit, (int(most), int(most)))
    output, sys.stdout = sys.stdout, sys.stderr
    try:
        result = convert(kind, sys.stdin.buffer.read())
    except Exception as error:  # each parser raises its own
        result = {"error": type(error).__name__, "message": str(error)}
    json.dump(result, output)


if __name__ == "__main__":
    main()
