"""The prefix cache's loads and saves, in threads of their own so that no step waits for the store."""

import ctypes
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import torch

from kvfold.cache.sequence import Sequence
from kvfold.cache.sharing import Tokens
from kvfold.errors import OutOfPages
from kvfold.runtime.prefix_files import PrefixFiles
from kvfold.runtime.prefixes import Key, Match, PrefixCache

_LONGEST_BACKLOG = 256


class Disk:
    def __init__(self, prefixes: PrefixCache, files: PrefixFiles) -> None:
        self._prefixes, self._files = prefixes, files
        self._reader = ThreadPoolExecutor(1, "kvfold-load")
        self._writer = ThreadPoolExecutor(1, "kvfold-save", _work_alone)
        self._lock = threading.Lock()
        self._backlog: dict[tuple[Key, bytes], tuple[Sequence, set[str]]] = {}  # with the names of its documents
        self._writing: Sequence | None = None
        self._is_writer_busy = self._is_used = False
        self._last_read: Future[None] | None = None
        self._last_write: Future[None] | None = None

    def load(
        self, key: Key, tokens: Tokens, shortest: int, reused: int, wake: Callable[[], None]
    ) -> Future[Match | None]:
        """The result is None if the store has a prefix for which there is no room."""
        future, self._is_used = self._reader.submit(self._load, key, tokens, shortest, reused), True
        future.add_done_callback(lambda _: wake())
        self._last_read = self._reader.submit(lambda: None)  # something to wait for that holds no pages
        return future

    def save(self, key: Key, sequence: Sequence, documents: Collection[str]) -> None:
        with self._lock:
            self._backlog.setdefault((key, sequence.ids), (sequence, set()))[1].update(documents)
            self._is_used = True
            if len(self._backlog) > _LONGEST_BACKLOG:
                del self._backlog[next(iter(self._backlog))]
            if not self._is_writer_busy:
                with suppress(RuntimeError):  # Python is ending, and starts no more work
                    self._last_write, self._is_writer_busy = self._writer.submit(self._write_backlog), True

    def unwritten(self) -> list[Sequence]:
        with self._lock:
            return [*(sequence for sequence, _ in self._backlog.values()), *filter(None, [self._writing])]

    def give_up(self, ids: bytes | None = None) -> bool:
        """Frees the pages that wait to be written for these tokens, or for any. Returns whether there were some."""
        with self._lock:
            before = len(self._backlog)
            self._backlog = {name: x for name, x in self._backlog.items() if ids not in (None, name[1])}
            return len(self._backlog) < before

    def flush(self) -> None:
        wait(filter(None, [self._last_read, self._last_write]))

    def settle(self) -> bool:
        """Waits until the threads hold no pages. Returns whether they have had any work since the last call."""
        self.flush()
        was_used, self._is_used = self._is_used, False
        return was_used

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()

    @torch.no_grad()
    def _load(self, key: Key, tokens: Tokens, shortest: int, reused: int) -> Match | None:
        try:
            match = self._prefixes.load(key, tokens, shortest, reused)
            if match.sequence is not None and match.branch is not None:
                with suppress(OSError):  # it may be read-only
                    match.branch.touch()
            return match
        except (OutOfPages, torch.OutOfMemoryError):
            return None
        except Exception as error:
            self._files.warn("read", repr(error))
        return Match()

    @torch.no_grad()
    def _write_backlog(self) -> None:
        while True:
            with self._lock:
                self._writing, self._is_writer_busy = None, bool(self._backlog)
                if not self._backlog:
                    return
                self._writing, documents = self._backlog.pop(name := next(iter(self._backlog)))
            try:
                self._prefixes.save(name[0], self._writing, names=documents)
            except Exception as error:
                self._files.warn("written", repr(error))


def _work_alone() -> None:
    """Or this thread gets OpenMP threads of its own, which spin on the model's cores after each copy of pages.

    torch.set_num_threads would change the count for later threads too.
    """
    torch.get_num_threads()  # PyTorch sets a thread's count at its first use
    with suppress(AttributeError):
        ctypes.CDLL(None).omp_set_num_threads(1)
