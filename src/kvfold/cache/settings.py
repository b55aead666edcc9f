"""What a model asks of its cache, and how a sequence of it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from kvfold.cache.history import History
from kvfold.cache.options import SPARSE_KEEPS_ALL, FP8Scales, check_scales, layer_scales, sparse_threshold
from kvfold.cache.pools import Pools
from kvfold.cache.projection import Projections
from kvfold.cache.recurrent import SnapshotRule
from kvfold.cache.spec import Geometry, LayerSpec
from kvfold.errors import InvalidInput
from kvfold.formats import CODECS, Format, parse_format
from kvfold.formats.gains import KeyGains
from kvfold.policies import Policy, ThinK


class RecurrentShape(NamedTuple):
    convolution: tuple[int, int]
    matrix: tuple[int, int, int]
    nbytes: int


class Architecture(NamedTuple):
    layers: int
    windows: Mapping[int, int]  # of each attention layer that stores keys; 0 is none
    recurrent: Mapping[int, RecurrentShape] = {}
    is_latent: bool = False  # it has MLA
    context: int | None = None  # the longest prompt
    rope_switch: int | None = None  # the length past which RoPE's frequencies change, and outdate every key
    rope_base: int | None = None  # the length past which they change with every token
    width: int = 1  # its hidden size

    def can_continue(self, reach: int, length: int) -> bool:
        """Whether keys of a sequence that reached one length are those that a prompt of another would give."""
        is_steady = self.rope_base is None or max(reach, length) <= self.rope_base
        return is_steady and (self.rope_switch is None or (reach > self.rope_switch) == (length > self.rope_switch))


@dataclass(frozen=True, eq=False)
class Settings:
    model: Architecture
    pools: Pools
    format: tuple[str, str]
    evict: Policy | None
    prune: ThinK | None
    scales: FP8Scales | None
    scales_source: str | None  # "checkpoint", "given" or "dynamic"; None without FP8
    projections: Projections | None
    snapshots: SnapshotRule
    compressed: tuple[int, ...]  # the layers that the policies act on: a sliding window bounds a layer already
    sparse: float | None = None  # the threshold
    key_gains: KeyGains | None = None
    _empty: dict[Any, tuple[History, ...]] = field(default_factory=dict)

    @staticmethod
    def of(
        model: Architecture,
        pools: Pools,
        format: Format,
        evict: Policy | None = None,
        prune: ThinK | None = None,
        scales: FP8Scales | None = None,
        scales_source: str = "given",
        projections: Projections | None = None,
        snapshot_interval: int = 64,
        snapshot_bytes: int | str | None = None,
        sparse: bool | float | None = None,
    ) -> "Settings":
        names, layers = parse_format(format), list(model.windows)
        if model.is_latent and (prune is not None or projections is not None):
            raise InvalidInput("This model caches latents already, so prune= and latent= do not apply. Leave them out.")
        if projections is not None and (prune is not None or scales is not None):
            raise InvalidInput("latent= changes the basis of the keys, so it rules out prune= and fixed FP8 scales.")
        if projections is not None and sorted(projections) != layers:
            raise InvalidInput(
                "The latents were fitted for a model with other layers. Fit this one with kvfold calibrate."
            )
        source = "dynamic" if any(name.startswith("fp8") for name in names) else None
        if scales is not None:
            check_scales(scales, names, layers)
            scales, source = dict(scales), scales_source
        if evict is not None and not isinstance(evict, Policy):
            raise InvalidInput(f"evict takes a policy such as kvfold.SnapKV(compression_ratio=0.5), not {evict!r}.")
        if prune is not None and not isinstance(prune, ThinK):
            raise InvalidInput(f"prune takes kvfold.ThinK(compression_ratio=0.4), not {prune!r}.")
        prune = prune if prune and prune.compression_ratio else None
        compressed = tuple(layer for layer in layers if not model.windows[layer] and (evict or prune))
        if (evict or prune) and not compressed:
            raise InvalidInput(
                "Every attention layer of this model has a sliding window, which bounds it already. "
                "Leave out evict= and prune=."
            )
        if (threshold := sparse_threshold(sparse)) is not None and (evict or prune):
            raise InvalidInput(SPARSE_KEEPS_ALL)
        rule = SnapshotRule.of(snapshot_interval, snapshot_bytes, sum(x.nbytes for x in model.recurrent.values()))
        return Settings(model, pools, names, evict, prune, scales, source, projections, rule, compressed, threshold)

    @property
    def takes_gains(self) -> bool:
        """Only integer keys gain from them, and latents have a basis of their own."""
        is_integer = self.format[0] != "exact" and CODECS[self.format[0]].is_integer
        return is_integer and self.projections is None and not self.model.is_latent

    def with_gains(self, gains: KeyGains | None) -> "Settings":
        return replace(self, key_gains=gains, _empty={})

    @property
    def has_budget(self) -> bool:
        return self.evict is not None and self.evict.budget is not None

    def stored_geometry(self, layer: int, given: Geometry) -> Geometry:
        """Fitted latents narrow the values that the model gives."""
        if self.projections is None:
            return given
        return given._replace(value_width=self.projections[layer].value_down.shape[2])

    def empty_history(self, layers: tuple[int, ...], geometry: Geometry, pruned: bool = False) -> History:
        """For layers of one kind. `geometry` is the stored one."""
        layer, projections = layers[0], self.projections
        narrow_keys = None if projections is None else projections[layer].key_rank
        if pruned and self.prune and layer in self.compressed:
            narrow_keys = self.prune.kept_width(geometry.key_width)
        spec = LayerSpec.build(
            self.pools,
            geometry,
            self.format,
            self.model.windows[layer],
            latent=self.model.is_latent,
            fixed_centres=self.evict is not None and layer in self.compressed,
            narrow_keys=narrow_keys,
            recent_fp8=True,
            whole_lead=projections is not None,
            sparse=self.sparse is not None,
        )
        history = History.empty(spec, layers)
        if projections is not None:
            leading = np.arange(projections[layer].key_rank, dtype=np.int32)
            history = history.with_records(channels=np.tile(leading, (len(history.held), 1)))
        return self.with_scales(history)

    def with_scales(self, history: History) -> History:
        if self.scales is None:
            return history
        scales = [layer_scales(self.scales, layer, history.spec.geometry.heads).T for layer in history.layers]
        return history.with_records(fp8_scales=np.ascontiguousarray(np.concatenate(scales)))

    def empty_histories(self, geometries: Mapping[int, Geometry]) -> tuple[History, ...]:
        """One for each kind of layer, given what the model's layers give."""
        if (key := tuple(geometries.items())) not in self._empty:
            kinds: dict[tuple[Geometry, int, int], list[int]] = {}
            for layer, given in geometries.items():
                rank = self.projections[layer].key_rank if self.projections else 0
                kinds.setdefault((self.stored_geometry(layer, given), self.model.windows[layer], rank), []).append(
                    layer
                )
            self._empty[key] = tuple(self.empty_history(tuple(x), geometry) for (geometry, *_), x in kinds.items())
        return self._empty[key]
