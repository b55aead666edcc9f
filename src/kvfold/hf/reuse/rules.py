"""Which caches may stand in for each other, and where each kind can be cut."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from kvfold.cache.history import History
from kvfold.errors import InvalidInput
from kvfold.hf.model.context import rope_switch
from kvfold.hf.model.parts import outer_model, text_config
from kvfold.hf.saving.identity import describe_model, digest_json, digest_tensors
from kvfold.hf.saving.settings import add_settings
from kvfold.hf.settings import Settings
from kvfold.hf.state import State
from kvfold.policies import KVzip
from kvfold.storage.container import Contents


def store_key(model: nn.Module, settings: Settings, length: int) -> str:
    """Everything but the tokens that the cache of `length` tokens depends on."""
    outer, switch, contents = outer_model(model), rope_switch(text_config(model)), Contents()
    add_settings(contents, settings)
    device = outer.device.type
    return digest_json(
        [
            describe_model(outer),
            outer.config.model_type,
            digest_tensors([*_steady_buffers(outer), *contents.tensors.values()]),
            contents.manifest,
            str(outer.dtype),
            torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device)),
            outer.training,
            switch is not None and length > switch,
        ]
    )


def _steady_buffers(model: nn.Module) -> Iterator[Tensor]:
    """Two kinds of RoPE rewrite their frequencies as they run, and keep the first ones under another name."""
    for module in model.modules():
        moves = any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope"))
        for name, buffer in module._buffers.items():
            if buffer is not None and not (moves and "original" not in name):
                yield buffer


def paged_layers(settings: Settings) -> list[int]:
    """The layers whose pages depend only on the tokens up to them, so that a longer prompt's serve a shorter one."""
    if settings.compression is not None:
        return []
    return [layer for layer, plan in enumerate(settings.plans) if plan.kind == "attention" and not plan.window]


def paged_histories(settings: Settings, state: State) -> dict[int, History]:
    return {layer: held for layer in paged_layers(settings) if isinstance(held := state.layers[layer], History)}


def needs_state(settings: Settings) -> bool:
    """Whether pages alone are not enough. Narrow keys lose too much without their recent tokens."""
    stored = sum(plan.kind != "none" for plan in settings.plans)
    return len(paged_layers(settings)) < stored or settings.projections is not None


def shortest_usable(settings: Settings, length: int, switch: int | None) -> int:
    """The shortest prefix that a cache of `length` tokens may continue from."""
    compression = settings.compression
    if compression is not None and (compression.prune or not isinstance(compression.evict, KVzip)):
        return length  # what was dropped was chosen with the end of that prompt in view
    return switch + 1 if switch is not None and length > switch else 1


def cut(settings: Settings, state: State, most: int) -> State | None:
    """A fork of the state at the last point, up to `most` tokens, to which it can go back."""
    if most >= state.seen:
        return state.fork()
    if settings.compression is not None or settings.projections is not None:
        return None
    for recurrent in state.recurrents[:1]:
        most = max((snapshot.seen for snapshot in recurrent.snapshots if snapshot.seen <= most), default=0)
    try:
        return state.fork().crop(state.seen - most) if most else None
    except InvalidInput:  # a sliding window has moved on
        return None
