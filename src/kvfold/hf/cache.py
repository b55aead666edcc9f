"""The cache that transformers sees."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from kvfold.cache.options import FP8Scales, check_scales
from kvfold.cache.store import Store
from kvfold.checks import whole_number
from kvfold.errors import InvalidInput
from kvfold.formats import Format, parse_format
from kvfold.hf.forward import ForwardPass, Settings
from kvfold.hf.inputs import check_length, read_inputs
from kvfold.hf.layers import layer_view
from kvfold.hf.masks import PagedLength
from kvfold.hf.plan import plan_layers, pretrained_modules, text_config
from kvfold.hf.state import State
from kvfold.hf.stats import CacheStats

IMPLEMENTATIONS = ("kvfold_sdpa", "kvfold_eager")
_NOT_ATTACHED = "The model is not attached. Call kvfold.attach(model) before you run it with a kvfold cache."


class Cache(transformers.Cache):
    """A paged, compressed cache for an attached model: `model.generate(**inputs, cache=cache)`.

    A forward pass or a method that raises leaves the cache as it was. One thread uses a cache at a
    time; its forks can be used by other threads meanwhile.
    """

    def __init__(
        self,
        model: nn.Module,
        format: Format = "int8",
        *,
        max_bytes: int | None = None,
        backend: str = "auto",
        scales: FP8Scales | None = None,
    ) -> None:
        plans, names, modules = plan_layers(model), parse_format(format), pretrained_modules(model)
        if scales is not None:
            check_scales(scales, names, [index for index, plan in enumerate(plans) if plan.kind == "attention"])
        self._settings = Settings(plans, names, Store(backend, max_bytes), scales)
        self._backend = self._settings.store.backend(modules[0].device).name
        self._config = text_config(model)
        self._models = weakref.WeakSet(modules)
        self._start(State((None,) * len(plans)), recording=False)

    def _start(self, state: State, recording: bool) -> None:
        self._state = state
        self._recording = recording
        self._pass: ForwardPass | None = None
        super().__init__(layers=[layer_view(self, *layer) for layer in enumerate(self._settings.plans)])

    @property
    def nbytes(self) -> int:
        """Every byte that the cache holds. Pages that it shares with a fork count in both."""
        return self._state.nbytes

    def stats(self) -> CacheStats:
        state, (keys, values) = self._state, self._settings.format
        histories = state.histories
        dense_bytes = sum(
            history.spec.geometry.token_bytes
            * min(state.seen, history.spec.window - 1 if history.spec.window else state.seen)
            for history in histories
        )
        return CacheStats(
            tokens_seen=state.seen,
            tokens_held=round(np.concatenate([history.held for history in histories]).mean()) if histories else 0,
            nbytes=state.nbytes,
            uncompressed_nbytes=state.rows * dense_bytes,
            reused_tokens=0,
            clipped_values=sum(history.clipped for history in histories),
            format=keys if keys == values else f"{keys} keys and {values} values",
            backend=histories[0].spec.body.backend.name if histories else self._backend,
        )

    def fork(self) -> "Cache":
        """An independent cache that shares this one's pages until either is written to, and its byte limit."""
        fork = object.__new__(type(self))
        vars(fork).update(vars(self))
        fork._start(self._state.fork(), self._recording)
        return fork

    def __copy__(self) -> "Cache":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise InvalidInput("A kvfold cache cannot be pickled. Use fork() for a copy.")

    def __repr__(self) -> str:
        return f"kvfold.Cache({self.stats()})"

    def reset(self) -> None:
        self._recording = False
        self._state = self._state.cleared()

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last tokens. As in transformers, the count is zero or negative."""
        columns = -whole_number("The count for crop", tokens_to_remove, -self._state.seen, 0)
        self._state = self._state.crop(columns)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        repeats = whole_number("repeats", repeats, 1)
        self.batch_select_indices(torch.arange(self._state.rows).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if not self._state.seen:
            return
        try:
            rows = np.arange(self._state.rows)[torch.as_tensor(indices).cpu().numpy()]
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise InvalidInput(f"Cannot select those of the cache's {self._state.rows} rows: {error}") from error
        if rows.ndim != 1 or not len(rows):
            raise InvalidInput("Select rows with a vector of at least one index. To remove all of them, use reset().")
        self._state = self._state.select_rows(rows)

    def activate_past_recording(self, **kwargs: Any) -> None:
        self._recording = True

    @property
    def batch_size(self) -> int:
        return self._state.rows or -1

    @property
    def is_initialized(self) -> bool:
        return self._state.seen > 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Tokens seen, not tokens held: positions come from this."""
        forward = self._pass
        if forward is None:
            return self._state.seen
        return forward.before.seen + (forward.tokens if layer_idx in forward.updated else 0)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return PagedLength(self._running_pass().before.seen + query_length, self._settings.plans[layer_idx].window), 0

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """Stores nothing: the attention function does, when it gets the handle that this returns."""
        handle = self._running_pass().update(layer_idx, key_states, value_states)
        return handle, handle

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
        inputs = read_inputs(self._state, arguments)
        check_length(self._config, inputs, inputs.tokens > 1 and not (self._recording and inputs.state.seen))
        forward = ForwardPass(self._settings, inputs, self._recording)
        del inputs
        try:
            self._pass = forward
            output = run()
            self._state = forward.result()
            return output
        finally:
            self._pass = None
            forward.close()

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Undoes several passes if one of them fails."""
        before = self._state
        try:
            yield
        except BaseException:
            self._state = before
            raise
