"""Reads the longest stored prefix of one prompt, and stores the rest."""

from collections.abc import Iterable
from contextlib import suppress

from torch import nn

from kvfold.cache.history import History
from kvfold.hf.model.parts import outer_model
from kvfold.hf.recurrent import Recurrent
from kvfold.hf.reuse.rules import needs_state, paged_histories, paged_layers
from kvfold.hf.saving.state import add_state, layer_devices, read_state
from kvfold.hf.settings import Settings
from kvfold.hf.state import State
from kvfold.storage.container import Contents, require
from kvfold.storage.histories import read_clipped, read_geometry
from kvfold.storage.prefixes.blocks import blank_history, copy_block, make_block
from kvfold.storage.prefixes.tree import Branch, Lost

_ATTEMPTS = 8


def load_prefix(branch: Branch, model: nn.Module, settings: Settings, shortest: int) -> State | None:
    for _ in range(_ATTEMPTS):
        branch.steps.clear()
        branch.follow()
        if branch.length < shortest:
            break
        with_state = next(branch.state_lengths(), 0) if needs_state(settings) else _state_at_end(branch)
        length = with_state if needs_state(settings) else branch.length
        if length < shortest:
            break
        with suppress(Lost):
            histories = _load_pages(branch, model, settings, length)
            if not with_state:
                return State((None,) * len(settings.plans), length, 1).with_layers(histories)
            with branch.state(length) as contents:
                state = read_state(contents, model, settings, histories)
                require((state.seen, state.rows) == (length, 1) and state.padding is None, "it holds other tokens")
            return state
    return None


def store_prefix(branch: Branch, model: nn.Module, settings: Settings, state: State, earlier: Iterable[State]) -> bool:
    """`earlier` are points on the way to `state` to resume from. Returns whether anything was new."""
    histories = paged_histories(settings, state)
    labels = {"model": outer_model(model).name_or_path, "setting": _label(settings)}

    def block(start: int) -> tuple[Contents, int]:
        contents, stop = make_block(histories, start, state.seen)
        contents.manifest |= labels
        return contents, stop

    branch.follow()  # another process may have stored it meanwhile
    is_new = branch.extend(block)
    if needs_state(settings) or any(history.recent.longest for history in state.histories):
        for point in (*earlier, state):
            if not branch.has_state(point.seen):
                add_state(contents := Contents(), _without_past(point), histories)
                branch.add_state(point.seen, contents)
                is_new = True
    branch.touch()
    return is_new


def _state_at_end(branch: Branch) -> int:
    return branch.length if branch.has_state(branch.length) else 0


def _load_pages(branch: Branch, model: nn.Module, settings: Settings, length: int) -> dict[int, History]:
    layers, devices = paged_layers(settings), layer_devices(model)
    histories: dict[int, History] = {}

    def take(contents: Contents, start: int, stop: int) -> None:
        for layer in layers:
            description = contents.manifest["layers"][str(layer)]
            if not start:
                empty = settings.empty_history(layer, read_geometry(description, devices[layer]), 1)
                histories[layer] = blank_history(contents, layer, empty, length)
            if stop == length:
                histories[layer] = histories[layer]._replace(clipped=read_clipped(description))
        copy_block(contents, histories, start, stop)

    if layers:
        branch.read_blocks(length, take)
    return histories


def _without_past(state: State) -> State:
    """Each earlier snapshot is a state of its own in the store."""
    recurrents = {
        index: Recurrent(
            layer.now, tuple(s for s in layer.regular if s.seen == state.seen), layer.turn and (layer.now,)
        )
        for index, layer in enumerate(state.layers)
        if isinstance(layer, Recurrent)
    }
    return state.with_layers(recurrents)._replace(reused=0)


def _label(settings: Settings) -> str:
    parts = [",".join(dict.fromkeys(settings.format))]
    if compression := settings.compression:
        if evict := compression.evict:
            parts.append(f"{type(evict).__name__.lower()}:{evict.budget or evict.compression_ratio}")
        if compression.prune:
            parts.append(f"think:{compression.prune.compression_ratio}")
    return "+".join([*parts, "latent"] if settings.projections else parts)
