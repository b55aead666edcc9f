"""A cache's state, to and from a file."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from kvfold.cache.history import History
from kvfold.cache.spec import Geometry
from kvfold.checks import whole_number
from kvfold.hf.model.parts import delta_layers, outer_model, state_shape
from kvfold.hf.recurrent import Recurrent, Snapshot
from kvfold.hf.settings import Settings
from kvfold.hf.state import Layer, State
from kvfold.storage.container import Contents, require
from kvfold.storage.histories import (
    add_history,
    describe_history,
    read_clipped,
    read_geometry,
    read_history,
    with_recent,
)

_MOST_TOKENS = 2**31 - 1
_MOST_ROWS = 2**20


def add_state(contents: Contents, state: State, held_elsewhere: Collection[int] = ()) -> None:
    """Nothing may be pending. Of the layers that are `held_elsewhere`, only the recent tokens are added."""
    layers: list[Any] = []
    for index, layer in enumerate(state.layers):
        if isinstance(layer, History):
            add_history(contents, f"layers.{index}", layer, index in held_elsewhere)
            layers.append(describe_history(layer))
        else:
            layers.append(layer and _add_recurrent(contents, f"layers.{index}", layer))
    contents.add("padding", None if state.padding is None else state.padding.astype(np.uint8))
    contents.manifest["state"] = {
        "tokens_seen": state.seen,
        "rows": state.rows,
        "drafted_tokens": state.uncommitted,
        "reused_tokens": state.reused,
        "layers": layers,
    }


def read_state(
    contents: Contents, model: nn.Module, settings: Settings, held_elsewhere: Mapping[int, History] | None = None
) -> State:
    saved = contents.manifest["state"]
    seen = whole_number("tokens_seen", saved["tokens_seen"], 0, _MOST_TOKENS)
    require(len(saved["layers"]) == len(settings.plans), "it has the wrong number of layers")
    if not seen:
        require(not any(saved["layers"]), "it has layers but no tokens")
        return State((None,) * len(settings.plans))
    rows = whole_number("rows", saved["rows"], 1, _MOST_ROWS)
    padding = contents.optional("padding", torch.uint8, rows, None)
    require(padding is None or padding.shape[1] <= seen, "its padding is longer than its tokens")
    drafted, reused = (whole_number(key, saved[key], 0, seen) for key in ("drafted_tokens", "reused_tokens"))
    state = State((), seen, rows, None if padding is None else padding != 0, None, drafted, reused)

    devices, recurrents = layer_devices(model), {module.layer_idx: module for module in delta_layers(model)}
    layers: list[Layer] = []
    for index, (plan, description) in enumerate(zip(settings.plans, saved["layers"], strict=True)):
        name = f"layers.{index}"
        if plan.kind == "attention":
            if held_elsewhere and index in held_elsewhere:
                history = with_recent(contents, name, held_elsewhere[index])
            else:
                geometry, empty = read_geometry(description, devices[index]), partial(_empty, settings, index, rows)
                history = read_history(contents, name, geometry, state.real_tokens(), empty, settings.compresses(index))
            layers.append(history._replace(clipped=read_clipped(description)))
        elif plan.kind == "recurrent":
            layers.append(_read_recurrent(contents, name, description, recurrents[index], state))
        else:
            layers.append(None)
    return state._replace(layers=tuple(layers))


def layer_devices(model: nn.Module) -> dict[int, torch.device]:
    """A model may be spread over several."""
    outer = outer_model(model)
    devices = dict.fromkeys(range(outer.config.get_text_config(decoder=True).num_hidden_layers), outer.device)
    if len(set(getattr(outer, "hf_device_map", {}).values())) > 1:
        for module in outer.get_decoder().modules():
            if type(index := getattr(module, "layer_idx", None)) is int:
                devices[index] = next(module.parameters(), outer).device
    return devices


def _empty(settings: Settings, layer: int, rows: int, geometry: Geometry, pruned: bool) -> History:
    return settings.empty_history(layer, geometry, rows, pruned)


def _add_recurrent(contents: Contents, name: str, layer: Recurrent) -> dict[str, Any]:
    # The kinds overlap, and one number of tokens has one state.
    for seen, snapshot in {snapshot.seen: snapshot for snapshot in reversed(layer.snapshots)}.items():
        resolved = snapshot.resolved()
        contents.add(f"{name}.snapshots.{seen}.convolution", resolved.convolution)
        contents.add(f"{name}.snapshots.{seen}.state", resolved.state)
    kinds = {"regular": layer.regular, "turn": layer.turn, "drafts": layer.drafts}
    return {kind: [snapshot.seen for snapshot in snapshots] for kind, snapshots in kinds.items()}


def _read_recurrent(contents: Contents, name: str, description: Any, module: Any, state: State) -> Recurrent:
    kinds = [description[kind] for kind in ("regular", "turn", "drafts")]
    device, snapshots = module.conv1d.weight.device, {}
    for seen in {state.seen}.union(*kinds):
        prefix = f"{name}.snapshots.{whole_number('A snapshot', seen, 1, state.seen)}"
        inputs = contents.view(f"{prefix}.convolution", None, state.rows, module.conv_kernel_size - 1, module.conv_dim)
        require(inputs.is_floating_point(), f"{prefix} has the wrong dtype")
        matrix = contents.view(f"{prefix}.state", torch.float32, state.rows, *state_shape(module))
        snapshots[seen] = Snapshot(seen, inputs.to(device, copy=True), matrix.to(device, copy=True))
    return Recurrent(snapshots[state.seen], *(tuple(snapshots[seen] for seen in kind) for kind in kinds))
