"""`ask` with the model in this process."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import NamedTuple

from kvfold.cli.asking import Dialogue, Manner, Reply, Show
from kvfold.cli.output import note
from kvfold.documents.sources import Image, Source, join_sources
from kvfold.hf import loading
from kvfold.hf.caching.cache import Cache
from kvfold.hf.caching.prefix_store import PrefixStore
from kvfold.hf.images.prompts import ImagePrompts
from kvfold.reader import Conversation, Reader
from kvfold.setting import Setting
from kvfold.sizes import readable_bytes
from kvfold.storage.prefixes.choice import StoreChoice
from kvfold.text.prompts import Prompts, check_prompts


class LocalModel(NamedTuple):
    name: str
    dtype: str
    device: str
    weights: str | None
    setting: Setting
    store: StoreChoice | None

    def read(
        self, sources: Sequence[Source], images: Sequence[Image], questions: Sequence[str], manner: Manner
    ) -> Callable[[], Dialogue]:
        """Loads the model and reads the files. Returns what starts a dialogue about them."""
        choice = self.store if sources or images else None
        store, memos = (PrefixStore(*choice), choice.memos()) if choice else (None, None)
        loading.quieten_transformers()
        tokenizer = loading.load_tokenizer(self.name)
        shared = join_sources(sources), loading.load_context_length(self.name), memos, manner.system, manner.thinking
        prompts = (
            ImagePrompts(loading.load_processor(self.name), images, *shared) if images else Prompts(tokenizer, *shared)
        )
        check_prompts(prompts, sources, questions)
        model = loading.load_model(self.name, self.dtype, self.device, self.weights, images=bool(images))
        reader = Reader(model, prompts)

        began, options = time.perf_counter(), self.setting.cache_options(prompts.tokenizer)
        cache = Cache(model, **options)
        if choice and store:
            limit = "" if choice.max_bytes is None else f", up to {readable_bytes(choice.max_bytes)}"
            note(f"Keeping what is read in {store}{limit}. --no-store turns that off.")
            cache = reader.read_stored(store, options)
        else:
            reader.read(cache)
        if sources or images:
            seconds, what = time.perf_counter() - began, "files" if images else "text"
            note(f"Read the {what} in {seconds:.1f} s ({len(reader.prefix) / seconds:,.0f} tokens/s): {cache.stats()}")
        return lambda: _LocalDialogue(Conversation(reader, cache), manner)


class _LocalDialogue:
    def __init__(self, conversation: Conversation, manner: Manner) -> None:
        self._conversation, self._manner = conversation, manner

    def ask(self, question: str, show: Show, show_reasoning: Show) -> Reply:
        manner = self._manner
        answer = self._conversation.ask(question, manner.max_new_tokens, show, show_reasoning, manner.sampling)
        stats, times = self._conversation.cache.stats(), (answer.first_token_seconds, answer.tokens_per_second)
        held = f"{readable_bytes(stats.nbytes)} held"
        return Reply(answer.text, answer.reasoning, len(answer.token_ids), *times, asdict(stats), held)
