"""A cache's settings, to and from a file."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kvfold.cache.options import check_scales, layer_scales
from kvfold.cache.store import Store
from kvfold.hf.settings import Settings
from kvfold.policies import Policy, ThinK
from kvfold.storage.container import Contents, require
from kvfold.storage.policies import describe_policy
from kvfold.storage.projections import MATRICES, checked_projection


def add_settings(contents: Contents, settings: Settings) -> None:
    compression, projections = settings.compression, settings.projections
    prune = compression and compression.prune
    contents.manifest["settings"] = {
        "format": list(settings.format),
        "evict": describe_policy(compression.evict if compression else None),
        "prune": {"name": "think", "compression_ratio": float(prune.compression_ratio)} if prune else None,
        "fp8_scales": settings.scales_source,
        "latent_key_ranks": projections and [projections[layer].key_rank for layer in _attention_layers(settings)],
        "snapshot_interval": settings.snapshots.interval,
        "snapshot_bytes": settings.snapshots.budget,
    }
    for layer in _attention_layers(settings):
        if settings.scales is not None:
            contents.add(f"layers.{layer}.fp8_scales", layer_scales(settings.scales, layer))
        if projections is not None:
            for name in MATRICES:
                contents.add(f"layers.{layer}.latent.{name}", getattr(projections[layer], name))


def read_settings(contents: Contents, model: nn.Module, evict: Policy | None, store: Store) -> Settings:
    saved: Any = contents.manifest["settings"]
    require(saved["prune"] is None or saved["prune"]["name"] == "think", "its way of pruning is unknown")
    prune = None if saved["prune"] is None else ThinK(saved["prune"]["compression_ratio"])
    snapshots = saved["snapshot_interval"], saved["snapshot_bytes"]
    settings = Settings.of(model, saved["format"], evict, prune, store, "dynamic", None, *snapshots)
    layers = _attention_layers(settings)
    if saved["fp8_scales"] != settings.scales_source:
        require(saved["fp8_scales"] in ("checkpoint", "given"), "its FP8 scales do not suit its format")
        pairs = {layer: contents.view(f"layers.{layer}.fp8_scales", torch.float32, 2, None).clone() for layer in layers}
        scales = {layer: (pair[0], pair[1]) for layer, pair in pairs.items()}
        check_scales(scales, settings.format, layers)
        settings = replace(settings, scales=scales, scales_source=saved["fp8_scales"])
    if saved["latent_key_ranks"] is not None:
        require(not (prune or settings.scales or settings.is_latent), "its projections do not suit its other settings")
        projections = {}
        for layer, rank in zip(layers, saved["latent_key_ranks"], strict=True):
            require(type(rank) is int and 0 < rank < 2**31, "a rank is out of range")
            parts = [contents.tensors[f"layers.{layer}.latent.{name}"].clone() for name in MATRICES]
            projections[layer] = checked_projection(parts[0], parts[1], parts[2], parts[3], torch.tensor(rank))
        settings = replace(settings, projections=projections)
    return settings


def _attention_layers(settings: Settings) -> list[int]:
    return [layer for layer, plan in enumerate(settings.plans) if plan.kind == "attention"]
