"""The cache that transformers sees."""

import weakref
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
from kvfold.errors import InvalidInput
from kvfold.formats import Format
from kvfold.hf.hooks.masks import PagedLength
from kvfold.hf.layers import layer_view
from kvfold.hf.model.parts import input_device, pretrained_modules, text_config
from kvfold.hf.passes.mode import Mode
from kvfold.hf.passes.transactions import Transactions
from kvfold.hf.settings import Scales, Settings
from kvfold.hf.state import State
from kvfold.hf.stats import CacheStats, describe
from kvfold.policies import Policy, ThinK


class Cache(Transactions, transformers.Cache):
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
        self._pass = None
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
