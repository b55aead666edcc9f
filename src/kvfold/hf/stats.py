"""What a cache reports about itself."""

from dataclasses import dataclass

import numpy as np

from kvfold.cache.history import History
from kvfold.hf.settings import Settings
from kvfold.hf.state import State
from kvfold.sizes import readable_bytes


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
        return ", ".join([*parts, f"{self.format} on the {self.backend} backend"])


def describe(settings: Settings, state: State, backend: str) -> CacheStats:
    histories, (keys, values) = state.histories, settings.format
    uncompressed = sum(held.now.convolution.nbytes + held.now.state.nbytes for held in state.recurrents)
    for layer, history in enumerate(state.layers):
        if isinstance(history, History):
            tokens = min(state.seen, history.spec.window - 1) if history.spec.window else state.seen
            uncompressed += state.rows * tokens * settings.full_token_bytes(layer, history.spec.geometry)
    return CacheStats(
        tokens_seen=state.seen,
        tokens_held=round(np.concatenate([history.held for history in histories]).mean()) if histories else 0,
        nbytes=state.nbytes,
        uncompressed_nbytes=uncompressed,
        reused_tokens=state.reused,
        clipped_values=sum(int(history.clipped) for history in histories),
        fp8_scales=settings.scales_source,
        format=keys if keys == values else f"{keys} keys and {values} values",
        backend=histories[0].spec.body.backend.name if histories else backend,
    )
