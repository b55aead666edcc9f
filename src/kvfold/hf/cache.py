"""The cache that transformers sees."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from kvfold.cache.history import History
from kvfold.cache.store import Store
from kvfold.checks import whole_number
from kvfold.errors import InvalidInput, OutOfPages
from kvfold.formats import Format
from kvfold.hf.forward import ForwardPass, Mode
from kvfold.hf.inputs import check_length, read_inputs
from kvfold.hf.layers import layer_view
from kvfold.hf.masks import PagedLength
from kvfold.hf.plan import input_device, last_logits_only, pretrained_modules, text_config
from kvfold.hf.settings import Scales, Settings
from kvfold.hf.settle import apply_change, plan_changes
from kvfold.hf.state import State
from kvfold.hf.stats import CacheStats, describe
from kvfold.policies import Policy, ThinK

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
        evict: Policy | None = None,
        prune: ThinK | None = None,
        max_bytes: int | None = None,
        backend: str = "auto",
        *,
        scales: Scales = None,
        latent: Path | str | None = None,
        snapshot_interval: int = 64,
        snapshot_bytes: int | None = None,
    ) -> None:
        store = Store(backend, max_bytes)
        self._bind(
            model, Settings.of(model, format, evict, prune, store, scales, latent, snapshot_interval, snapshot_bytes)
        )

    @classmethod
    def _from_parts(cls, model: nn.Module, settings: Settings, state: State) -> "Cache":
        cache = object.__new__(cls)
        cache._bind(model, settings)
        cache._state = state
        return cache

    def _bind(self, model: nn.Module, settings: Settings) -> None:
        modules = pretrained_modules(model)
        self._settings, self._config = settings, text_config(model)
        self._backend = settings.store.backend(input_device(modules[0])).name
        self._models, self._outer_model = weakref.WeakSet(modules), weakref.ref(modules[0])
        self._mode = Mode()
        self._start(State((None,) * len(settings.plans)))

    def _start(self, state: State) -> None:
        self._state = state
        self._pass: ForwardPass | None = None
        super().__init__(layers=[layer_view(self, *layer) for layer in enumerate(self._settings.plans)])

    @property
    def nbytes(self) -> int:
        """Every byte that the cache holds. Pages that it shares with a fork count in both."""
        return self._state.nbytes

    def stats(self) -> CacheStats:
        return describe(self._settings, self._state, self._backend)

    def held_positions(self, layer: int, row: int = 0) -> list[Tensor]:
        """For each KV head of a layer, the places among the row's real tokens of those that it holds."""
        history = self._state.layers[whole_number("layer", layer, 0, len(self._state.layers) - 1)]
        if not isinstance(history, History):
            return []
        positions = torch.from_numpy(history.dense_positions()).long().unflatten(0, (self._state.rows, -1))
        return [head[head >= 0] for head in positions[whole_number("row", row, 0, self._state.rows - 1)]]

    def fork(self) -> "Cache":
        """An independent cache that shares this one's pages until either is written to, and its byte limit."""
        fork = object.__new__(type(self))
        vars(fork).update(vars(self))
        fork._start(self._state.fork())
        return fork

    def save(self, path: Path | str) -> None:
        """Writes the cache, as it is, to one safetensors file. The file appears whole or not at all."""
        import_module("kvfold.hf.saving.cache_file").save_cache(self, path)

    @classmethod
    def load(
        cls,
        path: Path | str,
        model: nn.Module,
        *,
        evict: Policy | None = None,
        tokenizer: Any = None,
        max_bytes: int | None = None,
        backend: str = "auto",
    ) -> "Cache":
        """Reads what `save` wrote. A policy of your own, or KVzip's tokenizer, has to be passed again."""
        options = {"evict": evict, "tokenizer": tokenizer, "max_bytes": max_bytes, "backend": backend}
        cache: Cache = import_module("kvfold.hf.saving.cache_file").load_cache(path, model, **options)
        return cache

    def __copy__(self) -> "Cache":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise InvalidInput("A kvfold cache cannot be pickled. Use save() for a file, or fork() for a copy.")

    def __repr__(self) -> str:
        return f"kvfold.Cache({self.stats()})"

    def reset(self) -> None:
        self._mode = Mode()
        self._state = self._state.cleared()

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last tokens. As in transformers, the count is zero or negative."""
        columns = -whole_number("The count for crop", tokens_to_remove, -self._state.seen, 0)
        self._adopt([self._state.crop(columns)])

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
        self._settle()
        self._state = self._state.select_rows(rows)

    def activate_past_recording(self, recurrent_states_to_keep: int = 16, **kwargs: Any) -> None:
        """Announces drafts: the policies then wait for the `crop` that commits them."""
        self._mode = Mode(True, whole_number("recurrent_states_to_keep", recurrent_states_to_keep, 0))
        self._state = self._state._replace(uncommitted=0)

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

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._running_pass().recurrent.state(layer_idx)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return (self._mode.drafts or 0) if self._pass is None else self._pass.recurrent.states_to_keep()

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Any:
        states = recurrent_states if isinstance(recurrent_states, list) else [recurrent_states]
        self._running_pass().recurrent.record(layer_idx, states)
        return states[-1]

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
        with self._running(ForwardPass(self._settings, inputs, self._mode)) as forward:
            del inputs
            output, draft = run(), [forward.result()]
        self._adopt(draft, settle=self._mode.drafts is None)
        return output

    @contextmanager
    def _running(self, forward: ForwardPass) -> Iterator[ForwardPass]:
        try:
            self._pass = forward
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
        with self._running(forward):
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
