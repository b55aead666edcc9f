"""What a cache reports about itself."""

from dataclasses import dataclass, field

import numpy as np

from kvfold.backends.base import Backend
from kvfold.cache.settings import Settings
from kvfold.sizes import readable_bytes
from kvfold.storage.cache_file import Rows


@dataclass(frozen=True, kw_only=True, repr=False)
class CacheStats:
    tokens_seen: int  # columns of the input so far, padding included
    tokens_held: int  # the mean over rows, layers and KV heads
    nbytes: int
    uncompressed_nbytes: int  # what transformers' DynamicCache would hold
    reused_tokens: int  # taken from a prefix store instead of being computed
    clipped_values: int  # beyond the range of a fixed FP8 scale
    fp8_scales: str | None  # "checkpoint", "given" or "dynamic"; None without FP8
    format: str
    backend: str
    sparse: float | None = None  # the threshold, if sparse attention was asked for
    sparse_fallback: str | None = None  # why it attends to everything all the same
    # These are about the last pass, and not about what the cache holds.
    read_fraction: float = field(default=1.0, compare=False)  # of the history's keys, over all rows, layers and heads
    runner: str | None = field(default=None, compare=False)  # "native", "transformers" or "mixed"
    fallback_reason: str | None = field(default=None, compare=False)  # why it was not "native"

    def __repr__(self) -> str:
        parts = [f"{self.tokens_seen:,} tokens seen, {self.tokens_held:,} held", readable_bytes(self.nbytes)]
        if self.nbytes:
            ratio = self.uncompressed_nbytes / self.nbytes
            comparison = f"{ratio:.1f}x smaller" if ratio >= 1 else f"{1 / ratio:.1f}x larger"
            parts[1] += f" ({comparison} than {readable_bytes(self.uncompressed_nbytes)} uncompressed)"
        if self.reused_tokens:
            parts.append(f"{self.reused_tokens:,} tokens reused")
        if self.fp8_scales:
            parts.append(f"{self.fp8_scales} FP8 scales")
        if self.clipped_values:
            parts.append(f"{self.clipped_values:,} values clipped")
        if self.sparse is not None:
            parts.append(self.sparse_fallback or f"{self.read_fraction:.0%} read by the last pass")
        return ", ".join([*parts, f"{self.format} on the {self.backend} backend"])


def describe(
    settings: Settings, rows: Rows, nbytes: int, backend: Backend, ran: tuple[str | None, str | None]
) -> CacheStats:
    histories, (keys, values) = [x for sequence in rows.sequences for x in sequence.histories], settings.format
    uncompressed = len(rows.sequences) * settings.snapshots.row_bytes
    for history in histories:
        geometry, window = history.spec.geometry, history.spec.window
        if settings.projections is not None:
            geometry = geometry._replace(value_width=settings.projections[history.layers[0]].value_down.shape[1])
        uncompressed += (
            len(history.layers) * min(rows.columns, window - 1 if window else rows.columns) * geometry.token_bytes
        )
    backend = histories[0].spec.body.backend if histories else backend
    skipped, held = (sum(sequence.last_read[part] for sequence in rows.sequences) for part in (0, 1))
    lacks_sparse = settings.sparse is not None and not backend.has_sparse
    return CacheStats(
        tokens_seen=rows.columns,
        tokens_held=round(np.concatenate([history.held for history in histories]).mean()) if histories else 0,
        nbytes=nbytes,
        uncompressed_nbytes=uncompressed,
        reused_tokens=rows.reused,
        clipped_values=sum(int(sequence.clipped) for sequence in rows.sequences),
        fp8_scales=settings.scales_source,
        format=keys if keys == values else f"{keys} keys and {values} values",
        backend=backend.name,
        sparse=settings.sparse,
        sparse_fallback=f"all is read, since {backend.name} has no sparse attention" if lacks_sparse else None,
        read_fraction=1 - skipped / max(held, 1),
        runner=ran[0],
        fallback_reason=ran[1],
    )
