"""Holds a model, and the document that it read last."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvfold.batch.questions import answer_questions
from kvfold.batch.results import Outcome
from kvfold.errors import KVFoldError
from kvfold.hf.cache import Cache
from kvfold.hf.loading import load_model, load_tokenizer, quieten_transformers
from kvfold.hf.prefix_store import PrefixStore
from kvfold.reader import Reader
from kvfold.setting import Setting
from kvfold.storage.prefixes.choice import StoreChoice


@dataclass(frozen=True)
class Recipe:
    """All that a worker on another machine needs."""

    model: str
    setting: Setting
    max_new_tokens: int
    dtype: str
    device: str
    store: StoreChoice | None
    weights: str | None = None


class Worker:
    def __init__(self, recipe: Recipe) -> None:
        quieten_transformers()
        self._max_new_tokens = recipe.max_new_tokens
        self._store = None if recipe.store is None else PrefixStore(*recipe.store)
        self._memos = None if recipe.store is None else recipe.store.memos()
        self._tokenizer = load_tokenizer(recipe.model)
        self._model = load_model(recipe.model, recipe.dtype, recipe.device, recipe.weights)
        self._options = recipe.setting.cache_options(self._tokenizer)
        Cache(self._model, **self._options)  # a setting that cannot work stops the job, and is no row's error
        self._last: tuple[str, Reader, Cache] | None = None

    def answer(self, text: str, questions: Sequence[str]) -> list[Outcome]:
        try:
            if self._last is None or self._last[0] != text:
                self._last = None  # frees its pages first
                self._last = text, *self._read(text)
            return answer_questions(*self._last[1:], questions, self._max_new_tokens)
        except KVFoldError as error:
            return [{"error": str(error)}] * len(questions)
        except torch.OutOfMemoryError:
            return [{"error": "The device ran out of memory. Try a smaller --batch-size or --format."}] * len(questions)

    def _read(self, text: str) -> tuple[Reader, Cache]:
        reader = Reader(self._model, self._tokenizer, text, self._memos)
        if self._store is None:
            return reader, reader.read(Cache(self._model, **self._options), progress=False)
        return reader, reader.read_stored(self._store, self._options, progress=False)
