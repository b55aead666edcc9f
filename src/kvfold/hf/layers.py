"""The layer objects that transformers expects in `cache.layers`. They are views: the cache holds the state."""

import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DummyLayer, LinearAttentionLayer

from kvfold.hf.model.plan import LayerPlan
from kvfold.hf.passes.mode import Mode

if TYPE_CHECKING:
    from kvfold.hf.cache import Cache


class PagedLayer(CacheLayerMixin):
    is_croppable = True
    supports_early_init = False

    def __init__(self, cache: "Cache", index: int, window: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Weak, so that dropping a cache frees its pages at once.
        self._cache, self._index = weakref.proxy(cache), index
        self.is_sliding = window > 0
        if window:
            self.sliding_window = window

    @property
    def record_past(self) -> bool:
        return bool(self._cache._mode.recording)

    @record_past.setter
    def record_past(self, value: bool) -> None:
        if value:
            self._cache.activate_past_recording()
        else:
            self._cache._mode = Mode()

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Pages are taken as tokens arrive."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(key_states, value_states, self._index)

    def get_mask_sizes(self, query_length: int) -> Any:
        return self._cache.get_mask_sizes(query_length, self._index)

    def get_seq_length(self) -> int:
        return int(self._cache.get_seq_length(self._index))

    def get_max_length(self) -> int:
        return self.sliding_window if self.is_sliding else -1


class RecurrentLayer(LinearAttentionLayer):
    """transformers recognises a recurrent layer by this class. The cache answers every call for it."""

    is_compileable = False


def layer_view(cache: "Cache", index: int, plan: LayerPlan) -> Any:
    if plan.kind == "recurrent":
        return RecurrentLayer()
    return PagedLayer(cache, index, plan.window) if plan.kind == "attention" else DummyLayer()
