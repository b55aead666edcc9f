"""A step: new tokens for any sequences of one model. It is planned once, run a layer at a time, and committed once.

Nothing that it does shows in a sequence that existed before it, so a step that fails has nothing to undo.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate

import numpy as np
from torch import Tensor

from kvfold.backends.base import Asking, Backend, ClusterSpan, Plan, PreparedStep, RowPlan, Slots, Softmax, tokens_of
from kvfold.backends.pytorch.step import kept_channels
from kvfold.cache.bundling import bundled, readable
from kvfold.cache.clusters import Clusters
from kvfold.cache.compaction import begin_turn, mean_keys
from kvfold.cache.history import History
from kvfold.cache.sequence import TOKEN_BYTES, Observation, Sequence
from kvfold.cache.settings import Architecture
from kvfold.cache.spec import Geometry
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.runtime.compression import Observer
from kvfold.runtime.feed import Feed
from kvfold.runtime.recurrent import RecurrentStep

# Is shown a row's layer, its history, its queries if they can be scored, and its new keys and values.
Listener = Callable[[int, History, Observation | None, Tensor, Tensor], None]

# While a crop may follow, this much more is kept. Nothing has to end that state, so the amounts are bounded.
SPARE_RECENT_TOKENS = 64
SPARE_WINDOW_TOKENS = 1024
# Of the sparse threshold. A prompt's queries choose their clusters together, and their errors stay in the cache.
_PROMPT_THRESHOLD_SHARE = 0.9
# At about so many tokens for each of a model's channels, attention takes as much arithmetic as the weights do.
_EVEN_TOKENS_PER_CHANNEL = 6


def pass_threshold(threshold: float, clusters: Clusters, model: Architecture, is_prompt: bool) -> float:
    """A short history is read more closely, since skipping it would lose as much and save little time."""
    shortness = min(clusters.tokens / (_EVEN_TOKENS_PER_CHANNEL * model.width), 1)
    return threshold * shortness * (_PROMPT_THRESHOLD_SHARE if is_prompt else 1)


class GeometryChanged(InvalidInput):
    """A layer gives other keys than the step was planned for."""

    def __init__(self, layer: int, given: Geometry, held: Geometry | None) -> None:
        super().__init__(
            f"Layer {layer} now gives {given}, but the cache holds {held}. "
            "Reset the cache after changing a model's dtype or device."
        )


class Step:
    """Tensors hold the rows' tokens as `Plan` says. Given a `listener`, the step stores nothing."""

    def __init__(self, feeds: list[Feed], geometries: Mapping[int, Geometry], listener: Listener | None = None) -> None:
        self.feeds, self.geometries, self.settings = feeds, geometries, feeds[0].sequence.settings
        self.counts = [len(feed.ids) // TOKEN_BYTES for feed in feeds]
        self.firsts = [0, *accumulate(self.counts)]
        self.listeners: dict[int, Listener] = {} if listener is None else dict.fromkeys(range(len(feeds)), listener)
        self.written: set[int] = set()
        self.prepared: dict[int, PreparedStep] = {}
        self.recurrent = RecurrentStep(feeds) if self.settings.model.recurrent else None
        self._observers: dict[int, Observer] = {}
        self._uncentred: list[tuple[int, History, Slots]] = []
        self._before: list[tuple[History, ...]] = []
        self._after: list[tuple[History, ...]] = []
        self._clusters: dict[int, list[ClusterSpan]] = {}

        plans: dict[Backend, list[RowPlan]] = {}
        for row, feed in enumerate(feeds):
            self._plan_row(row, feed, plans, stores=listener is None)
        for backend, rows in plans.items():
            prepared = backend.prepare(Plan(self.counts, rows))
            for layers in {row.layers for row in rows}:
                self.prepared |= dict.fromkeys(layers, prepared)

    @property
    def is_plain(self) -> bool:
        """Whether a layer needs nothing but its kernels."""
        return not (self.listeners or self._uncentred or self.settings.projections)

    @property
    def has_history(self) -> bool:
        return any(feed.sequence.ids for feed in self.feeds)

    def attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        softmax: Softmax,
        asked: list[int] | None = None,
    ) -> Tensor:
        """Over each row's history and its new tokens, which are read exactly and then appended.

        `asked` counts each row's queries, if only its last tokens have any. Returns [batch, tokens, heads, width].
        """
        (_, heads, _, width), value_width = keys.shape, values.shape[3]
        if (heads, width, value_width, keys.dtype, values.dtype, keys.device) != self.geometries.get(layer):
            raise GeometryChanged(layer, Geometry.of(keys, values), self.geometries.get(layer))
        if self.settings.projections is not None:
            return self._attend_projected(layer, queries, keys, values, softmax, asked)
        if gains := self.settings.key_gains:
            queries, keys = gains.queries(layer, queries), gains.keys(layer, keys)
        output = queries.new_empty(queries.shape[0], queries.shape[2], queries.shape[1], value_width)
        self._run(layer, keys, values, Asking(queries, output, asked, softmax))
        return output

    def read(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """As `attend`, but it leaves the new tokens to `append`."""
        written, self.written = self.written, {layer}
        try:
            return self.attend(layer, queries, keys, values, softmax)
        finally:
            self.written = written

    def attend_afresh(
        self, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax, asked: list[int] | None = None
    ) -> Tensor:
        """As `attend`, over the new tokens alone, in any geometry. Nothing is appended."""
        output = queries.new_empty(queries.shape[0], queries.shape[2], queries.shape[1], values.shape[3])
        plan = Plan(self.counts, [RowPlan(row, (0,), [], []) for row in range(len(self.counts))])
        backend = self.settings.pools.backend(keys.device)
        backend.prepare(plan).run(0, keys, values, False, Asking(queries, output, asked, softmax))
        return output

    def append(self, layer: int, keys: Tensor, values: Tensor, seen: tuple[Tensor, Softmax] | None) -> None:
        """For a layer that has attended by other means. `seen` are the queries that it would have used."""
        if (given := Geometry.of(keys, values)) != self.geometries.get(layer):
            raise GeometryChanged(layer, given, self.geometries.get(layer))
        if gains := self.settings.key_gains:
            keys, seen = gains.keys(layer, keys), seen and (gains.queries(layer, seen[0]), seen[1])
        self._run(layer, keys, values, None, seen)

    def past(self, row: int, layer: int) -> History:
        return next(history.of_layer(layer) for history in self._before[row] if layer in history.layers)

    def commit(self) -> list[Sequence]:
        """The rows' new sequences. What the policies have to do is pending in them."""
        if missing := self.settings.model.windows.keys() - self.written:
            raise UnsupportedModel(f"Layer {min(missing)} did not go through the cache. Use a stock cache.")
        states = self.recurrent.commit() if self.recurrent else [None] * len(self.feeds)
        clipped = map(sum, zip([0] * len(states), *(x.clipped() for x in set(self.prepared.values())), strict=True))
        sequences = []
        for feed, histories, state, clips in zip(self.feeds, self._after, states, clipped, strict=True):
            old, ids = feed.sequence, feed.sequence.ids + feed.ids
            shifts, reach = old.shifts + feed.shifts, max(old.reach, len(ids) // TOKEN_BYTES)
            rest = old.judged_at, old.clipped + clips, None, old.unread + feed.unread
            sequences.append(Sequence(old.settings, histories, state, ids, shifts, reach, *rest))
        for row in self._clusters:
            sequences[row] = self._with_clusters(row, sequences[row])
        for row, observer in self._observers.items():
            sequences[row] = observer.commit(sequences[row])
        return sequences

    def close(self) -> None:
        """Lets go of every page, though a traceback may keep this object alive."""
        vars(self).clear()

    def _with_clusters(self, row: int, sequence: Sequence) -> Sequence:
        """They are made now and not in the next step, so that its forks share them."""
        skipped = sum(float(span.skipped.sum()) for span in self._clusters[row])
        held = sum(int(history.held.sum()) for history in self._before[row])
        histories = tuple(bundled(history, self.counts[row]) for history in sequence.histories)
        return sequence._replace(histories=histories, last_read=(skipped, held))

    def _plan_row(self, row: int, feed: Feed, plans: dict[Backend, list[RowPlan]], stores: bool) -> None:
        settings, count, observer = feed.sequence.settings, self.counts[row], None
        if settings.projections is not self.settings.projections:
            raise InvalidInput("Sequences with different fitted latents cannot share a step.")
        if settings.key_gains is not self.settings.key_gains and settings.key_gains != self.settings.key_gains:
            raise InvalidInput("Sequences with different key gains cannot share a step. Run each format on its own.")
        before = feed.sequence.histories
        if not before or (count and not feed.sequence.ids):
            before = settings.empty_histories(self.geometries)
        if settings.sparse is not None:
            before, self._clusters[row] = tuple(map(readable, before)), []
        if stores and feed.sequence.ids and feed.starts_turn:
            before = tuple(begin_turn(history) if history.spec.recent_tokens else history for history in before)
        if stores and settings.compressed:
            observer = self._observers[row] = Observer(feed, before)
            if observer.is_watching:
                self.listeners[row] = observer.see
        spare_recent = 0 if feed.drafting.most is None else SPARE_RECENT_TOKENS
        after = []
        for history in before:
            spec, layer = history.spec, history.layers[0]
            if spec.geometry != (given := self.geometries[layer]) and spec.geometry != settings.stored_geometry(
                layer, given
            ):
                raise GeometryChanged(layer, given, spec.geometry)
            grown, slots = history, list[Slots]()
            if stores and not (observer and observer.at_once and not spec.window):
                grown, slots = history.reserve(count, spare_recent, SPARE_WINDOW_TOKENS * feed.drafting.may_crop)
                if grown.records is not history.records:
                    self._uncentred.append((row, grown, slots[-1]))
            later = tuple(map(grown.spans_before, range(count - 1, 0, -1))) if feed.drafting.one_by_one else ()
            plan = RowPlan(row, history.layers, history.spans(), slots, later)
            if history.clusters and settings.sparse is not None:
                threshold = pass_threshold(settings.sparse, history.clusters, settings.model, count > 1 and not later)
                self._clusters[row].append(history.clusters.span(threshold, history.records.channels))
                plan = plan._replace(clusters=self._clusters[row][-1])
            plans.setdefault(spec.body.backend, []).append(plan)
            after.append(grown)
        self._before.append(before)
        self._after.append(tuple(after))

    def _run(
        self,
        layer: int,
        keys: Tensor,
        values: Tensor,
        asking: Asking | None,
        seen: tuple[Tensor, Softmax] | None = None,
    ) -> None:
        # Layers that share another's keys attend through it again.
        is_new = layer not in self.written
        if is_new and self._uncentred:
            self._choose_centres(layer, keys)
        self.prepared[layer].run(layer, keys, values, is_new, asking)
        self.written.add(layer)
        if is_new and self.listeners and not self.settings.model.windows[layer]:
            seen = (asking.queries, asking.softmax) if asking else seen
            for row, listener in self.listeners.items():
                place = self.firsts[row], self.counts[row]
                history = next(history for history in self._after[row] if layer in history.layers)
                observation = seen and Observation(tokens_of(seen[0], *place)[0], seen[1])
                listener(layer, history, observation, tokens_of(keys, *place)[0], tokens_of(values, *place)[0])

    def _choose_centres(self, layer: int, keys: Tensor) -> None:
        for row, history, slots in self._uncentred:
            if layer in history.layers and slots.centres is not None:
                streams = history.streams_of(layer)
                own = tokens_of(keys, self.firsts[row], self.counts[row])[:, :, slots.start :]
                own = kept_channels(own, None if slots.channels is None else slots.channels[streams])[0]
                means = mean_keys(own, np.ones(own.shape[:2], np.bool_))
                np.copyto(slots.centres[streams], means, where=slots.stored[streams, None] == 0)

    def _attend_projected(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax, asked: list[int] | None
    ) -> Tensor:
        """A row's first step is exact, as it is in any format."""
        assert self.settings.projections is not None
        projection, counts = self.settings.projections[layer], asked or self.counts
        narrow_queries, narrow_keys, narrow_values = projection.encode(queries, keys, values)
        if not self.has_history:
            self._run(layer, narrow_keys, narrow_values, None, (narrow_queries, softmax))
            return self.attend_afresh(queries, keys, values, softmax, asked)
        output = queries.new_empty(queries.shape[0], queries.shape[2], queries.shape[1], narrow_values.shape[3])
        self._run(layer, narrow_keys, narrow_values, Asking(narrow_queries, output, asked, softmax))
        output = projection.decode(output)
        if new_rows := [row for row, feed in enumerate(self.feeds) if counts[row] and not feed.sequence.ids]:
            exact = self.attend_afresh(queries, keys, values, softmax, asked)
            for row in new_rows:
                place = sum(counts[:row]), counts[row]
                tokens_of(output.transpose(1, 2), *place).copy_(tokens_of(exact.transpose(1, 2), *place))
        return output


class Probe(Step):
    """Finds the geometry of each layer, and stores nothing."""

    def __init__(self, feeds: list[Feed]) -> None:
        self.found: dict[int, Geometry] = {}
        super().__init__(feeds, {})

    def attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        softmax: Softmax,
        asked: list[int] | None = None,
    ) -> Tensor:
        self.append(layer, keys, values, None)
        return self.attend_afresh(queries, keys, values, softmax, asked)

    def append(self, layer: int, keys: Tensor, values: Tensor, seen: tuple[Tensor, Softmax] | None) -> None:
        self.found[layer] = Geometry.of(keys, values)
        self.written.add(layer)
