"""Lets the policies act on a pass that has ended."""

from functools import partial
from typing import Any

from kvfold.cache.compression import Change
from kvfold.cache.history import History
from kvfold.hf.passes.replay import Runner, score_by_replay
from kvfold.hf.settings import Settings
from kvfold.hf.state import State
from kvfold.policies import KVzip


def plan_changes(settings: Settings, config: Any, state: State, run: Runner) -> tuple[State, dict[int, Change]]:
    """The state with its scores up to date and nothing pending, and the changes that are due in it."""
    pending, compression = state.pending, settings.compression
    if pending is None or compression is None:
        return state, {}
    state = state._replace(pending=None)
    if pending.replay is not None and isinstance(compression.evict, KVzip):
        state = score_by_replay(settings, config, compression.evict, state, pending.replay, run)
    histories = {layer: _history(state, layer) for layer in compression.layers}
    prompted, replayed = bool(pending.prompted.any()), pending.replay is not None
    for layer, seen in pending.observations.items():
        histories[layer] = compression.observe(histories[layer], seen, pending.counts, prompted, replayed)
    return state.with_layers(histories), compression.plan(histories, pending.prompted, pending.final, pending.may_prune)


def apply_change(settings: Settings, state: State, layer: int, change: Change) -> State:
    assert settings.compression is not None
    history = _history(state, layer)
    empty = partial(settings.empty_history, layer, history.spec.geometry, state.rows)
    return state.with_layers({layer: settings.compression.apply(history, change, empty)})


def _history(state: State, layer: int) -> History:
    history = state.layers[layer]
    assert isinstance(history, History)
    return history
