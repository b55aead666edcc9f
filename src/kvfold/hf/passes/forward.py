"""One forward pass. Its layers write to a draft, which the cache adopts only if the whole pass succeeds."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from kvfold.backends.base import Job, Softmax
from kvfold.cache.compaction import begin_turn
from kvfold.cache.compression import Change, Observation
from kvfold.cache.history import History
from kvfold.cache.spec import Geometry, LayerSpec
from kvfold.cache.store import Store
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.digest import digest_of
from kvfold.hf.passes.inputs import Inputs
from kvfold.hf.passes.mode import Mode
from kvfold.hf.passes.padding import RealTokens
from kvfold.hf.passes.timing import Timing
from kvfold.hf.recurrent import Recurrent, RecurrentPass
from kvfold.hf.settings import Settings
from kvfold.hf.state import Layer, State, padding_of

# While generate() records the past, this much more is kept so that a crop can undo a draft.
# Nothing has to stop the recording, so the amounts are bounded.
SPARE_RECENT_TOKENS = 64
SPARE_WINDOW_TOKENS = 1024

# A short pass appends to all layers at its end. Between layers the weights push the bookkeeping
# out of the processor's caches, and it runs several times slower.
_DEFERRED_TOKENS = 256


class Handle:
    """What `update` returns for keys and for values. It is no tensor, so code that wants one fails loudly."""

    __slots__ = ("forward", "keys", "layer", "projection", "values")

    def __init__(self, forward: "ForwardPass", layer: int, keys: Tensor, values: Tensor) -> None:
        self.forward, self.layer, self.keys, self.values = forward, layer, keys, values
        self.projection: Any = None  # the module that expands latents, in MLA models

    def to(self, *args: Any, **kwargs: Any) -> "Handle":
        return self


class ForwardPass:
    def __init__(self, settings: Settings, inputs: Inputs, mode: Mode) -> None:
        self.settings = settings
        self.before, self.tokens, self.real, self._ids = inputs
        self.updated: set[int] = set()
        self.padding = None if self.real is None else RealTokens(self.real)
        self._mode = mode
        self._written: dict[int, Layer] = {}
        self._deferred: dict[int, tuple[History, Tensor, Tensor, Observation | None]] = {}
        self._unobserved: dict[int, Observation] = {}
        self._turns: dict[int, History] = {}
        self._starts_turn = self.tokens > 1 and mode.drafts is None and (mode.chunk is None or mode.chunk.is_first)
        self._empty: dict[tuple[Geometry, int], History] = {}

    @cached_property
    def recurrent(self) -> RecurrentPass:
        return RecurrentPass(
            self.settings.snapshots, self.before.rows, self.before.seen, self.tokens, self._mode.drafts
        )

    def begin_recurrent(self, layer: int) -> list[slice]:
        before = self.before.layers[layer]
        return self.recurrent.begin(layer, before if isinstance(before, Recurrent) else None, self._starts_turn)

    def update(self, layer: int, keys: Tensor, values: Tensor) -> Handle:
        if layer in self.updated or keys.ndim != 4 or (len(keys), keys.shape[2]) != (self.before.rows, self.tokens):
            raise UnsupportedModel(
                f"Layer {layer} does not cache exactly one key for each input token. Use a stock cache."
            )
        self.updated.add(layer)
        return Handle(self, layer, keys, values)

    def past(self, layer: int, keys: Tensor, values: Tensor) -> History:
        """The layer's history before this pass."""
        history, geometry = self.before.layers[layer], Geometry.of(keys, values)
        if not isinstance(history, History):
            settings, kind = self.settings, (geometry, self.settings.plans[layer].window)
            if kind not in self._empty or settings.scales or settings.projections:
                self._empty[kind] = settings.empty_history(layer, geometry, self.before.rows)
            return self._empty[kind]
        if geometry != history.spec.geometry:
            raise InvalidInput(
                f"Layer {layer} now gives {geometry}, but the cache holds {history.spec.geometry}. "
                "Reset the cache after changing a model's dtype or device."
            )
        if self._starts_turn and history.spec.recent_tokens:
            if layer not in self._turns:
                self._turns[layer] = begin_turn(history)
            return self._turns[layer]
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

    def write(self, layer: int, past: History, keys: Tensor, values: Tensor, seen: Observation | None) -> None:
        """Adds the pass's tokens to the layer, once: layers that share its keys attend through it again.

        A layer that the policies compress has to show them its queries, in `seen`.
        """
        if layer in self._written or layer in self._deferred:
            return
        if self.before.rows * self.tokens <= _DEFERRED_TOKENS:
            self._deferred[layer] = past, keys, values, seen
        else:
            self._written[layer] = self._append(layer, past, keys, values, seen)

    def result(self) -> State:
        before, mode = self.before, self._mode
        written = self._written | {layer: self._append(layer, *parts) for layer, parts in self._deferred.items()}
        if self.settings.snapshots.row_bytes:
            if mode.chunk and mode.chunk.is_last:
                self.recurrent.mark_turn()
            written |= self.recurrent.layers
        for layer, plan in enumerate(self.settings.plans):
            if plan.kind != "none" and layer not in written:
                raise UnsupportedModel(f"Layer {layer} did not go through the cache. Use a stock cache.")
        is_owed = self.settings.compression is not None and self._timing.is_owed
        return State(
            before.with_layers(written).layers,
            before.seen + self.tokens,
            before.rows,
            before.padding if self.real is None else padding_of(np.concatenate([before.mask(), self.real], 1)),
            self._timing.pending._replace(observations=dict(self._unobserved)) if is_owed else None,
            0 if mode.drafts is None else before.uncommitted + self.tokens,
            before.reused,
            self._digest(),
        )

    def close(self) -> None:
        """Lets go of every page, though a traceback may keep this object alive."""
        self._written, self._deferred, self._unobserved, self._turns = {}, {}, {}, {}
        vars(self).pop("recurrent", None)
        self.before = self.before.cleared()

    def _digest(self) -> Tensor | None:
        before = self.before
        if self._ids is None or (before.seen and before.digest is None):
            return None
        added = digest_of(self._ids, self.real, before.seen)
        return added if before.digest is None else before.digest.to(added.device) + added

    def _append(self, layer: int, past: History, keys: Tensor, values: Tensor, seen: Observation | None) -> History:
        mode, padding, compression = self._mode, self.padding, self.settings.compression
        spare = (SPARE_RECENT_TOKENS * (mode.drafts is not None), SPARE_WINDOW_TOKENS * mode.recording)
        counts = None
        if padding is not None:
            keys, values, counts = padding.to_front(keys), padding.to_front(values), padding.counts()
        if compression is None or seen is None:
            return past.append(keys, values, counts, spare[0]).trim(*spare)

        (pending, waits, at_once), geometry = self._timing, past.spec.geometry
        if padding is not None:
            seen = seen._replace(queries=padding.to_front(seen.queries))
        if at_once:
            # Evict first and quantise afterwards, from exact pages that last for this layer only.
            staging = LayerSpec.build(self._staging, geometry, ("exact", "exact"), latent=past.spec.latent)
            past = History.empty(staging, self.before.rows)
        history = past.append(keys, values, counts, spare[0]).trim(*spare)
        if mode.drafts is not None:
            if compression.observed_queries:
                self._unobserved[layer] = seen
        elif not (waits and mode.chunk and (mode.chunk.upcoming >= compression.observed_queries).all()):
            prompted, replayed = bool(pending.prompted.any()), pending.replay is not None
            history = compression.observe(history, seen, pending.counts, prompted, replayed)
        if not at_once:
            return history
        change = compression.plan({layer: history}, pending.prompted, True, pending.may_prune).get(
            layer, Change(None, False)
        )
        empty = partial(self.settings.empty_history, layer, geometry, self.before.rows)
        return compression.apply(history, change, empty, (keys, values))

    @cached_property
    def _staging(self) -> Store:
        return Store(self.settings.store.backend_name)

    @cached_property
    def _timing(self) -> Timing:
        assert self.settings.compression is not None
        return Timing.of(self.settings.compression, Inputs(self.before, self.tokens, self.real, self._ids), self._mode)
