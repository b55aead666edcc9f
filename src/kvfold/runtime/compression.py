"""Lets the policies act on a step: first they observe, then they plan, and only then does any page move."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import Plan, RowPlan
from kvfold.cache.compaction import begin_turn, compact, rebuild
from kvfold.cache.history import History
from kvfold.cache.pools import Pools
from kvfold.cache.ragged import Mask, first
from kvfold.cache.sequence import TOKEN_BYTES, Observation, Pending, Sequence
from kvfold.cache.spec import RECENT_TOKENS, Geometry, LayerSpec
from kvfold.errors import InvalidInput
from kvfold.formats.codecs import saturated
from kvfold.policies import Policy, ReplayPolicy
from kvfold.policies.base import ALL_QUERIES
from kvfold.policies.fit import References
from kvfold.runtime.eviction import eviction_targets, remember_attention, select_tokens, unjudged_tokens
from kvfold.runtime.feed import DOCUMENT_TOKENS, Feed
from kvfold.runtime.refit import fit_layer

_HELD_QUERIES = 64  # a step with more shows them a layer at a time
BUDGETS_HELD = 2  # while a policy that refits reads a prompt


class Change(NamedTuple):
    layer: int
    keep: Mask | None  # None keeps every token
    prune: bool
    references: References | None = None  # to fit the kept tokens to


class Observer:
    """Follows one row with policies through a step."""

    def __init__(self, feed: Feed, histories: tuple[History, ...]) -> None:
        before, chunk, is_draft = feed.sequence, feed.chunk, feed.drafting.most is not None
        settings, count = before.settings, len(feed.ids) // TOKEN_BYTES
        evict, prune, is_first = settings.evict, settings.prune, not before.ids
        self._after = before._replace(ids=before.ids + feed.ids)

        prompted = chunk.prompt_tokens > 0 if chunk else count > 1 and (is_first or not is_draft)
        is_final = bool(chunk) or is_first or count >= DOCUMENT_TOKENS
        waits = bool(chunk and not chunk.is_last and not settings.has_budget)
        unread = chunk.prompt_tokens if chunk and not settings.has_budget else count
        if evict and evict.refits and prompted:
            # Few large fits lose less than many small ones, so tokens gather until they are worth one.
            unread = unjudged_tokens(before) + count
            if evict.budget:
                held = np.concatenate([x.held for x in histories if not x.spec.window]).mean() + count
                # The next chunk has to fit too, and the two copies that a fit makes of the fullest layer.
                copies = 2 * evict.layer_weight(0) / len(settings.compressed)
                room = evict.budget * (BUDGETS_HELD - copies) - evict.reserved_tokens
                waits = bool(chunk and not chunk.is_last and held + count <= room)
            else:
                is_first_prompt = self._after.length == (chunk.prompt_tokens if chunk else count)
                is_final = is_first_prompt or unread >= DOCUMENT_TOKENS
        replayed = 0
        if isinstance(evict, ReplayPolicy) and prompted and is_final and not waits:
            replayed = unread
            if (self._after.token_ids[self._after.length - replayed :] < 0).any():
                raise InvalidInput(f"{type(evict).__name__} replays the prompt, so it needs input_ids and no images.")
        may_prune = self._after.length > RECENT_TOKENS if feed.may_prune is None else feed.may_prune
        self._seen: dict[int, Observation] = {}
        self.pending = Pending(count, prompted, is_final, waits, may_prune, replayed, self._seen)

        # A first step shrinks each layer before the next one runs, so that the whole prompt is never held.
        self.at_once = is_first and count > 0 and not (waits or is_draft or isinstance(evict, ReplayPolicy))
        self._is_unpruned = prune is not None and any(
            x.records.channels is None and not x.spec.window for x in histories
        )
        wanted = max(
            _wanted_queries(before, self.pending), prune.observed_queries if prune and self._is_unpruned else 0
        )
        if waits and chunk and chunk.upcoming >= wanted:
            wanted = 0
        self._queries = count if wanted and is_draft else min(wanted, count)
        self.by_layer = self.at_once or (self._queries > _HELD_QUERIES and not is_draft)
        self.is_watching = self.at_once or self._queries > 0
        self._done: dict[int, History] = {}
        self.clipped = 0

    def see(self, layer: int, history: History, seen: Observation | None, keys: Tensor, values: Tensor) -> None:
        """After the layer's append. `history` includes it, unless the layer is compressed `at_once`."""
        observed = {}
        if seen is not None and self._queries:
            observed[layer] = seen._replace(queries=seen.queries[:, -self._queries :].clone())
        if not self.by_layer:
            self._seen |= observed
            return
        pending = self.pending._replace(tokens=self._queries, observations=observed)
        history = _exact_history(history.spec, layer, keys, values) if self.at_once else history.of_layer(layer)
        alone = _observe(self._after._replace(histories=(history,)), pending)
        if self.at_once:
            # Evicts first and quantises afterwards, from exact pages that last for this layer only.
            alone, changes = _plan(alone, pending)
            alone = _apply(alone, changes[0] if changes else Change(layer, None, False), (keys, values))
            self.clipped += alone.clipped - self._after.clipped
        self._done[layer] = alone.histories[0]

    def commit(self, sequence: Sequence) -> Sequence:
        pending = self.pending._replace(tokens=self._queries)
        if self._done:
            sequence = sequence.grouped([*(x for x in sequence.histories if x.spec.window), *self._done.values()])
            sequence = sequence._replace(judged_at=sequence.length, clipped=sequence.clipped + self.clipped)
        is_due = self._seen or pending.prompted or sequence.settings.has_budget or self._is_unpruned
        return sequence._replace(pending=pending) if is_due and not self.at_once else sequence


def plan_changes(sequence: Sequence) -> tuple[Sequence, deque[Change]]:
    """The sequence with its scores up to date and nothing pending, and the changes that are due in it.

    It runs the policies' own code, which may raise. A replay has to come first.
    """
    if (pending := sequence.pending) is None:
        return sequence, deque()
    sequence = _observe(sequence._replace(pending=None), pending)
    return (sequence, deque()) if pending.waits else _plan(sequence, pending)


def apply_changes(
    sequences: list[Sequence], row: int, changes: deque[Change], before_fit: Callable[[], object] = tuple
) -> None:
    """In place, so that a layer's old pages can go before the next takes any. What fails stays in `changes`."""
    while changes:
        if changes[0].references:
            before_fit()
        sequences[row] = _apply(sequences[row], changes[0])
        changes.popleft()
        if not changes:
            sequences[row] = sequences[row].grouped(sequences[row].histories)


def _wanted_queries(sequence: Sequence, pending: Pending) -> int:
    """Under a ratio, a window of generated queries would be stale before the next prompt is scored."""
    if (evict := sequence.settings.evict) is None or pending.replayed or (evict.refits and pending.waits):
        return 0
    return evict.observed_queries if pending.prompted or evict.budget or evict.observed_queries == ALL_QUERIES else 0


def _observe(sequence: Sequence, pending: Pending) -> Sequence:
    evict, prune, count = sequence.settings.evict, sequence.settings.prune, pending.tokens
    if not (pending.observations and count):
        return sequence
    histories = list(sequence.histories)
    for index, history in enumerate(histories):
        if not history.spec.window:
            if evict and _wanted_queries(sequence, pending):
                history = remember_attention(history, evict, pending.observations, count)
            if prune and history.records.channels is None:
                history = _remember_energy(history, prune.observed_queries, pending.observations, count)
            histories[index] = history
    return sequence._replace(histories=tuple(histories), judged_at=sequence.length)


def _remember_energy(history: History, window: int, seen: Mapping[int, Observation], count: int) -> History:
    """Squares summed over the last queries and their group. Earlier steps fade."""
    taken = min(count, window)
    squares = torch.stack([seen[layer].queries[:, count - taken : count] for layer in history.layers]).float().square()
    energy = squares.reshape(len(history.held), -1, squares.shape[3]).sum(1).cpu().numpy()
    if history.records.query_energy is not None:
        energy += history.records.query_energy * (1 - taken / window)
    return history.with_records(query_energy=energy)


def _plan(sequence: Sequence, pending: Pending) -> tuple[Sequence, deque[Change]]:
    evict, targets = sequence.settings.evict, eviction_targets(sequence, pending)
    ready = (x for x in sequence.histories if pending.may_prune and x.tokens and x.records.query_energy is not None)
    pruned = {layer for history in ready for layer in history.layers}
    if not (targets or pruned):
        return sequence, deque()
    layers, keeps = sequence.by_layer(), dict[int, Mask]()
    references = (pending.references or {}) if evict and evict.refits else {}
    for group, target in targets.items():
        assert evict is not None
        bonuses = [references[layer].bonuses if layer in references else None for layer in group]
        chosen = select_tokens(evict, [layers[layer] for layer in group], target, _sinks(sequence, evict), bonuses)
        keeps.update(zip(group, chosen, strict=True))
    changes = deque(Change(x, keeps.get(x), x in pruned, references.get(x)) for x in sorted({*keeps, *pruned}))
    return sequence._replace(histories=tuple(layers.values()), judged_at=sequence.length), changes


def _apply(sequence: Sequence, change: Change, exact: tuple[Tensor, Tensor] | None = None) -> Sequence:
    """Given `exact`, the layer's tokens as the model gave them, those that stay are encoded from that."""
    history = next(history for history in sequence.histories if history.layers == (change.layer,))
    settings, geometry, clipped = sequence.settings, history.spec.geometry, 0
    keep = first(history.held) if change.keep is None else change.keep
    if exact is None and not change.prune:
        changed = compact(history, keep)
    else:
        keys, values = exact or history.decode()
        keys, values = saturated(keys, geometry.key_dtype), saturated(values, geometry.value_dtype)
        empty = settings.empty_history(history.layers, geometry, change.prune)
        empty = empty.in_spec(empty.spec.with_biases(settings.pools, history.has_biases, history.has_biases))
        if change.prune and settings.prune:
            kept_keys = keys.float().where(torch.from_numpy(keep).to(geometry.device)[..., None], 0.0)
            energy = torch.from_numpy(np.asarray(history.records.query_energy)).to(geometry.device)
            empty = empty.with_records(channels=settings.prune.channels(energy, kept_keys).int().cpu().numpy())
        changed, clipped = rebuild(history, keep, empty, keys, values)
    if change.references and settings.evict:
        sinks = _sinks(sequence, settings.evict)
        if changed.spec.recent_tokens and not settings.has_budget:
            # Beside so few tokens, the precise copies that the next turn would drop anyway take much of the room.
            changed = begin_turn(changed)._replace(turn=None)
        with torch.autocast(geometry.device.type, enabled=False):
            changed, more = fit_layer(history, changed, keep, change.references, settings.evict, sinks, settings.pools)
        clipped += more
        if not settings.has_budget:  # a ratio never ranks these tokens again
            changed = changed.with_records(attention=None)
    histories = tuple(changed if each is history else each for each in sequence.histories)
    return sequence._replace(histories=histories, clipped=sequence.clipped + clipped)


def _sinks(sequence: Sequence, policy: Policy) -> int:
    return max(policy.sinks, policy.system_tokens(sequence.token_ids))


def _exact_history(like: LayerSpec, layer: int, keys: Tensor, values: Tensor) -> History:
    pools, geometry = Pools(like.body.backend.name), Geometry.of(keys[None], values[None])
    empty = History.empty(LayerSpec.build(pools, geometry, ("exact", "exact"), latent=like.latent), (layer,))
    history, slots = empty.reserve(keys.shape[1])
    plan = Plan([keys.shape[1]], [RowPlan(0, (layer,), [], slots)])
    like.body.backend.prepare(plan).run(layer, keys[None], values[None], True)
    return history
