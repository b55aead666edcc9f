"""What a layer stores, and in which pools."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvfold.cache.pools import Pool, Pools
from kvfold.checks import whole_number
from kvfold.formats import CODECS, MAX_WIDTH, PAGE_TOKENS, SMALL_PAGE_TOKENS, Layout, codec_for

# The first tokens draw much of the attention and the newest most of the rest, so their errors count most.
LEAD_TOKENS = 16
RECENT_TOKENS = 32
# Two bits lose more and leave more room, unless eviction has left so few pages that these would outweigh them.
INT2_RECENT_TOKENS, INT2_TURN_TOKENS = 64, 48
FP8_RECENT_TOKENS = 64  # an extra 16-bit copy costs less beside 8 bits than beside 4


class Geometry(NamedTuple):
    heads: int
    key_width: int
    value_width: int
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(keys: Tensor, values: Tensor) -> "Geometry":
        """From tensors [rows, heads, tokens, width]."""
        return Geometry(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype, values.dtype, keys.device)

    @property
    def token_bytes(self) -> int:
        """What one token takes uncompressed."""
        return self.heads * (self.key_width * self.key_dtype.itemsize + self.value_width * self.value_dtype.itemsize)


class LayerSpec(NamedTuple):
    geometry: Geometry
    window: int  # 0 is none
    body: Pool
    precise: Pool  # for the lead and the recent tokens
    lead_tokens: int
    recent_tokens: int
    latent: bool
    fixed_centres: bool
    turn_tokens: int = SMALL_PAGE_TOKENS  # of the recent ones, which a new turn starts from and keeps
    summaries: Pool | None = None  # under sparse attention

    @staticmethod
    def build(
        pools: Pools,
        geometry: Geometry,
        format: tuple[str, str],
        window: int = 0,
        *,
        latent: bool = False,
        fixed_centres: bool = False,
        narrow_keys: int | None = None,
        whole_lead: bool = False,
        recent_fp8: bool = False,
        sparse: bool = False,
    ) -> "LayerSpec":
        """`fixed_centres` gives all of a stream's pages one centre, so that eviction can move codes between
        them. With `narrow_keys` the body holds that many key channels, and the recent keys stay whole."""
        widths = [whole_number("The head size", n, 1, MAX_WIDTH) for n in (geometry.key_width, geometry.value_width)]
        dtypes = geometry.key_dtype, geometry.value_dtype
        keys, values = map(codec_for, format, dtypes)
        # Sixteen bits at most, so that the size of a compressed cache does not depend on the model's dtype.
        precise_keys, precise_values = (
            CODECS["scaled_float16"] if dtype == torch.float32 and name != "exact" else codec_for("exact", dtype)
            for name, dtype in zip(format, dtypes, strict=True)
        )
        body = Layout.of(keys, narrow_keys or widths[0], values, widths[1], PAGE_TOKENS)
        precise = Layout.of(precise_keys, widths[0], precise_values, widths[1], SMALL_PAGE_TOKENS)
        recent_tokens = RECENT_TOKENS if keys.is_narrow or values.is_narrow or narrow_keys else 0
        turn_tokens = SMALL_PAGE_TOKENS
        if min(keys.bits, values.bits) <= 2 and not fixed_centres:
            recent_tokens, turn_tokens = INT2_RECENT_TOKENS, INT2_TURN_TOKENS
        if recent_fp8 and not recent_tokens and (keys.is_fp8 or values.is_fp8):
            recent_tokens = FP8_RECENT_TOKENS
        sparse &= not window and pools.backend(geometry.device).has_sparse
        return LayerSpec(
            geometry,
            window,
            pools.pool(body, geometry.device),
            pools.pool(precise, geometry.device),
            LEAD_TOKENS if keys.is_integer or values.is_integer or whole_lead else 0,
            recent_tokens,
            latent,
            fixed_centres and keys.is_integer,
            turn_tokens,
            pools.pool(body.summarised(), geometry.device) if sparse else None,
        )

    def with_biases(self, pools: Pools, body: bool, precise: bool) -> "LayerSpec":
        """With room for a logit bias in the pages that are named, and in those that had it."""
        biased = (
            pools.pool(pool.memory.layout.with_biases(), self.geometry.device) if is_wanted else pool
            for pool, is_wanted in ((self.body, body), (self.precise, precise))
        )
        return self._replace(body=next(biased), precise=next(biased))
