"""A cache of low-rank latents on plain tensors, in a pool of a fixed number of blocks."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.history import History
from kvfold.cache.latent_matrices import MultiHeadLatentAttention
from kvfold.cache.paged import PagedKVCache
from kvfold.cache.segment import Segment, decode_span
from kvfold.cache.spec import LayerSpec
from kvfold.checks import check_tensor, whole_number
from kvfold.errors import InvalidInput, OutOfPages
from kvfold.formats import SMALL_PAGE_TOKENS, Format, Layout
from kvfold.formats.codecs import saturated
from kvfold.pages.allocator import ID_BYTES

__all__ = ["CompressedKVCache", "MultiHeadLatentAttention"]

Pair = tuple[Tensor, Tensor]


class _Blocks(PagedKVCache):
    """Every token lies once in one pool of small pages, so that a block is one page for each head."""

    def limit(self, max_blocks: int) -> None:
        geometry, usual = self._geometry, self._empty.histories[0].spec.body.memory.layout
        keys, values = usual.keys, usual.values
        layout = Layout.of(keys.codec, keys.width, values.codec, values.width, SMALL_PAGE_TOKENS)
        pool = self._pools.pool(layout, geometry.device)
        spec = LayerSpec(geometry, 0, pool, pool, 0, 0, False, False)
        self._empty = self._empty._replace(
            histories=tuple(History.empty(spec, x.layers) for x in self._empty.histories)
        )
        self._block_bytes = geometry.heads * (layout.page_bytes + ID_BYTES)
        self._pools.budget.limit = max_blocks * self._block_bytes

    def used(self) -> int:
        return self._pools.budget.used // self._block_bytes

    def clone(self) -> "_Blocks":
        clone = copy.copy(self)
        clone._sequences = {seq: self._twin(seq) for seq in list(self._sequences)}
        return clone

    def blocks(self, layer: int, seq: int) -> Iterator[Pair]:
        return self._decoded(self._history(layer, seq).body)

    def _decoded(self, segment: Segment) -> Iterator[Pair]:
        heads, dtype = self._geometry.heads, self._geometry.key_dtype
        for block, start in enumerate(range(0, segment.longest, SMALL_PAGE_TOKENS)):
            count = min(segment.longest - start, SMALL_PAGE_TOKENS)
            span = segment.span(np.full(heads, count))._replace(table=segment.table.ids[:, block:])
            keys, values = decode_span(span)
            yield saturated(keys[:, :count], dtype), saturated(values[:, :count], dtype)


class CompressedKVCache:
    """Keys and values held as latents. A block is 16 tokens of all heads of one layer.

    All layers, sequences and clones draw on the same `max_blocks`. A call that raises changes nothing.
    """

    def __init__(
        self,
        max_blocks: int,
        num_layers: int,
        num_heads: int,
        mla: MultiHeadLatentAttention,
        device: torch.device | str = "cpu",
        *,
        format: Format = "exact",
        backend: str = "auto",
    ) -> None:
        if not isinstance(mla, MultiHeadLatentAttention):
            raise InvalidInput(f"mla must be a kvfold.MultiHeadLatentAttention, not {type(mla).__name__}.")
        self._max_blocks = whole_number("max_blocks", max_blocks, 0)
        self._heads = whole_number("num_heads", num_heads, 1)
        options: dict[str, Any] = {"value_dim": mla.value_rank, "dtype": mla.dtype, "backend": backend}
        self._blocks = _Blocks(num_layers, num_heads, mla.key_rank, format, device=device, **options)
        self._blocks.limit(self._max_blocks)
        for name, fitted, wanted in (("layers", mla.num_layers, num_layers), ("heads", mla.num_heads, num_heads)):
            if fitted not in (None, wanted):
                raise InvalidInput(f"The matrices are for {fitted} {name}, and the cache has {wanted}.")
        self._mla = copy.copy(mla)
        self._mla._move(self.device())

    @property
    def nbytes(self) -> int:
        """The blocks of this cache's sequences, and their tables."""
        return self._blocks.nbytes

    def device(self) -> torch.device:
        return self._blocks._geometry.device

    def latent_dim(self) -> int:
        """The rank of the keys."""
        return self._mla.key_rank

    def num_free_blocks(self) -> int:
        return self._max_blocks - self._blocks.used()

    def allocate_sequence(self) -> int:
        """A new sequence, which takes no block. Ids are never reused."""
        return self._blocks.allocate_sequence()

    def free_sequence(self, seq: int) -> None:
        self._blocks.free_sequence(seq)

    def seq_len(self, layer: int, seq: int) -> int:
        return self._blocks.seq_len(layer, seq)

    def clone(self) -> "CompressedKVCache":
        """A cache with the same sequences, which shares each block until either cache writes to it."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _blocks=self._blocks.clone())
        return clone

    def __copy__(self) -> "CompressedKVCache":
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompressedKVCache":
        return self.clone()

    def append(self, layer: int, seq: int, keys: Tensor, values: Tensor) -> None:
        """`keys` and `values` are [heads, T, D]."""
        self.append_compressed(layer, seq, *self._mla.compress_kv(keys, values, layer))

    def append_batched(self, layer: int, seq: int, keys: Tensor, values: Tensor) -> None:
        """`keys` and `values` are [1, heads, T, D]."""
        check_tensor("keys", keys, [1, self._heads, "tokens", self._mla.head_dim])
        check_tensor("values", values, [*keys.shape[:3], self._mla.value_dim])
        self.append(layer, seq, keys[0], values[0])

    def append_compressed(self, layer: int, seq: int, keys: Tensor, values: Tensor) -> None:
        """`keys` and `values` are latents, [heads, T, rank]."""
        try:
            self._blocks.append(layer, seq, keys, values)
        except OutOfPages as error:
            free = self.num_free_blocks()
            if free > -(-keys.shape[1] // SMALL_PAGE_TOKENS) + 1:
                raise  # the machine's memory ran out, not the pool
            raise OutOfPages(
                f"{keys.shape[1]:,} more tokens do not fit: {free:,} of {self._max_blocks:,} blocks are free. "
                "Raise max_blocks, or free a sequence or a clone."
            ) from error

    def get_kv(self, layer: int, seq: int) -> Pair:
        """[heads, n, D] each."""
        return self._mla.decompress_kv(*self.get_compressed_kv(layer, seq), layer)

    def get_compressed_kv(self, layer: int, seq: int) -> Pair:
        """[heads, n, rank] each."""
        return self._blocks.get_kv(layer, seq)

    def iter_kv_blocks(self, layer: int, seq: int) -> Iterator[Pair]:
        return (self._mla.decompress_kv(*block, layer) for block in self.iter_compressed_blocks(layer, seq))

    def iter_compressed_blocks(self, layer: int, seq: int) -> Iterator[Pair]:
        """The blocks held at the time of the call, the last one trimmed."""
        return self._blocks.blocks(layer, seq)

    def attend(self, layer: int, seq: int, queries: Tensor, *, scale: float | None = None) -> Tensor:
        """Causal attention for the last Tq tokens, [q_heads, Tq, D] in and out. No latent is decompressed."""
        mla = self._mla
        check_tensor("queries", queries, ["q_heads", "tokens", mla.head_dim], mla.dtype, self.device())
        if len(queries) % self._heads:
            raise InvalidInput(f"The {len(queries)} query heads must be a multiple of the {self._heads} KV heads.")
        scale = mla.head_dim**-0.5 if scale is None else scale
        return mla._restore(self._blocks.attend(layer, seq, mla._absorb(queries, layer), scale=scale), layer)
