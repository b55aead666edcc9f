"""The prefix store, for a model: reuses the longest prefix of a prompt that was read before."""

import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kvfold.cache.sequence import Sequence, total_bytes
from kvfold.cache.settings import Settings
from kvfold.cache.sharing import Tokens, shareable_prefix, shortest_usable
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.formats import PAGE_TOKENS
from kvfold.hf.attaching.steps import attachment_of
from kvfold.hf.caching.cache import Cache, setting_options
from kvfold.hf.caching.prefill import mask_among, read_prompt
from kvfold.hf.caching.tokens import first_invocation
from kvfold.hf.identity import store_keys
from kvfold.hf.images.media import MediaPrompt
from kvfold.hf.model import (
    check_context,
    checked_ids,
    input_device,
    invocations,
    last_logits_only,
    layer_devices,
    outer_model,
)
from kvfold.runtime.feed import DOCUMENT_TOKENS
from kvfold.runtime.prefixes import LivePrefixes
from kvfold.setting import Setting
from kvfold.sizes import parse_size
from kvfold.storage.cache_file import Rows
from kvfold.storage.policies import is_built_in
from kvfold.storage.prefixes.entries import checkpoints, load_prefix, store_prefix
from kvfold.storage.prefixes.inventory import SizeLimit
from kvfold.storage.prefixes.locations import open_location
from kvfold.storage.prefixes.tree import Branch


@dataclass(frozen=True, eq=False)
class _Live:
    """A sequence as the store returned it. That cache and its forks keep this alive, and the store does not."""

    key: tuple[str, str, torch.device]
    sequence: Sequence


class PrefixStore:
    """Caches of the prompts that were read, in a folder or at an fsspec URL. Threads and processes can share it.

    Past `max_bytes`, the least recently used are dropped. `storage_options` go to fsspec.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        max_bytes: int | str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._max_bytes = None if max_bytes is None else parse_size(max_bytes, "max_bytes")
        self._location = open_location(location, storage_options)
        self._live: set[weakref.ref[_Live]] = set()

    def __str__(self) -> str:
        return str(self._location)

    def __repr__(self) -> str:
        return f"kvfold.PrefixStore({str(self)!r}, max_bytes={self._max_bytes})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_live": set()}

    @torch.no_grad()
    def prefill(
        self,
        model: nn.Module,
        input_ids: Tensor,
        *,
        setting: str | Setting | None = None,
        tokenizer: Any = None,
        model_inputs: Mapping[str, Any] | None = None,
        progress: bool = True,
        **cache_options: Any,
    ) -> Cache:
        """A `Cache(model, **cache_options)` of all but the last of `input_ids`, ready for generate().

        With a `setting`, it is made as `Cache.from_setting` makes it. `model_inputs` are a processor's outputs for the
        prompt's images. A store that fails costs a warning and the time to compute the cache.
        """
        if setting is not None:
            cache_options = setting_options(setting, tokenizer, cache_options)
        cache, outer = Cache(model, **cache_options), outer_model(model)
        cache.state.check_model(outer)
        ids = checked_ids(input_ids, outer)
        if len(ids) != 1 or not ids.shape[1]:
            raise InvalidInput(f"A store takes one prompt with no padding, [1, tokens], not {list(ids.shape)}.")
        if (mask := mask_among(model_inputs)) is not None and not torch.as_tensor(mask).all():
            raise InvalidInput("A store takes one prompt with no padding, and this attention_mask marks some.")
        media = MediaPrompt.checked(outer, ids, model_inputs)
        ids = ids[:, :-1].to(input_device(outer))
        check_context(attachment_of(outer).config, length := ids.shape[1])
        tokens = (ids[0].cpu().numpy() if media is None else media.ids[0, :-1]).astype("<i8")
        try:
            keys = prompt_keys(outer, cache.state.settings, tokens[None], length) if length else []
        except UnsupportedModel as error:
            warnings.warn(f"The store is not used. {error}", stacklevel=3)
            keys = []
        if not keys:
            return read_prompt(model, ids, cache, media, progress=progress)

        # Shared pages would count against the limits of both caches.
        is_shared, key = (
            cache.state.settings.pools.budget.limit is None,
            (keys[0], cache.state.backend.name, outer.device),
        )
        found = self._find_live(key, tokens, shortest_usable(cache.state.settings, length)) if is_shared else None
        if found:
            cache.state.settings = found.settings
        kept = read_rest(model, cache, ids, media, tokens, keys, self, found, progress=progress)[-1]
        if is_shared:
            vars(cache)["_live_prefix"] = live = _Live(key, kept)
            self._live.add(weakref.ref(live, self._live.discard))
        return cache

    def _find_live(self, key: object, tokens: Tokens, shortest: int) -> Sequence | None:
        candidates = [live.sequence for reference in self._live.copy() if (live := reference()) and live.key == key]
        return LivePrefixes().find(None, tokens, shortest, also=candidates)

    def _longest_match(self, key: str, tokens: Tokens) -> int:
        branch = Branch(self._location, key, tokens)
        with suppress(OSError):  # reading the prefix will warn
            branch.follow()
        return branch.length

    def _store(self, branch: Branch, model_name: str, sequence: Sequence, earlier: list[Sequence]) -> None:
        limit = self._max_bytes
        if limit is not None and (size := total_bytes([sequence])) > limit:
            message = f"The cache takes {size:,} bytes, and the store's limit is {limit:,}, so it is not stored."
            warnings.warn(message, stacklevel=5)
            return
        with self._or_warn("written"):
            if store_prefix(branch, model_name, sequence, earlier) and limit is not None:
                SizeLimit(self._location, limit).record(branch.written_bytes, size)

    @contextmanager
    def _or_warn(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = (error.strerror or str(error)).rstrip(".")
            warnings.warn(f"The store {self._location} cannot be {verb} ({cause}). Going on without it.", stacklevel=1)


def prompt_keys(model: Any, settings: Settings, rows: Tokens, length: int) -> list[str]:
    """What the first `length` tokens of these prompts may be shared under. Raises if they may not."""
    if settings.evict and not is_built_in(settings.evict):
        problem = f"It cannot tell when the code of {type(settings.evict).__name__} changes. Use cache.save() instead."
    elif (base := settings.model.rope_base) is not None and length >= base:
        problem = f"From {base:,} tokens on, dynamic RoPE makes every key depend on the prompt's length."
    elif any(first_invocation(row, invocation) < len(row) for invocation in invocations(model) for row in rows):
        problem = "An activated LoRA makes a token's keys depend on the invocations after it."
    else:
        return store_keys(model, settings, length)
    raise UnsupportedModel(problem)


def read_rest(
    model: nn.Module,
    cache: Cache,
    ids: Tensor,
    media: MediaPrompt | None,
    tokens: Tokens,
    keys: list[str],
    store: PrefixStore | None,
    found: Sequence | None,
    shared: int = 0,
    progress: bool = False,
) -> list[Sequence]:
    """Fills an empty cache with one prompt, going on from what was `found` in memory or from a longer stored prefix.

    The prompt parts from those in memory after `shared` tokens. Returns the prefixes worth keeping, longest last.
    """
    settings, length, branch, is_reachable = cache.state.settings, len(tokens), None, False
    if store is not None:
        branches, shortest = [Branch(store._location, key, tokens) for key in keys], shortest_usable(settings, length)
        with store._or_warn("read"):
            for branch in branches:
                if found:  # sharing pages is worth computing a few tokens
                    shortest = found.length + (1 if settings.compressed else PAGE_TOKENS)
                found = load_prefix(branch, tokens, settings, layer_devices(model), shortest) or found
            is_reachable = True
        branch, shared = branches[0], max(shared, branches[0].length)
    reused = found.length if found else 0
    if found:
        cache.state.rows = Rows([media.placed(found) if media else found], reused, reused=reused)
    cache.state.check_limit(cache.state.rows)
    del found

    # After a KVzip document, a question is read as generate() would read it, and is not kept.
    is_question = bool(settings.compressed and reused and length - reused < DOCUMENT_TOKENS)
    stops = checkpoints(settings, reused, shared, length) if settings.pools.budget.limit is None else []
    earlier = [] if is_question else _compute(model, ids, cache, media, stops, progress)
    whole = cache.state.rows.sequences[0]
    if store is not None and branch is not None and is_reachable:
        branch.shorten(whole.length)
        store._store(branch, str(outer_model(model).name_or_path), whole, earlier)
    if is_question and reused < length:
        cache.state.media = media
        model(input_ids=ids[:, reused:], cache=cache, use_cache=True, **last_logits_only(outer_model(model)))
        cache.state.media = None
    return [*(prefix for prefix in earlier if prefix.length in stops), whole]


def _compute(
    model: nn.Module, ids: Tensor, cache: Cache, media: MediaPrompt | None, stops: list[int], progress: bool
) -> list[Sequence]:
    """Fills the cache, and returns its new prefixes at `stops` and at the snapshots of recurrent layers."""
    reused, prefixes = cache.state.rows.columns, {}
    for stop in [*stops, ids.shape[1]]:
        if stop > cache.state.rows.columns:
            read_prompt(model, ids[:, cache.state.rows.columns : stop], cache, media, progress=progress)
        if stop in stops:
            prefixes[stop] = cache.state.rows.sequences[0]
    whole = cache.state.rows.sequences[0]
    for snapshot in whole.recurrent.regular if whole.recurrent else ():
        if reused < snapshot.mark < whole.length and (prefix := shareable_prefix(whole, snapshot.mark)):
            prefixes.setdefault(snapshot.mark, prefix)
    return list(prefixes.values())
