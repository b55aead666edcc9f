"""Makes each pass all or nothing, and publishes what it wrote."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
import transformers
from torch import nn

from kvfold.errors import InvalidInput, OutOfPages
from kvfold.hf.model.parts import input_device, last_logits_only
from kvfold.hf.passes.forward import ForwardPass
from kvfold.hf.passes.inputs import check_length, read_inputs
from kvfold.hf.passes.linear import lent_kernels
from kvfold.hf.passes.mode import Mode
from kvfold.hf.passes.settle import apply_change, plan_changes
from kvfold.hf.settings import Settings
from kvfold.hf.state import State

IMPLEMENTATIONS = ("kvfold_sdpa", "kvfold_eager")
_NOT_ATTACHED = "The model is not attached. Call kvfold.attach(model) before you run it with a kvfold cache."


class Transactions:
    """The half of `Cache` that the rest of this package drives. Its names are private only towards users."""

    _settings: Settings
    _config: Any
    _backend: str
    _models: weakref.WeakSet[transformers.PreTrainedModel]
    _outer_model: weakref.ref[transformers.PreTrainedModel]
    _state: State
    _mode: Mode
    _pass: ForwardPass | None

    def _running_pass(self) -> ForwardPass:
        if self._pass is None:
            raise InvalidInput(_NOT_ATTACHED)
        return self._pass

    def _check_model(self, model: nn.Module) -> None:
        if model not in self._models:
            raise InvalidInput("This cache was made for another model. Make one with kvfold.Cache(model).")
        if self._config._attn_implementation not in IMPLEMENTATIONS:
            raise InvalidInput(_NOT_ATTACHED)

    def _run_pass(self, model: nn.Module, arguments: Mapping[str, Any], run: Callable[[], Any]) -> Any:
        """Runs a forward pass of `model`, and adopts what it wrote if all of it succeeds."""
        self._check_model(model)
        self._settle()
        inputs = read_inputs(self._state, arguments)
        if self._mode.drafts is not None and inputs.state.uncommitted > max(self._mode.drafts, 1):
            self._mode = self._mode._replace(drafts=None)  # no crop has come, so these are no drafts
        is_draft = self._mode.drafts is not None and inputs.state.seen > 0
        check_length(self._config, inputs, inputs.tokens > 1 and not is_draft)
        with self._running(model, ForwardPass(self._settings, inputs, self._mode)) as forward:
            del inputs
            output, draft = run(), [forward.result()]
        self._adopt(draft, settle=self._mode.drafts is None)
        return output

    @contextmanager
    def _running(self, model: nn.Module, forward: ForwardPass) -> Iterator[ForwardPass]:
        try:
            self._pass = forward
            with lent_kernels(model, self._backend, forward.before.rows * forward.tokens):
                yield forward
        finally:
            self._pass = None
            forward.close()

    def _settle(self) -> None:
        if self._state.pending is not None:
            self._adopt([self._state])

    def _adopt(self, draft: list[State], settle: bool = True) -> None:
        """Takes the one state out of `draft`, so that no caller keeps its old pages alive, and compresses it."""
        settings, state = self._settings, draft.pop()
        state, changes = plan_changes(settings, self._config, state, self._replay) if settle else (state, {})
        if changes and self._mode.chunk is None:
            try:
                state, changes = (
                    reduce(lambda done, due: apply_change(settings, done, *due), changes.items(), state),
                    {},
                )
            except OutOfPages:
                if not self._state.seen:
                    raise
        if state.seen > self._state.seen and settings.store.budget.limit is not None:
            self._check_limit(state)
        self._state = state
        del state
        # Inside prefill, which can undo it, or for want of room: each layer's old pages go before the next takes any.
        try:
            for layer, change in changes.items():
                self._state = apply_change(settings, self._state, layer, change)
        except OutOfPages as error:
            if self._mode.chunk is not None:
                raise
            warnings.warn(f"There was no room to compress the cache, so it is above its target. {error}", stacklevel=2)

    def _check_limit(self, state: State) -> None:
        """The pool counts pages as they are taken. This adds recurrent state and the policies' records."""
        limit = self._settings.store.budget.limit
        if limit is not None and state.unpaged_bytes and (size := state.nbytes) > limit:
            raise OutOfPages(
                f"The cache needs {size:,} bytes, and max_bytes is {limit:,}. Raise it, or use a smaller format."
            )

    @torch.no_grad()
    def _replay(self, forward: ForwardPass, ids: list[int], position: int) -> None:
        model = self._outer_model()
        assert model is not None
        options = last_logits_only(model)
        tokens = torch.tensor([ids], device=input_device(model))
        positions = torch.arange(position, position + len(ids), device=tokens.device)[None]
        with self._running(model, forward):
            model(input_ids=tokens, position_ids=positions, cache=self, **options)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Undoes several passes if one of them fails."""
        self._settle()
        before, mode = self._state, self._mode
        try:
            yield
        except BaseException:
            self._state = before
            raise
        finally:
            self._mode = mode
