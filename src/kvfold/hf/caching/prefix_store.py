"""The prefix store, for a model: reuses the longest prefix of a prompt that was read before."""

import os
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kvfold.cache.sequence import Sequence
from kvfold.cache.settings import Settings
from kvfold.cache.sharing import Tokens, shortest_usable
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.attaching.steps import attachment_of
from kvfold.hf.caching.cache import Cache, setting_options
from kvfold.hf.caching.prefill import mask_among, read_prompt
from kvfold.hf.caching.tokens import first_invocation
from kvfold.hf.identity import store_keys
from kvfold.hf.images.media import MediaPrompt
from kvfold.hf.model import (
    check_context,
    checked_ids,
    end_tokens,
    input_device,
    invocations,
    last_logits_only,
    layer_devices,
    outer_model,
)
from kvfold.runtime.prefix_files import PrefixFiles
from kvfold.runtime.prefixes import Key, Match, Origin, PrefixCache
from kvfold.setting import Setting
from kvfold.sizes import parse_size
from kvfold.storage.cache_file import Rows
from kvfold.storage.policies import is_built_in
from kvfold.storage.prefixes.locations import open_location


@dataclass(frozen=True, eq=False)
class _Live:
    """A sequence as the store returned it. That cache and its forks keep this alive, and the store does not."""

    key: Key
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
        limit = None if max_bytes is None else parse_size(max_bytes, "max_bytes")
        self.files = PrefixFiles(open_location(location, storage_options), limit)
        self._live: set[weakref.ref[_Live]] = set()

    def __str__(self) -> str:
        return str(self.files.location)

    def __repr__(self) -> str:
        return f"kvfold.PrefixStore({str(self)!r}, max_bytes={self.files.max_bytes})"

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

        key = Key((keys[0], cache.state.backend.name, outer.device), tuple(keys))
        is_shared = cache.state.settings.pools.budget.limit is None  # or pages would count against two limits
        live = (x.sequence for reference in self._live.copy() if is_shared and (x := reference()) and x.key == key)
        prefixes = prefix_cache(model, cache.state.settings, self)
        kept = read_reusing(model, cache, ids, media, tokens, prefixes, key, live, progress)
        if is_shared:
            cache.state.shared_prefix = own = _Live(key, kept)
            self._live.add(weakref.ref(own, self._live.discard))
        return cache


def prefix_cache(
    model: nn.Module, settings: Settings, store: PrefixStore | None, limit: int | None = None
) -> PrefixCache:
    outer = outer_model(model)
    ends = end_tokens(outer) if outer.can_generate() else frozenset()
    origin = Origin(settings, str(outer.name_or_path), layer_devices(model), ends)
    return PrefixCache(origin, store.files if store else None, limit)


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


def read_reusing(
    model: nn.Module,
    cache: Cache,
    ids: Tensor,
    media: MediaPrompt | None,
    tokens: Tokens,
    prefixes: PrefixCache,
    key: Key,
    also: Iterable[Sequence] = (),
    progress: bool = False,
) -> Sequence:
    """Fills an empty cache with one prompt, and gives `prefixes` what is new. Returns the longest that it gave."""
    state, length, shortest = cache.state, len(tokens), shortest_usable(cache.state.settings, len(tokens))
    match = prefixes.match(key, tokens, shortest, also)
    stored = prefixes.load(key, tokens, shortest, match.length)
    match, branch = Match(stored.sequence or match.sequence, max(stored.known, match.known)), stored.branch
    is_limited = state.settings.pools.budget.limit is not None  # then earlier stops would count against its limit
    stops = prefixes.stops(tokens, [length] if is_limited else [], shortest, match)
    if not state.settings.compressed:
        stops = {length} if is_limited else {*stops, length}
    if match.sequence is not None:
        state.settings, found = match.sequence.settings, media.placed(match.sequence) if media else match.sequence
        state.rows = Rows([found], found.length, reused=found.length)
        del found
    del match, stored
    state.check_limit(state.rows)
    kept = []
    for stop in sorted(stops):
        if stop > state.rows.columns:
            read_prompt(model, ids[:, state.rows.columns : stop], cache, media, progress=progress)
        kept.append(prefixes.keep(key, state.rows.sequences[0], is_stop=True) or state.rows.sequences[0])
    if branch is not None:
        prefixes.save(key, kept[-1], kept[:-1], branch=branch)
    if state.rows.columns < length:  # a question after a document is read as generate() would read it, and is not kept
        state.media = media
        model(
            input_ids=ids[:, state.rows.columns :], cache=cache, use_cache=True, **last_logits_only(outer_model(model))
        )
        state.media = None
    return kept[-1]
