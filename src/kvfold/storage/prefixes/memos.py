"""Small values that a command keeps in a store, so that it builds the same prompt again and finds its prefix."""

import copy
import json
import os
import re
from contextlib import suppress
from typing import Any

import xxhash

from kvfold.storage.prefixes.labels import add_label, stem_of
from kvfold.storage.prefixes.locations import Location

MEMO_NAME = re.compile(r"[0-9a-f]{32}-0\.memo")

_CHECKSUM_CHARACTERS = 32


class Memos:
    """A memo that is missing, damaged or out of reach reads as None, which only costs time.

    Each is a file of a checksum and JSON. It is named like a block at position 0, and is pruned like one.
    """

    def __init__(self, location: Location, max_bytes: int | None = None) -> None:
        self._location, self._max_bytes = location, max_bytes
        self._document: str | None = None
        self._failures: list[OSError] = []  # so that a store that is down is waited for only once

    def about(self, document: str | os.PathLike[str]) -> "Memos":
        """The same memos. Those that are used through it are listed and removed with that document."""
        memos = copy.copy(self)
        memos._document = os.fspath(document)
        return memos

    def get(self, *key: str) -> Any:
        if self._failures:
            return None
        try:
            data = bytes(self._location.read(name := _name(key)))
        except OSError as error:
            self._failures += [] if isinstance(error, FileNotFoundError) else [error]
            return None
        checksum, content = data[:_CHECKSUM_CHARACTERS], data[_CHECKSUM_CHARACTERS:]
        if checksum != _checksum(name, content):
            return None
        self._location.touch([name])
        with suppress(OSError):
            self._record(name, 0)
        return json.loads(content)

    def put(self, value: Any, *key: str) -> None:
        name, content = _name(key), json.dumps(value).encode()
        data = _checksum(name, content) + content
        if not self._failures:
            with suppress(OSError):
                self._location.remove([name])
                if self._max_bytes is None or len(data) <= self._max_bytes:
                    self._location.create(name, [memoryview(data)])
                    self._record(name, len(data))

    def _record(self, name: str, written: int) -> None:
        if self._document is not None:
            written += add_label(self._location, stem_of(name), 0, [self._document])
        if written and self._max_bytes is not None:
            from kvfold.storage.prefixes.inventory import SizeLimit  # here, because it loads NumPy

            SizeLimit(self._location, self._max_bytes).record(written, written)


def _name(key: tuple[str, ...]) -> str:
    return f"{xxhash.xxh3_128_hexdigest(json.dumps(key).encode())}-0.memo"


def _checksum(name: str, content: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(name.encode() + content).encode()
