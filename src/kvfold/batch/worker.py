"""Holds a model, and the document that it read last."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from kvfold.batch.questions import answer_questions
from kvfold.batch.results import Outcome
from kvfold.errors import KVFoldError
from kvfold.hf.caching.prefix_store import PrefixStore
from kvfold.hf.loading import load_model, load_tokenizer, quieten_transformers
from kvfold.serving.answers import Answerer
from kvfold.serving.engine import Engine
from kvfold.setting import Setting
from kvfold.storage.prefixes.choice import StoreChoice
from kvfold.text.prompts import Prompts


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
    draft: bool = True


class Worker:
    def __init__(self, recipe: Recipe) -> None:
        quieten_transformers()
        self._max_new_tokens = recipe.max_new_tokens
        store = None if recipe.store is None else PrefixStore(*recipe.store)
        self._memos = None if recipe.store is None else recipe.store.memos()
        self._tokenizer = load_tokenizer(recipe.model)
        self._model = load_model(recipe.model, recipe.dtype, recipe.device, recipe.weights)
        # Only one document is held at a time, and it may take all the memory that there is.
        limits = dict.fromkeys(("max_bytes", "max_running", "max_waiting"), sys.maxsize)
        self._engine = Engine(self._model, self._tokenizer, recipe.setting, store, draft=recipe.draft, **limits)
        self._last: tuple[str, Prompts] | None = None

    def answer(self, text: str, questions: Sequence[str], documents: Sequence[str] = ()) -> list[Outcome]:
        try:
            if self._last is None or self._last[0] != text:
                self._engine.forget()
                self._last = text, Prompts(self._tokenizer, text, self._engine.context_length, self._memos)
            answerer = Answerer(self._engine, self._last[1], documents)
            outcomes = answer_questions(answerer, questions, self._max_new_tokens)
        except KVFoldError as error:
            return [{"error": str(error)}] * len(questions)
        self._engine.flush()  # other workers may now be given this document
        return outcomes

    def close(self) -> None:
        self._engine.close(0)
