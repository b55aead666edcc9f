"""Decoder blocks, as a backend that can run them is told of them. A layer is two: attention, and an MLP."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from kvfold.backends.matrices import Matrix
from kvfold.formats.gains import KeyGains


class Norm(NamedTuple):
    """By the root of the mean square, times `offset + weight`."""

    weight: Tensor
    epsilon: float
    offset: float


class Attention(NamedTuple):
    layer: int
    heads: int
    kv_heads: int
    head_width: int
    query_norm: Norm | None
    key_norm: Norm | None
    scale: float = 1.0
    softcap: float = 0.0
    window: int = 0


class Block(NamedTuple):
    """`x + residual * after(outward(f(inward(before(x)))))`, where f is attention with RoPE or a gated activation.

    With a `residual` of 0 there is no sum, and with no matrices it is the norm `before` alone.
    """

    width: int
    before: Norm | None = None
    inward: tuple[Matrix, ...] = ()  # queries, keys and values, or gates and values; in one matrix or several
    outward: Matrix | None = None
    attention: Attention | None = None
    is_gelu: bool = False  # in its tanh form; otherwise SiLU
    after: Norm | None = None
    residual: float = 0.0


class Decoder(Protocol):
    """Tokens are [..., width] and contiguous. RoPE's tables are [tokens, turned channels], and repeat if shorter."""

    def is_faster(self, tokens: int, is_quantised: bool) -> bool:
        """Than PyTorch, on this processor."""

    def stamp(self, objects: list[Any]) -> bytes | None:
        """Differs after any change to their types, a dict's entries or a tensor's place and shape. None if unknown."""

    def bind(self, block: Block) -> Any:
        """It reads the block's own tensors from then on. Raises ValueError or TypeError if it cannot."""

    def run(
        self,
        blocks: tuple[Any, ...],
        x: Tensor,
        step: Any = None,
        rope: tuple[Tensor, Tensor] | None = None,
        gains: KeyGains | None = None,
    ) -> Tensor:
        """Bound blocks in order. Attention appends to the pages of a prepared `step`, after the key `gains`."""

    def project(self, block: Any, heads: Attention, x: Tensor, rope: tuple[Tensor, Tensor]) -> list[Tensor]:
        """Queries, keys and values, each [batch, tokens, heads, width], of x [batch, tokens, width]."""

    def finish(self, block: Any, attended: Tensor, x: Tensor) -> Tensor:
        """The rest of the block, after attention."""
