"""What a cache reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, repr=False)
class CacheStats:
    tokens_seen: int  # columns of the input so far, padding included
    tokens_held: int  # the mean over rows, layers and KV heads
    nbytes: int
    uncompressed_nbytes: int  # what transformers' DynamicCache would hold
    reused_tokens: int  # taken from a prefix store instead of being computed
    clipped_values: int  # beyond the range of a fixed FP8 scale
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
        if self.clipped_values:
            parts.append(f"{self.clipped_values:,} values clipped")
        return ", ".join([*parts, f"{self.format} on the {self.backend} backend"])


def readable_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
