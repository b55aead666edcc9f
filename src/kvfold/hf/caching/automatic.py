"""`attach(model, setting=...)`: gives each generate() that has no cache one, holding what earlier calls have read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvfold.cache.ragged import Mask
from kvfold.cache.recurrent import Recurrent
from kvfold.cache.sequence import Sequence
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.attaching.overrides import Method
from kvfold.hf.caching.arguments import by_name, option, readable_ahead
from kvfold.hf.caching.cache import Cache
from kvfold.hf.caching.generate import generate
from kvfold.hf.caching.padding import padding_of
from kvfold.hf.caching.prefix_store import PrefixStore, prefix_cache, prompt_keys, read_reusing
from kvfold.hf.images.media import MediaPrompt
from kvfold.runtime.prefixes import Key, PrefixCache
from kvfold.storage.cache_file import Rows

# Rows that reuse a prefix are read one by one. A batch of many short prompts is quicker in one pass.
_FEW_ROWS, _SHORT_PROMPT = 4, 128


class _Memory(NamedTuple):
    conditions: object
    empty: Cache  # every call gets a fork of it, so that they share pages
    prefixes: PrefixCache


class _Prompts(NamedTuple):
    ids: Tensor
    real: Mask
    media: MediaPrompt | None
    key: Key


class AutomaticCache:
    """Threads share it with no lock, because sequences are immutable. A copy or a pickle of it starts empty."""

    def __init__(self, options: dict[str, Any], store: PrefixStore | None, max_bytes: int) -> None:
        self._options, self._store, self._max_bytes = options, store, max_bytes
        self._memory: _Memory | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._options, self._store, self._max_bytes)

    def memory_for(self, model: Any) -> _Memory:
        memory, conditions = self._memory, (model.device, model.dtype)
        if memory is None or memory.conditions != conditions or memory.empty.state.outer_model() is not model:
            empty = Cache(model, **self._options)
            prefixes = prefix_cache(model, empty.state.settings, self._store, self._max_bytes)
            memory = self._memory = _Memory(conditions, empty, prefixes)
        return memory

    def generate(self, model: Any, stock: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = by_name(args, kwargs)
        if _has_its_own_cache(model, given):
            return stock(*args, **kwargs)
        memory = self.memory_for(model)
        cache = memory.empty.fork()
        kwargs = {name: x for name, x in kwargs.items() if name != "past_key_values"} | {"cache": cache}
        if option(model, given, "cache_implementation"):  # a checkpoint's default
            kwargs["cache_implementation"] = None
        if (prompts := _reusable(model, cache, given)) is None:
            return generate(model, stock, *args, **kwargs)
        try:
            cache.state.rows = self._read(model, memory, prompts)
            output = generate(model, stock, *args, **kwargs)
            _keep_answers(memory.prefixes, prompts, cache)
        finally:
            self._trim(memory)
        return output

    @torch.no_grad()
    def _read(self, model: Any, memory: _Memory, prompts: _Prompts) -> Rows:
        """All but the last token of each row."""
        real, rows = prompts.real[:, :-1], []
        for ids, marks in zip(prompts.ids[:, :-1], real, strict=True):
            rows.append(self._read_row(model, memory, ids[torch.from_numpy(marks)][None], prompts))
            self._trim(memory)
        columns, sequences = real.shape[1], [row.sequences[0] for row in rows]
        if len(rows) > 1 or not real.all():
            sequences = [_marked(sequence, columns) for sequence in sequences]
        return Rows(sequences, columns, padding_of(real), reused=min(row.reused for row in rows))

    def _read_row(self, model: Any, memory: _Memory, ids: Tensor, prompts: _Prompts) -> Rows:
        cache, media = memory.empty.fork(), prompts.media
        tokens = (ids[0].cpu().numpy() if media is None else media.ids[0, : ids.shape[1]]).astype("<i8")
        read_reusing(model, cache, ids, media, tokens, memory.prefixes, prompts.key)
        return cache.state.rows

    def _trim(self, memory: _Memory) -> None:
        prefixes, pools = memory.prefixes, memory.empty.state.settings.pools
        # The pools' count is quick, but includes the caches that callers hold.
        while prefixes and pools.release() + prefixes.unpaged_bytes() > self._max_bytes:
            if prefixes.nbytes <= self._max_bytes:
                break
            prefixes.drop_oldest()


def _has_its_own_cache(model: Any, given: Mapping[str, Any]) -> bool:
    """An assistant's cache belongs to the model that it assists."""
    is_chosen = given.keys() & {"cache", "past_key_values", "cache_implementation", "custom_generate"}
    return bool(is_chosen or given.get("use_cache") is False or option(model, given, "is_assistant"))


def _reusable(model: Any, cache: Cache, given: Mapping[str, Any]) -> _Prompts | None:
    """None if the call has to be read from its start. It then shares nothing with any other."""
    if (prompts := readable_ahead(model, cache.state.settings, given)) is None:
        return None
    rows, width = prompts.ids.shape
    if rows > _FEW_ROWS and width <= _SHORT_PROMPT:
        return None
    try:
        keys = prompt_keys(model, cache.state.settings, prompts.ids.cpu().numpy(), width - 1)
        return _Prompts(*prompts, Key(keys[0], tuple(keys)))
    except (InvalidInput, UnsupportedModel):
        return None


def _keep_answers(prefixes: PrefixCache, prompts: _Prompts, cache: Cache) -> None:
    """The next turn of a chat begins with them."""
    rows, settings = cache.state.rows, cache.state.settings
    is_steady = settings.model.can_continue(prompts.real.shape[1] - 1, rows.columns)
    if is_steady and len(rows.sequences) == len(prompts.real):
        for sequence in rows.sequences:
            prefixes.keep(prompts.key, sequence if rows.padding is None else _marked(sequence, sequence.length))


def _marked(sequence: Sequence, mark: int) -> Sequence:
    """A batch marks recurrent state by its columns, and a sequence on its own by its tokens."""
    return sequence._replace(recurrent=sequence.recurrent and Recurrent(sequence.recurrent.now._replace(mark=mark)))
