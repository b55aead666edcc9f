"""A saved cache: its settings and its sequences, to and from a file. `docs/saving.md` describes the format."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kvfold.cache.bundling import bundled
from kvfold.cache.clusters import Clusters
from kvfold.cache.history import History
from kvfold.cache.options import layer_scales
from kvfold.cache.pools import Pools
from kvfold.cache.ragged import Mask
from kvfold.cache.recurrent import LayerState, Recurrent, Snapshot
from kvfold.cache.sequence import UNKNOWN, Sequence, encode_ids
from kvfold.cache.settings import Architecture, Settings
from kvfold.checks import whole_number
from kvfold.errors import CacheFileError, InvalidInput
from kvfold.formats.gains import KeyGains
from kvfold.pages import Counts
from kvfold.policies import Policy, ThinK
from kvfold.storage.container import START_BYTES, Contents, header_end, parse, require, serialise
from kvfold.storage.files import read_file, write_file
from kvfold.storage.histories import (
    add_layer,
    add_recent,
    describe_history,
    read_clipped,
    read_geometry,
    read_layer,
    read_recent,
)
from kvfold.storage.policies import describe_policy
from kvfold.storage.projections import MATRICES, checked_projection

Devices = Mapping[int, torch.device]  # of each layer

_KIND = "cache"
_MOST_TOKENS = 2**31 - 1
_MOST_ROWS = 2**20
_SNAPSHOT_KINDS = ("regular", "turn", "drafts")


class Rows(NamedTuple):
    """Sequences as the rows of a batch, which is how transformers and a file see them."""

    sequences: list[Sequence]
    columns: int = 0  # of the input so far, padding included
    padding: Mask | None = None  # [rows, columns up to the last pad]: True at real tokens
    drafted: int = 0  # columns since the last crop, while assisted decoding runs
    reused: int = 0  # columns that came from a prefix store


def write_cache_file(path: Any, contents: Contents) -> None:
    try:
        write_file(Path(os.path.realpath(path := _checked_path(path))), serialise(_KIND, contents))
    except OSError as error:
        raise CacheFileError(f"Cannot write {path}: {error.strerror}. Check its folder and free space.") from error


def read_cache_file(path: Any) -> Contents:
    path = _checked_path(path)
    try:
        header_end(str(path), read_file(path, START_BYTES))
        return parse(str(path), _KIND, read_file(path))
    except (OSError, MemoryError) as error:
        cause = getattr(error, "strerror", "it does not fit in memory")
        raise CacheFileError(f"Cannot read {path}: {cause}. Give a file that cache.save wrote.") from error


def add_settings(contents: Contents, settings: Settings) -> None:
    prune, projections = settings.prune, settings.projections
    contents.manifest["settings"] = {
        "format": list(settings.format),
        "evict": describe_policy(settings.evict),
        "prune": {"name": "think", "compression_ratio": float(prune.compression_ratio)} if prune else None,
        "fp8_scales": settings.scales_source,
        "latent_key_ranks": projections and [projections[layer].key_rank for layer in settings.model.windows],
        "snapshot_interval": settings.snapshots.interval,
        "snapshot_bytes": settings.snapshots.budget,
    }
    if settings.sparse is not None:  # only then, so that other settings keep their keys in a store
        contents.manifest["settings"]["sparse"] = settings.sparse
    for layer in settings.model.windows:
        if settings.key_gains is not None:
            contents.add(f"layers.{layer}.key_gains", settings.key_gains.arrays.get(layer))
        if settings.scales is not None:
            contents.add(f"layers.{layer}.fp8_scales", layer_scales(settings.scales, layer))
        if projections is not None:
            for name in MATRICES:
                contents.add(f"layers.{layer}.latent.{name}", getattr(projections[layer], name))


def read_settings(contents: Contents, model: Architecture, pools: Pools, evict: Policy | None) -> Settings:
    saved: Any = contents.manifest["settings"]
    require(saved["prune"] is None or saved["prune"]["name"] == "think", "its way of pruning is unknown")
    prune = None if saved["prune"] is None else ThinK(saved["prune"]["compression_ratio"])
    scales = projections = None
    if saved["fp8_scales"] in ("checkpoint", "given"):
        pairs = {x: contents.view(f"layers.{x}.fp8_scales", torch.float32, 2, None).clone() for x in model.windows}
        scales = {layer: (pair[0], pair[1]) for layer, pair in pairs.items()}
    if saved["latent_key_ranks"] is not None:
        projections = {}
        for layer, rank in zip(model.windows, saved["latent_key_ranks"], strict=True):
            require(type(rank) is int and 0 < rank < 2**31, "a rank is out of range")
            parts = [contents.tensors[f"layers.{layer}.latent.{name}"].clone() for name in MATRICES]
            projections[layer] = checked_projection(parts[0], parts[1], parts[2], parts[3], torch.tensor(rank))
    options = scales, saved["fp8_scales"], projections, saved["snapshot_interval"], saved["snapshot_bytes"]
    settings = Settings.of(model, pools, saved["format"], evict, prune, *options, saved.get("sparse"))
    require(saved["fp8_scales"] == settings.scales_source, "its FP8 scales do not suit its format")
    stored = {x: contents.optional(f"layers.{x}.key_gains", torch.float32, None, None) for x in model.windows}
    if gains := {layer: x for layer, x in stored.items() if x is not None}:
        require(settings.takes_gains, "its key gains do not suit its format")
        settings = settings.with_gains(KeyGains(gains))
    return settings


def add_rows(contents: Contents, settings: Settings, rows: Rows, held_elsewhere: Collection[int] = ()) -> None:
    """Nothing may be pending. Of one row's layers that are `held_elsewhere`, only the recent tokens are added."""
    sequences, descriptions = rows.sequences, dict[int, Any]()
    clipped = sum(x.clipped for x in sequences)
    own = [x._replace(histories=tuple(h for h in x.histories if h.layers[0] not in held_elsewhere)) for x in sequences]
    by_layer, histories = [sequence.by_layer() for sequence in own], dict[int, History]()
    for layer in by_layer[0] if sequences else ():
        add_layer(contents, f"layers.{layer}", [each[layer] for each in by_layer], settings.pools)
        histories[layer] = by_layer[0][layer]
    for history in (h for x in sequences for h in x.histories if h.layers[0] in held_elsewhere):
        add_recent(contents, history)
        histories |= dict.fromkeys(history.layers, history)
    for layer, history in sorted(histories.items()):
        descriptions[layer], clipped = describe_history(history, clipped), 0
    if recurrents := [sequence.recurrent for sequence in sequences if sequence.recurrent]:
        marks = {kind: [snapshot.mark for snapshot in getattr(recurrents[0], kind)] for kind in _SNAPSHOT_KINDS}
        descriptions |= dict.fromkeys(settings.model.recurrent, marks)
        _add_snapshots(contents, settings.model, recurrents)
    contents.add("padding", None if rows.padding is None else rows.padding.astype(np.uint8))
    if shifts := [(row, *shift) for row, sequence in enumerate(sequences) for shift in sequence.shifts]:
        contents.add("position_shifts", np.array(shifts))
    contents.manifest["state"] = {
        "tokens_seen": rows.columns,
        "rows": len(sequences),
        "drafted_tokens": rows.drafted,
        "reused_tokens": rows.reused,
        "layers": [descriptions.get(layer) for layer in range(settings.model.layers)],
    }


def add_tokens(contents: Contents, sequences: list[Sequence]) -> None:
    contents.add("token_ids", np.frombuffer(b"".join(x.token_ids.tobytes() for x in sequences), np.int32).copy())
    contents.add("judged_at", np.array([sequence.judged_at for sequence in sequences], np.int64))
    contents.add("reach", np.array([sequence.reach for sequence in sequences], np.int64))


def read_rows(
    contents: Contents, settings: Settings, devices: Devices, held_elsewhere: Mapping[int, History] | None = None
) -> Rows:
    saved, model = contents.manifest["state"], settings.model
    columns = whole_number("tokens_seen", saved["tokens_seen"], 0, _MOST_TOKENS)
    require(len(saved["layers"]) == model.layers, "it has the wrong number of layers")
    if not columns:
        require(not any(saved["layers"]), "it has layers but no tokens")
        return Rows([])
    count = whole_number("rows", saved["rows"], 1, _MOST_ROWS)
    padding = contents.optional("padding", torch.uint8, count, None)
    require(padding is None or padding.shape[1] <= columns, "its padding is longer than its tokens")
    lengths = np.full(count, columns) - (0 if padding is None else (padding == 0).sum(1))

    layers, clipped = [], sum(read_clipped(saved["layers"][layer]) for layer in model.windows)
    for layer in model.windows:
        if held_elsewhere and (held := held_elsewhere.get(layer)):
            require(lengths.tolist() == [held.tokens], "it holds other tokens")
            layers.append([held._replace(recent=read_recent(contents, f"layers.{layer}", held.spec, held.body))])
        else:
            geometry = read_geometry(saved["layers"][layer], devices[layer])
            gains = settings.key_gains.arrays.get(layer) if settings.key_gains else None
            require(gains is None or gains.shape == geometry[:2], "its key gains do not suit its heads")
            layers.append(read_layer(contents, settings, layer, geometry, lengths))
    recurrent = _read_snapshots(contents, model, devices, columns, count)
    judged, reach = (contents.optional(name, torch.int64, count) for name in ("judged_at", "reach"))
    judged, reach = (
        lengths * bool(settings.compressed) if judged is None else judged,
        lengths if reach is None else reach,
    )
    shifts: dict[int, list[tuple[int, int]]] = {}
    if (listed := contents.optional("position_shifts", torch.int64, None, 3)) is not None:
        for row, length, shift in listed.tolist():
            shifts.setdefault(row, []).append((length, whole_number("A position shift", shift, -length, _MOST_TOKENS)))
    sequences = []
    for row, ids in enumerate(_read_ids(contents, lengths)):
        past = tuple(shifts.get(row, ())), int(reach[row]), int(judged[row]), 0 if row else clipped
        sequence = Sequence(settings, (), recurrent(row), ids, *past)
        sequences.append(sequence.grouped(layer[row] for layer in layers))
    made, own = dict[bytes, Clusters](), columns * (count == 1)  # one row's pages are all its own
    sequences = [x._replace(histories=tuple(bundled(h, own, made) for h in x.histories)) for x in sequences]
    drafted, reused = (whole_number(key, saved[key], 0, columns) for key in ("drafted_tokens", "reused_tokens"))
    return Rows(sequences, columns, None if padding is None else padding != 0, drafted, reused)


def _read_ids(contents: Contents, lengths: Counts) -> list[bytes]:
    """Version 1 has none."""
    if (ids := contents.optional("token_ids", torch.int32, int(lengths.sum()))) is not None:
        return [encode_ids(part) for part in np.split(ids, lengths.cumsum()[:-1])]
    require(lengths.sum() <= _MOST_TOKENS // 8, "it has too many tokens")
    return [encode_ids([UNKNOWN]) * length for length in lengths.tolist()]


def _add_snapshots(contents: Contents, model: Architecture, rows: list[Recurrent]) -> None:
    snapshots = [row.snapshots for row in rows]
    for layer, shape in model.recurrent.items():
        like = next((row.now.layers[layer].convolution for row in rows if row.now.layers), torch.zeros(0))
        zeros = LayerState(like.new_zeros(1, *shape.convolution), like.new_zeros(1, *shape.matrix, dtype=torch.float32))
        for mark in snapshots[0]:
            states = [x.layers[layer].row(x.row) if x.layers else zeros for x in (each[mark] for each in snapshots)]
            contents.add(f"layers.{layer}.snapshots.{mark}.convolution", torch.cat([x.convolution for x in states]))
            contents.add(f"layers.{layer}.snapshots.{mark}.state", torch.cat([x.matrix for x in states]))


def _read_snapshots(
    contents: Contents, model: Architecture, devices: Devices, columns: int, rows: int
) -> Callable[[int], Recurrent | None]:
    """Gives each row's."""
    if not model.recurrent:
        return lambda row: None
    kinds = [contents.manifest["state"]["layers"][min(model.recurrent)][kind] for kind in _SNAPSHOT_KINDS]
    states: dict[int, dict[int, LayerState]] = {mark: {} for mark in {columns}.union(*kinds)}
    for mark, layers in states.items():
        for layer, shape in model.recurrent.items():
            name = f"layers.{layer}.snapshots.{whole_number('A snapshot', mark, 1, columns)}"
            inputs = contents.view(f"{name}.convolution", None, rows, *shape.convolution)
            require(inputs.is_floating_point(), f"{name} has the wrong dtype")
            matrix = contents.view(f"{name}.state", torch.float32, rows, *shape.matrix)
            layers[layer] = LayerState(inputs.to(devices[layer], copy=True), matrix.to(devices[layer], copy=True))
    return lambda row: Recurrent(
        Snapshot(columns, states[columns], row), *(tuple(Snapshot(x, states[x], row) for x in kind) for kind in kinds)
    )


def _checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidInput(f"A saved cache needs the path of a file, not {path!r:.80}.")
    path = os.path.expanduser(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise CacheFileError(f"{path} is a folder or a device. Give the path of a file.")
    return Path(path)
