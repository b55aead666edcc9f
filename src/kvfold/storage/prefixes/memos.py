"""Small values that a command keeps in a store, so that it builds the same prompt again and finds its prefix."""

import json
import re
from contextlib import suppress
from typing import Any

import xxhash

from kvfold.storage.prefixes.locations import Location

MEMO_NAME = re.compile(r"[0-9a-f]{32}-0\.memo")

_CHECKSUM_CHARACTERS = 32


class Memos:
    """A memo that is missing, damaged or out of reach reads as None, which only costs time.

    Each is a file of a checksum and JSON. It is named like a block at position 0, and is pruned like one.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self._is_reachable = True  # so that a store that is down is waited for only once

    def get(self, *key: str) -> Any:
        if not self._is_reachable:
            return None
        try:
            data = bytes(self._location.read(name := _name(key)))
        except OSError as error:
            self._is_reachable = isinstance(error, FileNotFoundError)
            return None
        checksum, content = data[:_CHECKSUM_CHARACTERS], data[_CHECKSUM_CHARACTERS:]
        if checksum != _checksum(name, content):
            return None
        self._location.touch([name])
        return json.loads(content)

    def put(self, value: Any, *key: str) -> None:
        name, content = _name(key), json.dumps(value).encode()
        if self._is_reachable:
            with suppress(OSError):
                self._location.remove([name])
                self._location.create(name, [memoryview(_checksum(name, content) + content)])


def _name(key: tuple[str, ...]) -> str:
    return f"{xxhash.xxh3_128_hexdigest(json.dumps(key).encode())}-0.memo"


def _checksum(name: str, content: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(name.encode() + content).encode()
