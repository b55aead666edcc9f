"""`attach(model, setting=...)`: gives each generate() that has no cache one, holding what earlier calls have read."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from kvfold.cache.ragged import Mask
from kvfold.cache.recurrent import Recurrent
from kvfold.cache.sequence import Sequence
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.attaching.overrides import Method
from kvfold.hf.caching.cache import Cache
from kvfold.hf.caching.generate import generate, inferred_mask
from kvfold.hf.caching.padding import padding_of
from kvfold.hf.caching.prefix_store import PrefixStore, prefix_cache, prompt_keys, read_reusing
from kvfold.hf.identity import has_hooked_layers
from kvfold.hf.images.media import MediaPrompt
from kvfold.hf.model import check_context, checked_ids, input_device, text_config
from kvfold.runtime.prefixes import Key, PrefixCache
from kvfold.storage.cache_file import Rows

# Rows that reuse a prefix are read one by one. A batch of many short prompts is quicker in one pass.
_FEW_ROWS, _SHORT_PROMPT = 4, 128

_ARGUMENTS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]
_NOT_FOR_THE_MODEL = {*_ARGUMENTS, "tokenizer", "assistant_tokenizer", "logits_to_keep", "trust_remote_code"}
# With one of these, generate() changes the prompt, feeds all of it anyway, or returns something for each of its tokens.
_NEED_THE_WHOLE_PROMPT = (
    *("token_healing", "assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"),
    *("output_hidden_states", "output_attentions"),
)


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
        given = {name: x for name, x in (*zip(_ARGUMENTS, args, strict=False), *kwargs.items()) if x is not None}
        if _has_its_own_cache(model, given):
            return stock(*args, **kwargs)
        memory = self.memory_for(model)
        cache = memory.empty.fork()
        kwargs = {name: x for name, x in kwargs.items() if name != "past_key_values"} | {"cache": cache}
        if _option(model, given, "cache_implementation"):  # a checkpoint's default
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


def _option(model: Any, given: Mapping[str, Any], name: str) -> Any:
    configs = given.get("generation_config"), model.generation_config
    values = given.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _has_its_own_cache(model: Any, given: Mapping[str, Any]) -> bool:
    """An assistant's cache belongs to the model that it assists."""
    is_chosen = given.keys() & {"cache", "past_key_values", "cache_implementation", "custom_generate"}
    return bool(is_chosen or given.get("use_cache") is False or _option(model, given, "is_assistant"))


def _reusable(model: Any, cache: Cache, given: Mapping[str, Any]) -> _Prompts | None:
    """None if the call has to be read from its start. It then shares nothing with any other."""
    ids, mask = given.get("inputs", given.get("input_ids")), given.get("attention_mask")
    adapter = getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)
    if getattr(adapter, "is_prompt_learning", False) or any(_option(model, given, x) for x in _NEED_THE_WHOLE_PROMPT):
        return None
    if not (isinstance(ids, Tensor) and ids.ndim == 2 and ids.numel()) or has_hooked_layers(model):
        return None
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == ids.shape):
        return None
    (rows, width), settings, tokens = ids.shape, cache.state.settings, ids.cpu().numpy()
    real = inferred_mask(model, tokens, given) if mask is None else mask.bool().cpu().numpy()
    if not real[:, -1].all() or real.sum(1).min() < 2 or (rows > _FEW_ROWS and width <= _SHORT_PROMPT):
        return None
    if not settings.model.can_continue(width - 1 if real.all() else 0, width):
        return None
    check_context(text_config(model), int(real.sum(1).max()))
    options = vars(GenerationConfig()).keys() | _NOT_FOR_THE_MODEL
    try:
        ids = checked_ids(ids, model).to(input_device(model))
        media = MediaPrompt.checked(model, ids, {name: x for name, x in given.items() if name not in options})
        if media is not None and not (rows == 1 and real.all()):
            if not media.is_plain_text or "token_type_ids" in given:
                return None
            media = None
        keys = prompt_keys(model, settings, tokens, width - 1)
        return _Prompts(ids, real, media, Key(keys[0], tuple(keys)))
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
