"""The prefix store, read and written by threads of their own so that no step waits for it."""

import threading
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

import torch

from kvfold.cache.sequence import Sequence
from kvfold.cache.sharing import Tokens, shareable_prefix
from kvfold.errors import OutOfPages
from kvfold.hf.attaching.runner import Runner
from kvfold.hf.caching.prefix_store import PrefixStore
from kvfold.hf.identity import digest_json, store_keys
from kvfold.hf.model import layer_devices
from kvfold.storage.prefixes.entries import load_prefix
from kvfold.storage.prefixes.tree import Branch

Key = tuple[str | None, bool]  # the salt, and whether the prompt is past the switch of long RoPE

_LONGEST_BACKLOG = 256


class Loaded(NamedTuple):
    sequence: Sequence | None = None
    known: int = 0  # where the prompt leaves the stored ones
    lacks_room: bool = False


class Disk:
    """A store that fails costs a warning, and the time to compute what it would have given."""

    def __init__(self, store: PrefixStore, runner: Runner) -> None:
        self._store, self._settings, model = store, runner.settings, runner.model
        switch = self._settings.model.rope_switch
        # Once, since this hashes the weights.
        self._keys = [store_keys(model, self._settings, x)[0] for x in ([0] if switch is None else [0, switch + 1])]
        self._devices, self._model_name = layer_devices(model), str(model.name_or_path)
        self._reader, self._writer = ThreadPoolExecutor(1, "kvfold-load"), ThreadPoolExecutor(1, "kvfold-save")
        self._lock = threading.Lock()
        self._backlog: dict[tuple[Key, bytes], Sequence] = {}
        self._names: dict[tuple[Key, bytes], set[str]] = {}  # of the documents in the backlog
        self._writing: Sequence | None = None
        self._is_writer_busy = self._is_used = False
        self._last_read: Future[None] | None = None
        self._last_write: Future[None] | None = None

    def load(self, key: Key, tokens: Tokens, shortest: int, wake: Callable[[], None]) -> Future[Loaded]:
        future, self._is_used = self._reader.submit(self._load, key, tokens, shortest), True
        future.add_done_callback(lambda _: wake())
        self._last_read = self._reader.submit(lambda: None)  # something to wait for that holds no pages
        return future

    def save(self, key: Key, sequence: Sequence, documents: Collection[str]) -> None:
        with self._lock:
            self._names = {name: x for name, x in self._names.items() if name in self._backlog}
            self._names.setdefault((key, sequence.ids), set()).update(documents)
            self._backlog[key, sequence.ids], self._is_used = sequence, True
            if len(self._backlog) > _LONGEST_BACKLOG:
                del self._backlog[next(iter(self._backlog))]
            if not self._is_writer_busy:
                with suppress(RuntimeError):  # Python is ending, and starts no more work
                    self._last_write, self._is_writer_busy = self._writer.submit(self._write_backlog), True

    def unwritten(self) -> list[Sequence]:
        with self._lock:
            return [*self._backlog.values(), *filter(None, [self._writing])]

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

    def _branch(self, key: Key, tokens: Tokens, documents: Collection[str] = ()) -> Branch:
        salt, is_long = key
        name = self._keys[is_long] if salt is None else digest_json([self._keys[is_long], salt])
        return Branch(self._store._location, name, tokens.astype("<i8"), sorted(documents))

    @torch.no_grad()
    def _load(self, key: Key, tokens: Tokens, shortest: int) -> Loaded:
        branch = self._branch(key, tokens)
        try:
            with self._store._or_warn("read"):
                return Loaded(load_prefix(branch, tokens, self._settings, self._devices, shortest), branch.length)
        except (OutOfPages, torch.OutOfMemoryError):
            return Loaded(None, branch.length, True)
        except Exception as error:
            self._warn("read", error)
        return Loaded()

    @torch.no_grad()
    def _write_backlog(self) -> None:
        while True:
            with self._lock:
                self._writing, self._is_writer_busy = None, bool(self._backlog)
                if not self._backlog:
                    return
                self._writing = self._backlog.pop(name := next(iter(self._backlog)))
                documents = self._names.pop(name)
            try:
                self._write(name[0], self._writing, documents)
            except Exception as error:
                self._warn("written", error)

    def _write(self, key: Key, sequence: Sequence, documents: Collection[str]) -> None:
        marks = [x.mark for x in sequence.recurrent.regular if x.mark < sequence.length] if sequence.recurrent else []
        earlier = [prefix for mark in marks if (prefix := shareable_prefix(sequence, mark))]
        self._store._store(self._branch(key, sequence.token_ids, documents), self._model_name, sequence, earlier)

    def _warn(self, verb: str, error: Exception) -> None:
        warnings.warn(f"The store {self._store} cannot be {verb} ({error!r}). Going on without it.", stacklevel=1)
