"""Reuses the longest prefix of a prompt that was read before."""

import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kvfold.checks import whole_number
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.formats import PAGE_TOKENS
from kvfold.hf.cache import Cache
from kvfold.hf.digest import digest_of
from kvfold.hf.model.context import check_context, rope_switch
from kvfold.hf.model.parts import forget_images, input_device, outer_model
from kvfold.hf.passes.inputs import checked_ids
from kvfold.hf.passes.timing import DOCUMENT_TOKENS
from kvfold.hf.prefill import prefill
from kvfold.hf.reuse.entries import load_prefix, store_prefix
from kvfold.hf.reuse.rules import cut, needs_state, shortest_usable, store_key
from kvfold.hf.settings import Settings
from kvfold.hf.state import State
from kvfold.storage.policies import is_built_in
from kvfold.storage.prefixes.blocks import BLOCK_TOKENS
from kvfold.storage.prefixes.inventory import prune
from kvfold.storage.prefixes.locations import open_location
from kvfold.storage.prefixes.tree import Branch, Tokens, shared_tokens


@dataclass(frozen=True, eq=False)
class _Live:
    """A cache as the store returned it. That cache and its forks keep this alive, and the store does not."""

    key: tuple[str, str, torch.device]
    tokens: Tokens
    settings: Settings
    state: State


class PrefixStore:
    """Caches of the prompts that were read, in a folder or at an fsspec URL. Threads and processes can share it.

    Past `max_bytes`, the least recently used are dropped. `storage_options` go to fsspec.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        max_bytes: int | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._max_bytes = None if max_bytes is None else whole_number("max_bytes", max_bytes, 0)
        self._location = open_location(location, storage_options)
        self._live: weakref.WeakSet[_Live] = weakref.WeakSet()
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return str(self._location)

    def __repr__(self) -> str:
        return f"kvfold.PrefixStore({str(self)!r}, max_bytes={self._max_bytes})"

    @torch.no_grad()
    def prefill(self, model: nn.Module, input_ids: Tensor, *, progress: bool = True, **cache_options: Any) -> Cache:
        """A `Cache(model, **cache_options)` of all but the last of `input_ids`, ready for generate().

        A store that fails costs a warning and the time to compute the cache.
        """
        cache, outer = Cache(model, **cache_options), outer_model(model)
        cache._check_model(outer)
        forget_images(outer)
        ids = checked_ids(input_ids, outer)
        if len(ids) != 1 or not ids.shape[1]:
            raise InvalidInput(f"A store takes one prompt with no padding, [1, tokens], not {list(ids.shape)}.")
        ids = ids[:, :-1].to(input_device(outer))
        check_context(cache._config, length := ids.shape[1])
        if not length or (key := _key(model, cache._settings, length)) is None:
            return prefill(model, ids, cache, progress=progress)

        tokens, live_key = ids[0].cpu().numpy().astype("<i8"), (key, cache._backend, outer.device)
        shortest = shortest_usable(cache._settings, length, rope_switch(cache._config))
        # Shared pages would count against the limits of both caches.
        is_shared = cache._settings.store.budget.limit is None
        if is_shared and (found := self._find_live(live_key, tokens, shortest)):
            cache = Cache._from_parts(model, *found)
        settings, branch, is_reachable = cache._settings, Branch(self._location, key, tokens), False
        if held := cache._state.seen:  # sharing pages is worth computing a few tokens
            shortest = held + (1 if settings.compression else PAGE_TOKENS)
        with self._or_warn("read"):
            cache._state = load_prefix(branch, model, settings, shortest) or cache._state
            is_reachable = True
        cache._check_limit(cache._state)
        reused = cache._state.seen
        cache._state = cache._state._replace(reused=reused, digest=digest_of(ids[:, :reused]))

        # After a KVzip document, a question is read as generate() would read it, and is not stored.
        if settings.compression and reused and length - reused < DOCUMENT_TOKENS:
            tokens, earlier = tokens[:reused], []
            branch.shorten(reused)
        else:
            stops = _resting_points(settings, reused, branch.length, length, rope_switch(cache._config))
            earlier = _compute(model, ids, cache, stops if is_shared else [], progress)
        if is_reachable:
            self._store(branch, model, cache, earlier)
        if is_shared:
            vars(cache)["_live_prefix"] = live = _Live(live_key, tokens, settings, cache._state.fork())
            with self._lock:
                self._live.add(live)
        if len(tokens) < length:
            model(input_ids=ids[:, reused:], cache=cache, use_cache=True)
        return cache

    def _find_live(self, key: object, tokens: Tokens, shortest: int) -> tuple[Settings, State] | None:
        with self._lock:
            candidates = [live for live in self._live if live.key == key]
        found = None
        for shared, live in sorted(((shared_tokens(x.tokens, tokens), x) for x in candidates), key=lambda x: -x[0]):
            if shared >= shortest and (state := cut(live.settings, live.state, shared)) and state.seen >= shortest:
                found, shortest = (live.settings, state), state.seen + 1
        return found

    def _store(self, branch: Branch, model: nn.Module, cache: Cache, earlier: list[State]) -> None:
        limit = self._max_bytes
        if limit is not None and (size := cache.nbytes) > limit:
            message = f"The cache takes {size:,} bytes, and the store's limit is {limit:,}, so it is not stored."
            warnings.warn(message, stacklevel=4)
            return
        with self._or_warn("written"):
            if store_prefix(branch, model, cache._settings, cache._state, earlier) and limit is not None:
                prune(self._location, limit)

    @contextmanager
    def _or_warn(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = (error.strerror or str(error)).rstrip(".")
            warnings.warn(f"The store {self._location} cannot be {verb} ({cause}). Going on without it.", stacklevel=1)


def _key(model: nn.Module, settings: Settings, length: int) -> str | None:
    policy = settings.compression and settings.compression.evict
    if policy and not is_built_in(policy):
        problem = f"It cannot tell when the code of {type(policy).__name__} changes. Use cache.save() instead."
    else:
        try:
            return store_key(model, settings, length)
        except UnsupportedModel as error:
            problem = str(error)
    warnings.warn(f"The store is not used. {problem}", stacklevel=4)
    return None


def _resting_points(settings: Settings, reused: int, shared: int, length: int, switch: int | None) -> list[int]:
    """Where the next prompt is likely to differ: where this one left the stored ones, and shortly before its end."""
    if settings.compression or not needs_state(settings):
        return []
    least = max(reused + PAGE_TOKENS, shortest_usable(settings, length, switch))
    return sorted(x for x in {shared, (length - PAGE_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS} if least <= x < length)


def _compute(model: nn.Module, ids: Tensor, cache: Cache, stops: list[int], progress: bool) -> list[State]:
    """Fills the cache, and returns its new states at `stops` and at the snapshots of recurrent layers."""
    reused, states = cache._state.seen, {}
    for stop in [*stops, ids.shape[1]]:
        if stop > cache._state.seen:
            prefill(model, ids[:, cache._state.seen : stop], cache, progress=progress)
        if stop in stops:
            states[stop] = cache._state.fork()
    for snapshot in (snapshot for layer in cache._state.recurrents[:1] for snapshot in layer.regular):
        if reused < snapshot.seen < ids.shape[1] and (state := cut(cache._settings, cache._state, snapshot.seen)):
            states.setdefault(snapshot.seen, state)
    return list(states.values())
