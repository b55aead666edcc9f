"""Texts that are kept between requests, in bounded memory."""

import threading
from collections import OrderedDict

_BYTES_OF_AN_ENTRY = 512


class Recent:
    """Salts see only their own texts, and the salt that holds the most loses its least recently used first."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._lock = max_bytes, threading.Lock()
        self._texts: dict[str | None, OrderedDict[str, str]] = {}
        self._sizes: dict[str | None, int] = {}
        self.used_bytes = 0

    def get(self, salt: str | None, key: str) -> str | None:
        with self._lock:
            if key not in (texts := self._texts.get(salt, OrderedDict())):
                return None
            texts.move_to_end(key)
            return texts[key]

    def put(self, salt: str | None, key: str, text: str) -> None:
        with self._lock:
            self._drop(salt, key)
            self._texts.setdefault(salt, OrderedDict())[key] = text
            self._count(salt, _size(salt, text))
            while self.used_bytes > self._max_bytes:
                largest = max(self._sizes, key=self._sizes.__getitem__)
                self._drop(largest, next(iter(self._texts[largest])))

    def _drop(self, salt: str | None, key: str) -> None:
        if salt in self._texts and (text := self._texts[salt].pop(key, None)) is not None:
            self._count(salt, -_size(salt, text))
            if not self._texts[salt]:
                del self._texts[salt], self._sizes[salt]

    def _count(self, salt: str | None, size: int) -> None:
        self._sizes[salt] = self._sizes.get(salt, 0) + size
        self.used_bytes += size


def _size(salt: str | None, text: str) -> int:
    return _BYTES_OF_AN_ENTRY + len(salt or "") + (len(text) if text.isascii() else 4 * len(text))
