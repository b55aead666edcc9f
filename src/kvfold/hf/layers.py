"""The layer objects that transformers expects in `cache.layers`. They are views: the cache holds the state."""

import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DummyLayer

from kvfold.hf.plan import LayerPlan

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
        return bool(self._cache._recording)

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self._cache._recording = value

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


def layer_view(cache: "Cache", index: int, plan: LayerPlan) -> Any:
    return PagedLayer(cache, index, plan.window) if plan.kind == "attention" else DummyLayer()
