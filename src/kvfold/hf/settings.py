"""What a cache and its forks have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import nn

from kvfold.cache.compression import Compression
from kvfold.cache.history import History
from kvfold.cache.options import FP8Scales, check_scales, layer_scales
from kvfold.cache.projection import Projections
from kvfold.cache.spec import Geometry, LayerSpec
from kvfold.cache.store import Store
from kvfold.errors import InvalidInput
from kvfold.formats import Format, parse_format
from kvfold.hf.checkpoint import checkpoint_scales
from kvfold.hf.model.parts import is_latent, state_bytes
from kvfold.hf.model.plan import LayerPlan, plan_layers
from kvfold.hf.recurrent import SnapshotRule
from kvfold.policies import Policy, ThinK
from kvfold.storage.projections import load_projections

Scales = FP8Scales | Literal["dynamic"] | None


@dataclass(frozen=True)
class Settings:
    plans: tuple[LayerPlan, ...]
    format: tuple[str, str]
    store: Store
    scales: FP8Scales | None
    scales_source: str | None  # "checkpoint", "given" or "dynamic"; None without FP8
    compression: Compression | None
    projections: Projections | None
    is_latent: bool  # the model has MLA
    snapshots: SnapshotRule

    @staticmethod
    def of(
        model: nn.Module,
        format: Format,
        evict: Policy | None,
        prune: ThinK | None,
        store: Store,
        scales: Scales,
        latent: Path | str | None,
        snapshot_interval: int,
        snapshot_bytes: int | None,
    ) -> "Settings":
        plans, names = plan_layers(model), parse_format(format)
        layers = [index for index, plan in enumerate(plans) if plan.kind == "attention"]
        is_hybrid = any(plan.kind == "recurrent" for plan in plans)
        has_mla = any(map(is_latent, model.modules()))
        if has_mla and (prune is not None or latent is not None):
            raise InvalidInput("This model caches latents already, so prune= and latent= do not apply. Leave them out.")
        if latent is not None and (prune is not None or scales not in (None, "dynamic")):
            raise InvalidInput("latent= changes the basis of the keys, so it rules out prune= and fixed FP8 scales.")
        projections = None if latent is None else load_projections(latent)
        if projections is not None and sorted(projections) != layers:
            raise InvalidInput(
                f"{latent} was fitted for a model with other layers. Fit this one with kvfold calibrate."
            )
        return Settings(
            plans,
            names,
            store,
            *_choose_scales(model, names, "dynamic" if projections else scales, layers),
            _compression(evict, prune, tuple(layer for layer in layers if not plans[layer].window)),
            projections,
            has_mla,
            SnapshotRule.of(snapshot_interval, snapshot_bytes, state_bytes(model) if is_hybrid else 0),
        )

    def compresses(self, layer: int) -> bool:
        return self.compression is not None and layer in self.compression.layers

    def spec(self, layer: int, geometry: Geometry, pruned: bool = False) -> LayerSpec:
        compression = self.compression if self.compresses(layer) else None
        narrow_keys = None if self.projections is None else self.projections[layer].key_rank
        if pruned and compression and compression.prune:
            narrow_keys = compression.prune.kept_width(geometry.key_width)
        return LayerSpec.build(
            self.store,
            geometry,
            self.format,
            self.plans[layer].window,
            None if self.scales is None else layer_scales(self.scales, layer, geometry.heads),
            latent=self.is_latent,
            fixed_centres=compression is not None and compression.evict is not None,
            narrow_keys=narrow_keys,
            recent_fp8=True,
            whole_lead=self.projections is not None,
        )

    def empty_history(self, layer: int, geometry: Geometry, rows: int, pruned: bool = False) -> History:
        history = History.empty(self.spec(layer, geometry, pruned), rows)
        if self.projections is None:
            return history
        leading = np.arange(self.projections[layer].key_rank, dtype=np.int32)
        return history._replace(channels=np.tile(leading, (rows * geometry.heads, 1)))

    def full_token_bytes(self, layer: int, geometry: Geometry) -> int:
        """What a stock cache takes for one token of the layer."""
        if self.projections is not None:
            geometry = geometry._replace(value_width=self.projections[layer].value_down.shape[1])
        return geometry.token_bytes


def _choose_scales(
    model: nn.Module, format: tuple[str, str], scales: Any, layers: list[int]
) -> tuple[FP8Scales | None, str | None]:
    source = "given"
    if scales is None and "fp8_e4m3" in format:  # checkpoints' scales follow that type's range
        scales, source = checkpoint_scales(model), "checkpoint"
    if scales is None or (isinstance(scales, str) and scales == "dynamic"):
        return None, "dynamic" if any(name.startswith("fp8") for name in format) else None
    check_scales(scales, format, layers)
    return dict(scales), source


def _compression(evict: Any, prune: Any, layers: tuple[int, ...]) -> Compression | None:
    if evict is not None and not isinstance(evict, Policy):
        raise InvalidInput(f"evict takes a policy such as kvfold.SnapKV(compression_ratio=0.5), not {evict!r}.")
    if prune is not None and not isinstance(prune, ThinK):
        raise InvalidInput(f"prune takes kvfold.ThinK(compression_ratio=0.4), not {prune!r}.")
    prune = prune if prune and prune.compression_ratio else None
    if evict is None and prune is None:
        return None
    if not layers:
        raise InvalidInput(
            "Every attention layer of this model has a sliding window, which bounds it already. "
            "Leave out evict= and prune=."
        )
    return Compression(evict, prune, layers)
