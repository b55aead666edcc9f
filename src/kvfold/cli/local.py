"""`ask` with the model in this process."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from kvfold.cli.asking import Documents, Manner, Reply, Show
from kvfold.cli.output import ReadingProgress, note
from kvfold.documents.parts import Part, cut_into_parts, part_text
from kvfold.documents.sources import join_sources
from kvfold.errors import InvalidInput
from kvfold.hf import loading
from kvfold.hf.caching.prefix_store import PrefixStore
from kvfold.hf.images.prompts import ImagePrompts
from kvfold.serving.answers import Answerer
from kvfold.serving.engine import Engine
from kvfold.serving.in_parts import answer_in_parts, default_part_tokens, question_for_a_part
from kvfold.serving.requests import Sampling
from kvfold.setting import Setting
from kvfold.sizes import readable_bytes
from kvfold.storage.prefixes.choice import StoreChoice
from kvfold.text.prompts import Prompts, check_prompts
from kvfold.text.replies import sampling_defaults
from kvfold.text.tokens import encode_text

_TOO_LONG = "A part and the question together are longer than the model's context."


class ModelChoice(NamedTuple):
    name: str
    dtype: str
    device: str
    weights: str | None
    setting: Setting
    store: StoreChoice | None
    draft: bool


class InParts(NamedTuple):
    tokens: int | None  # None cuts only a text that does not fit


class LocalModel:
    """The weights load when the first documents are known to fit. `resources` closes the engine."""

    def __init__(
        self,
        choice: ModelChoice,
        manner: Manner,
        questions: Sequence[str],
        in_parts: InParts | None,
        resources: ExitStack,
    ) -> None:
        self._choice, self._manner, self._questions = choice, manner, questions
        self._in_parts, self._resources = in_parts, resources
        loading.quieten_transformers()
        self._tokenizer = loading.load_tokenizer(choice.name)
        self.context = loading.load_context_length(choice.name)
        self._engine: Engine | None = None
        self._sampling, self._sees_images, self._has_named_store = Sampling(), False, False
        self._answerers: list[Answerer] = []
        self._parts: list[Part] = []  # none if the text is read whole
        self._reused = 0

    def read(self, documents: Documents) -> None:
        if documents.images and self._engine and not self._sees_images:
            raise InvalidInput("The model was loaded for text only. Start the chat with an image to add others.")
        parts, prompts = self._plan(documents)
        engine = self._engine = self._engine or self._start(prompts[0].tokenizer, documents)
        answerers = [Answerer(engine, each, documents.paths) for each in prompts]
        reused = self._read(engine, answerers, bool(documents.images)) if documents.paths else 0
        self._answerers, self._parts, self._reused = answerers, parts, reused

    def ask(self, turns: Sequence[str], show: Show, show_reasoning: Show) -> Reply:
        options, files = (self._manner.max_new_tokens, self._sampling), None
        if self._parts:
            parts = list(zip(self._parts, self._answerers, strict=True))
            answer, files = answer_in_parts(parts, self._without_documents(), turns, *options, show, show_reasoning)
        else:
            answer = self._answerers[0].submit(turns, *options, not self._questions).wait(show, show_reasoning)
        stats = answer.cache if self._parts else replace(answer.cache, reused_tokens=self._reused)
        remark = f"{len(self._parts)} parts asked" if self._parts else f"{readable_bytes(stats.nbytes)} held"
        times = answer.first_token_seconds, answer.tokens_per_second
        ending = answer.new_tokens, answer.finish_reason == "length"
        return Reply(answer.text, answer.reasoning, *ending, *times, asdict(stats), remark, answer.tokens_used, files)

    def _plan(self, documents: Documents) -> tuple[list[Part], list[Prompts]]:
        """Raises if anything is beyond the context."""
        sources, in_parts = documents.sources, self._in_parts if documents.sources else None
        if not (in_parts and in_parts.tokens):
            try:
                check_prompts(whole := self._prompts(join_sources(sources), documents), sources, self._questions)
                if not in_parts or len(whole.prefix()) + self._manner.max_new_tokens < (self.context or sys.maxsize):
                    return [], [whole]
            except InvalidInput as error:
                if documents.images or not sources:
                    raise
                if not in_parts:
                    raise InvalidInput(f"{error} --in-parts reads a text of any length, a part at a time.") from error
        limit = in_parts.tokens or default_part_tokens(self.context)
        if self.context and limit >= self.context:
            raise InvalidInput(f"--part-tokens must be less than the model's context of {self.context:,} tokens.")
        parts = cut_into_parts(sources, lambda text: len(encode_text(self._tokenizer, text)), limit)
        prompts = [self._prompts(part_text(part), documents) for part in parts]
        for part, each in zip(parts, prompts, strict=True):
            try:
                check_prompts(each, part, [question_for_a_part(max(self._questions, key=len, default="?"), part)])
            except InvalidInput as error:
                raise InvalidInput(f"{_TOO_LONG} Shorten it, or lower --part-tokens.") from error
        return parts, prompts

    def _prompts(self, text: str, documents: Documents | None = None) -> Prompts:
        store = self._choice.store
        memos = store.memos().about(documents.paths[0]) if store and documents and documents.paths else None
        shared = text, self.context, memos, self._manner.system, self._manner.thinking
        if documents and documents.images:
            return ImagePrompts(loading.load_processor(self._choice.name), documents.images, *shared)
        return Prompts(self._tokenizer, *shared)

    def _without_documents(self) -> Answerer:
        assert self._engine is not None
        return Answerer(self._engine, self._prompts(""))

    def _start(self, tokenizer: Any, documents: Documents) -> Engine:
        choice, self._sees_images = self._choice, bool(documents.images)
        model = loading.load_model(choice.name, choice.dtype, choice.device, choice.weights, images=self._sees_images)
        # As on the server, what is not given is the checkpoint's choice.
        controls: dict[str, Any] = {**sampling_defaults(model), **self._manner.sampling}
        self._sampling = Sampling(**controls)
        store = PrefixStore(*choice.store) if choice.store else None
        # Parts that do not fit in the engine's share of memory wait in the store.
        max_bytes = None if self._in_parts and store else sys.maxsize
        engine = Engine(model, tokenizer, choice.setting, store, max_bytes, max_waiting=sys.maxsize, draft=choice.draft)
        return self._resources.enter_context(engine)

    def _read(self, engine: Engine, answerers: list[Answerer], has_images: bool) -> int:
        """Returns how many tokens were reused."""
        if (store := self._choice.store) and not self._has_named_store:
            limit = "" if store.max_bytes is None else f", up to {readable_bytes(store.max_bytes)}"
            note(f"Keeping what is read in {PrefixStore(*store)}{limit}. --no-store turns that off.")
            self._has_named_store = True
        if not (tokens := sum(len(each.prefix) for each in answerers)):
            return 0
        began, stats = time.perf_counter(), []
        with ReadingProgress(tokens) as progress:
            for number, answerer in enumerate(answerers, 1):
                progress.begin("Reading" + f" part {number} of {len(answerers)}" * (len(answerers) > 1))
                stats.append(answerer.read(progress.reach))
                progress.end(len(answerer.prefix), stats[-1].reused_tokens)
        engine.flush()
        seconds, reused = time.perf_counter() - began, sum(each.reused_tokens for each in stats)
        summary, size = str(stats[0]), sum(each.nbytes for each in stats)
        if len(stats) > 1:
            kept = sum(x.reused_tokens >= len(each.prefix) - 1 for x, each in zip(stats, answerers, strict=True))
            summary = f"{len(stats):,} parts ({kept:,} reused), {tokens:,} tokens, {readable_bytes(size)}"
            summary += f", {reused:,} tokens reused" * bool(reused)
        what = "files" if has_images else "text"
        note(f"Read the {what} in {seconds:.1f} s ({tokens / seconds:,.0f} tokens/s): {summary}")
        if len(stats) > 1 and store and store.max_bytes is not None and size > store.max_bytes:
            note("The parts take more than the store's limit, so some will be read again. Raise that limit.")
        return reused
