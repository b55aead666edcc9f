"""The prefix store, for a model: reuses the longest prefix of a prompt that was read before."""

import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kvfold.cache.sequence import Sequence, total_bytes
from kvfold.cache.settings import Settings
from kvfold.cache.sharing import shareable_prefix, shortest_usable
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.formats import PAGE_TOKENS
from kvfold.hf.cache import Cache, setting_options
from kvfold.hf.identity import store_keys
from kvfold.hf.media import MediaPrompt
from kvfold.hf.model import check_context, checked_ids, input_device, invocations, layer_devices, outer_model
from kvfold.hf.prefill import mask_among, read_prompt
from kvfold.hf.steps import attachment_of
from kvfold.hf.tokens import first_invocation
from kvfold.runtime.feed import DOCUMENT_TOKENS
from kvfold.setting import Setting
from kvfold.sizes import parse_size
from kvfold.storage.cache_file import Rows
from kvfold.storage.policies import is_built_in
from kvfold.storage.prefixes.entries import checkpoints, load_prefix, store_prefix
from kvfold.storage.prefixes.inventory import SizeLimit
from kvfold.storage.prefixes.locations import open_location
from kvfold.storage.prefixes.tree import Branch, Tokens, shared_tokens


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
        cache._check_model(outer)
        ids = checked_ids(input_ids, outer)
        if len(ids) != 1 or not ids.shape[1]:
            raise InvalidInput(f"A store takes one prompt with no padding, [1, tokens], not {list(ids.shape)}.")
        if (mask := mask_among(model_inputs)) is not None and not torch.as_tensor(mask).all():
            raise InvalidInput("A store takes one prompt with no padding, and this attention_mask marks some.")
        media = MediaPrompt.checked(outer, ids, model_inputs)
        ids = ids[:, :-1].to(input_device(outer))
        check_context(attachment_of(outer).config, length := ids.shape[1])
        tokens = (ids[0].cpu().numpy() if media is None else media.ids[0, :-1]).astype("<i8")
        if not length or not (keys := _keys(outer, cache._settings, tokens)):
            return read_prompt(model, ids, cache, media, progress=progress)

        live_key, shortest = (keys[0], cache._backend, outer.device), shortest_usable(cache._settings, length)
        # Shared pages would count against the limits of both caches.
        is_shared = cache._settings.pools.budget.limit is None
        if found := self._find_live(live_key, tokens, shortest) if is_shared else None:
            cache._settings = found.settings
        settings, is_reachable = cache._settings, False
        branches = [Branch(self._location, key, tokens) for key in keys]
        with self._or_warn("read"):
            for branch in branches:
                if found:  # sharing pages is worth computing a few tokens
                    shortest = found.length + (1 if settings.compressed else PAGE_TOKENS)
                found = load_prefix(branch, tokens, settings, layer_devices(model), shortest) or found
            is_reachable = True
        branch, reused = branches[0], found.length if found else 0
        found = media.placed(found) if media and found else found
        cache._rows = Rows([found], reused, reused=reused) if found else cache._rows
        cache._check_limit(cache._rows)
        del found

        # After a KVzip document, a question is read as generate() would read it, and is not stored.
        if is_question := bool(settings.compressed and reused and length - reused < DOCUMENT_TOKENS):
            branch.shorten(reused)
        stops = checkpoints(settings, reused, branch.length, length) if is_shared else []
        earlier = [] if is_question else _compute(model, ids, cache, media, stops, progress)
        if is_reachable:
            self._store(branch, str(outer.name_or_path), cache._rows.sequences[0], earlier)
        if is_shared:
            vars(cache)["_live_prefix"] = live = _Live(live_key, cache._rows.sequences[0])
            self._live.add(weakref.ref(live, self._live.discard))
        if is_question and reused < length:
            cache._media = media
            model(input_ids=ids[:, reused:], cache=cache, use_cache=True)
            cache._media = None
        return cache

    def _find_live(self, key: object, tokens: Tokens, shortest: int) -> Sequence | None:
        candidates = [live.sequence for reference in self._live.copy() if (live := reference()) and live.key == key]
        found = None
        for shared, whole in sorted(((shared_tokens(x.token_ids, tokens), x) for x in candidates), key=lambda x: -x[0]):
            if shared >= shortest and (prefix := shareable_prefix(whole, shared)) and prefix.length >= shortest:
                found, shortest = prefix, prefix.length + 1
        return found

    def _store(self, branch: Branch, model_name: str, sequence: Sequence, earlier: list[Sequence]) -> None:
        limit = self._max_bytes
        if limit is not None and (size := total_bytes([sequence])) > limit:
            message = f"The cache takes {size:,} bytes, and the store's limit is {limit:,}, so it is not stored."
            warnings.warn(message, stacklevel=4)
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


def _keys(model: Any, settings: Settings, tokens: Tokens) -> list[str]:
    """What the prompt may be stored under. With none, it is not shared."""
    if settings.evict and not is_built_in(settings.evict):
        problem = f"It cannot tell when the code of {type(settings.evict).__name__} changes. Use cache.save() instead."
    elif (base := settings.model.rope_base) is not None and len(tokens) >= base:
        problem = f"From {base:,} tokens on, dynamic RoPE makes every key depend on the prompt's length."
    elif any(first_invocation(tokens, invocation) < len(tokens) for invocation in invocations(model)):
        problem = "An activated LoRA makes a token's keys depend on the invocations after it."
    else:
        try:
            return store_keys(model, settings, len(tokens))
        except UnsupportedModel as error:
            problem = str(error)
    warnings.warn(f"The store is not used. {problem}", stacklevel=4)
    return []


def _compute(
    model: nn.Module, ids: Tensor, cache: Cache, media: MediaPrompt | None, stops: list[int], progress: bool
) -> list[Sequence]:
    """Fills the cache, and returns its new prefixes at `stops` and at the snapshots of recurrent layers."""
    reused, prefixes = cache._rows.columns, {}
    for stop in [*stops, ids.shape[1]]:
        if stop > cache._rows.columns:
            read_prompt(model, ids[:, cache._rows.columns : stop], cache, media, progress=progress)
        if stop in stops:
            prefixes[stop] = cache._rows.sequences[0]
    whole = cache._rows.sequences[0]
    for snapshot in whole.recurrent.regular if whole.recurrent else ():
        if reused < snapshot.mark < whole.length and (prefix := shareable_prefix(whole, snapshot.mark)):
            prefixes.setdefault(snapshot.mark, prefix)
    return list(prefixes.values())
