"""One forward pass. Its layers write to a draft, which the cache adopts only if the whole pass succeeds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from kvfold.backends.base import Job, Softmax
from kvfold.cache.history import History
from kvfold.cache.options import FP8Scales, layer_scales
from kvfold.cache.spec import Geometry, LayerSpec
from kvfold.cache.store import Store
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.inputs import Inputs
from kvfold.hf.padding import RealTokens
from kvfold.hf.plan import LayerPlan
from kvfold.hf.state import State, padding_of

# While generate() records the past, this much more is kept so that a crop can undo a draft.
# It never stops recording, so the amounts are bounded.
SPARE_RECENT_TOKENS = 64
SPARE_WINDOW_TOKENS = 1024

# A short pass appends to all layers at its end. Between layers the weights push the bookkeeping
# out of the processor's caches, and it runs several times slower.
_DEFERRED_TOKENS = 256


@dataclass(frozen=True)
class Settings:
    """What a cache and its forks have in common."""

    plans: tuple[LayerPlan, ...]
    format: tuple[str, str]
    store: Store
    scales: FP8Scales | None


class Handle:
    """What `update` returns for keys and for values. It is no tensor, so code that wants one fails loudly."""

    __slots__ = ("forward", "keys", "layer", "projection", "values")

    def __init__(self, forward: "ForwardPass", layer: int, keys: Tensor, values: Tensor) -> None:
        self.forward, self.layer, self.keys, self.values = forward, layer, keys, values
        self.projection: Any = None  # the module that expands latents, in MLA models

    def to(self, *args: Any, **kwargs: Any) -> "Handle":
        return self


class ForwardPass:
    def __init__(self, settings: Settings, inputs: Inputs, recording: bool) -> None:
        self.settings = settings
        self.before, self.tokens, self.real = inputs
        self.updated: set[int] = set()
        self._recording = recording
        self.padding = None if self.real is None else RealTokens(self.real)
        self._written: dict[int, History] = {}
        self._deferred: dict[int, tuple[History, Tensor, Tensor]] = {}
        self._empty: dict[tuple[Geometry, int], History] = {}

    def update(self, layer: int, keys: Tensor, values: Tensor) -> Handle:
        if layer in self.updated or keys.ndim != 4 or (len(keys), keys.shape[2]) != (self.before.rows, self.tokens):
            raise UnsupportedModel(
                f"Layer {layer} does not cache exactly one key for each input token. Use a stock cache."
            )
        self.updated.add(layer)
        return Handle(self, layer, keys, values)

    def past(self, layer: int, keys: Tensor, values: Tensor) -> History:
        """The layer's history before this pass."""
        history = self.before.layers[layer]
        if history is None:
            return self._empty_history(layer, Geometry.of(keys, values))
        if Geometry.of(keys, values) != history.spec.geometry:
            raise InvalidInput(
                f"Layer {layer} now gives {Geometry.of(keys, values)}, but the cache holds {history.spec.geometry}. "
                "Reset the cache after changing a model's dtype or device."
            )
        # Ignoring the recent tokens here makes a new turn depend on the tokens before it alone, and not
        # on whether a crop has just removed a later turn.
        if self.tokens > 1 and not self._recording and history.recent.longest:
            return history.without_recent()
        return history

    def attend(self, past: History, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """Over `past` and this pass's keys, which are read exactly. Returns [rows, queries, heads, width]."""
        padding, (rows, heads, count, _) = self.padding, queries.shape
        shape = rows, count, heads, values.shape[3]
        backend = past.spec.body.backend
        if padding is None:
            output = queries.new_empty(shape)
            backend.attend([Job(queries, output.transpose(1, 2), past.spans(), None, keys, values)], softmax)
            return output
        output = queries.new_zeros(shape)
        queries, keys, values = map(padding.to_front, (queries, keys, values))
        job = Job(queries, output.transpose(1, 2), past.spans(), padding.counts(count), keys, values, padding.counts())
        backend.attend([job], softmax)
        return padding.to_place(output)

    def write(self, layer: int, past: History, keys: Tensor, values: Tensor) -> None:
        """Adds the pass's tokens to the layer, once: layers that share its keys attend through it again."""
        if layer in self._written or layer in self._deferred:
            return
        if self.before.rows * self.tokens <= _DEFERRED_TOKENS:
            self._deferred[layer] = past, keys, values
        else:
            self._append(layer, past, keys, values)

    def _append(self, layer: int, past: History, keys: Tensor, values: Tensor) -> None:
        spare = (SPARE_RECENT_TOKENS, SPARE_WINDOW_TOKENS) if self._recording else (0, 0)
        counts = None
        if self.padding is not None:
            keys, values, counts = self.padding.to_front(keys), self.padding.to_front(values), self.padding.counts()
        self._written[layer] = past.append(keys, values, counts, spare[0]).trim(*spare)

    def result(self) -> State:
        before, plans = self.before, self.settings.plans
        for layer in self._deferred:
            self._append(layer, *self._deferred[layer])
        for layer, plan in enumerate(plans):
            if plan.kind == "attention" and layer not in self._written:
                raise UnsupportedModel(f"Layer {layer} did not attend through the cache. Use a stock cache.")
        padding = before.padding if self.real is None else padding_of(np.concatenate([before.mask(), self.real], 1))
        return State(tuple(map(self._written.get, range(len(plans)))), before.seen + self.tokens, before.rows, padding)

    def close(self) -> None:
        """Lets go of every page, though a traceback may keep this object alive."""
        self._written, self._deferred = {}, {}
        self.before = self.before.cleared()

    def _empty_history(self, layer: int, geometry: Geometry) -> History:
        settings, window = self.settings, self.settings.plans[layer].window
        scales = None if settings.scales is None else layer_scales(settings.scales, layer, geometry.heads)
        if scales is not None or (geometry, window) not in self._empty:
            spec = LayerSpec.build(settings.store, geometry, settings.format, window, scales)
            self._empty[geometry, window] = History.empty(spec, self.before.rows)
        return self._empty[geometry, window]
