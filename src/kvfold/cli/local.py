"""`ask` with the model in this process."""

import sys
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from kvfold.cli.asking import Dialogue, Manner, Reply, Show
from kvfold.cli.output import note
from kvfold.documents.sources import Image, Source, join_sources
from kvfold.hf import loading
from kvfold.hf.caching.prefix_store import PrefixStore
from kvfold.hf.images.prompts import ImagePrompts
from kvfold.progress import progress_bar
from kvfold.serving.answers import Answerer
from kvfold.serving.engine import Engine
from kvfold.serving.requests import Sampling
from kvfold.setting import Setting
from kvfold.sizes import readable_bytes
from kvfold.storage.prefixes.choice import StoreChoice
from kvfold.text.prompts import Prompts, check_prompts
from kvfold.text.replies import sampling_defaults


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
        engine = Engine(model, prompts.tokenizer, self.setting, store, max_bytes=sys.maxsize)
        answerer, reused = Answerer(engine, prompts), 0
        weakref.finalize(answerer, engine.close, 0)
        if choice and store:
            limit = "" if choice.max_bytes is None else f", up to {readable_bytes(choice.max_bytes)}"
            note(f"Keeping what is read in {store}{limit}. --no-store turns that off.")
        if (sources or images) and answerer.prefix:
            began, tokens = time.perf_counter(), len(answerer.prefix)
            with progress_bar(True) as bar:
                task = bar.add_task("Reading tokens", total=tokens)
                stats = answerer.read(lambda done: bar.update(task, completed=done))
            engine.flush()
            seconds, what, reused = time.perf_counter() - began, "files" if images else "text", stats.reused_tokens
            note(f"Read the {what} in {seconds:.1f} s ({tokens / seconds:,.0f} tokens/s): {stats}")
        # As on the server, what is not given is the checkpoint's choice.
        controls: dict[str, Any] = {**sampling_defaults(model), **manner.sampling}
        return lambda: _LocalDialogue(answerer, manner.max_new_tokens, Sampling(**controls), not questions, reused)


class _LocalDialogue:
    def __init__(self, answerer: Answerer, max_new_tokens: int, sampling: Sampling, is_chat: bool, reused: int) -> None:
        self._answerer, self._options, self._reused = answerer, (max_new_tokens, sampling, is_chat), reused
        self._turns: list[str] = []

    def ask(self, question: str, show: Show, show_reasoning: Show) -> Reply:
        answer = self._answerer.submit([*self._turns, question], *self._options).wait(show, show_reasoning)
        self._turns += question, answer.text
        stats, times = (
            replace(answer.cache, reused_tokens=self._reused),
            (answer.first_token_seconds, answer.tokens_per_second),
        )
        remark = f"{readable_bytes(stats.nbytes)} held"
        if answer.finish_reason == "length":
            remark += "; cut short by --max-new-tokens or the context"
        return Reply(answer.text, answer.reasoning, answer.new_tokens, *times, asdict(stats), remark)
