"""Reads a document once, and answers any number of conversations about it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from kvfold.cache.sharing import shared_tokens
from kvfold.errors import InvalidInput
from kvfold.hf.answers import Answer, stream_answer
from kvfold.hf.caching.cache import Cache
from kvfold.hf.caching.prefill import prefill
from kvfold.hf.caching.prefix_store import PrefixStore
from kvfold.hf.model import check_context, context_length, rope_switch, text_config
from kvfold.text.prompts import Prompts


class Reader:
    def __init__(self, model: Any, prompts: Prompts) -> None:
        self.model, self.prompts, self.tokenizer, self.config = model, prompts, prompts.tokenizer, text_config(model)
        self.prefix = self.prompts.prefix()
        check_context(self.config, len(self.prefix))

    def read(self, cache: Cache, progress: bool = True) -> Cache:
        """Fills an empty cache with the document."""
        ids, inputs = torch.tensor([self.prefix], dtype=torch.long), self.prompts.model_inputs(len(self.prefix))
        return prefill(self.model, ids, cache, model_inputs=inputs, progress=progress)

    def read_stored(self, store: PrefixStore, cache_options: dict[str, Any], progress: bool = True) -> Cache:
        """A cache of the document, with as much as possible taken from the store."""
        ids = torch.tensor([[*self.prefix, 0]])  # the store leaves out the last token
        inputs = self.prompts.model_inputs(ids.shape[1])
        return store.prefill(self.model, ids, model_inputs=inputs, progress=progress, **cache_options)

    def room_after(self, prompt: list[int]) -> int | None:
        """How many tokens the model's context leaves for an answer."""
        check_context(self.config, len(prompt))
        context = context_length(self.config)
        return None if context is None else context + 1 - len(prompt)


class Conversation:
    """Turns on a fork of `document_cache`, which holds the reader's prefix and is left as it is."""

    def __init__(self, reader: Reader, document_cache: Cache) -> None:
        self.cache = document_cache
        self._reader, self._document_cache = reader, document_cache
        self._cached = reader.prefix
        self._turns: list[str] = []

    def ask(
        self,
        question: str,
        max_new_tokens: int,
        show: Callable[[str], object] = len,
        show_reasoning: Callable[[str], object] = len,
        sampling: Mapping[str, float] = {},
    ) -> Answer:
        """A question that fails or is interrupted leaves the conversation as it was."""
        reader = self._reader
        prompt = reader.prompts.conversation([*self._turns, question])
        limit = min(max_new_tokens, reader.room_after(prompt) or max_new_tokens)
        cache = self.cache_for(prompt)
        answer = stream_answer(reader.model, reader.tokenizer, prompt, cache, limit, show, show_reasoning, sampling)
        self.cache, self._cached = cache, (prompt + answer.token_ids)[: cache.get_seq_length()]
        self._turns += question, answer.text
        return answer

    def cache_for(self, prompt: list[int]) -> Cache:
        """Chat templates may rewrite earlier turns, so the cached tokens are not always a prefix."""
        switch = rope_switch(self._reader.config)
        for cache, cached in ((self.cache, self._cached), (self._document_cache, self._reader.prefix)):
            fork, shared = cache.fork(), shared_tokens(cached, prompt[:-1])
            try:
                fork.crop(shared - len(cached))
            except InvalidInput:
                continue  # those pages are gone
            if switch is None or not shared <= switch < len(prompt):
                return fork
        fork.reset()
        if self._reader.prompts.images_end:  # generate() is given only their placeholders
            ids, inputs = torch.tensor([prompt[:-1]]), self._reader.prompts.model_inputs(len(prompt) - 1)
            prefill(self._reader.model, ids, fork, model_inputs=inputs, progress=False)
        return fork
