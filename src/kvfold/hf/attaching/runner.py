"""A model as the engine needs it: bare sequences go in and out, with no `Cache` and no padding."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from kvfold.cache.bundling import summary_bytes
from kvfold.cache.history import History
from kvfold.cache.sequence import Sequence, total_bytes
from kvfold.errors import UnsupportedModel
from kvfold.hf.attaching.attach import attach
from kvfold.hf.attaching.steps import attachment_of, probe, replayed, runnable
from kvfold.hf.caching.cache import Cache
from kvfold.hf.caching.stats import CacheStats, describe
from kvfold.hf.images.media import MediaPrompt
from kvfold.hf.model import end_tokens, input_device, invocations, outer_model, text_config
from kvfold.runtime.compression import apply_changes, plan_changes
from kvfold.setting import Setting
from kvfold.storage.cache_file import Rows


class Runner:
    def __init__(self, model: nn.Module, setting: str | Setting, tokenizer: Any) -> None:
        self.model = outer_model(attach(model))
        if invocations(self.model) or getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise UnsupportedModel("The engine cannot run activated LoRA or prompt tuning. Use generate() for those.")
        if not self.model.can_generate():
            raise UnsupportedModel(f"{type(self.model).__name__} has no language head. Load a causal language model.")
        self.settings = Cache.from_setting(model, setting, tokenizer).state.settings
        self.run = runnable(self.model).run
        self.generation_config = self.model.generation_config
        self.end_tokens = end_tokens(self.model)
        self.vocabulary: int = text_config(model).vocab_size
        # Past its base, dynamic RoPE depends on the other rows of a step.
        self.context = self.settings.model.rope_base or self.settings.model.context
        self._empty = self.settings.empty_histories(probe(self.model))

    def least_bytes(self, tokens: int) -> int:
        """What a prompt of so many tokens takes at the least, before any policy acts on it."""
        whole = [] if self.settings.has_budget else [x for x in self._empty if not x.spec.window]
        return sum(_page_bytes(x) * (tokens // x.spec.body.allocator.page_tokens) for x in whole)

    def likely_bytes(self, tokens: int) -> int:
        """What a sequence takes for reading so many more, with a page of its own to write in."""
        budget = self.settings.evict.budget if self.settings.evict else None
        held = (
            min(tokens, x.spec.window or budget or tokens) // x.spec.body.allocator.page_tokens for x in self._empty
        )
        pages = sum(_page_bytes(x) * (count + 1) for x, count in zip(self._empty, held, strict=True))
        pages += sum(summary_bytes(x, tokens) for x in self._empty)
        return pages + 2 * self.settings.snapshots.row_bytes  # a step holds the old recurrent state and the new

    def media(self, prompt: Any, model_inputs: Mapping[str, Any] | None) -> MediaPrompt | None:
        """Checks a prompt's images against its placeholders. Plain text gives None."""
        if not (model_inputs or attachment_of(self.model).placeholders):
            return None
        return MediaPrompt.checked(self.model, torch.as_tensor(prompt)[None], model_inputs)

    @property
    def is_native(self) -> bool:
        """Whether the program ran all of the last step."""
        return attachment_of(self.model).ran[0] == "native"

    def stats(self, sequence: Sequence, reused: int) -> CacheStats:
        rows, backend = (
            Rows([sequence], sequence.length, reused=reused),
            self.settings.pools.backend(input_device(self.model)),
        )
        return describe(self.settings, rows, total_bytes([sequence]), backend, attachment_of(self.model).ran)

    def compress(self, sequence: Sequence, before_pass: Callable[[], None]) -> Sequence:
        """Lets the policies act on what is pending in it. `before_pass` may suspend or stop a long replay."""
        sequence, changes = plan_changes(replayed(self.model, sequence, before_pass))
        apply_changes(sequences := [sequence], 0, changes, before_pass)
        return sequences[0]


def _page_bytes(history: History) -> int:
    """Of one page for each of its streams."""
    return len(history.held) * history.spec.body.allocator.page_bytes
