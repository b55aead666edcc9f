"""Decoder blocks, on the C++ kernels."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from kvfold import _native
from kvfold.backends.blocks import Attention, Block
from kvfold.formats.gains import KeyGains

_LONG_PASS = 256
# On these, PyTorch multiplies floats with matrix units.
_HAS_MATRIX_UNITS = sys.platform == "darwin" or getattr(torch.cpu, "_is_amx_tile_supported", bool)()


class NativeDecoder:
    def is_faster(self, tokens: int, is_quantised: bool) -> bool:
        return tokens <= _LONG_PASS or is_quantised or not (_HAS_MATRIX_UNITS or _native.current_build() == "portable")

    def stamp(self, objects: list[Any]) -> bytes | None:
        return _native.stamp(objects, Tensor, getattr(Tensor, "__dlpack_c_exchange_api__", None))

    def bind(self, block: Block) -> _native.Block:
        return _native.Block(_exported(block))

    def run(
        self,
        blocks: tuple[Any, ...],
        x: Tensor,
        step: Any = None,
        rope: tuple[Tensor, Tensor] | None = None,
        gains: KeyGains | None = None,
    ) -> Tensor:
        output = torch.empty_like(x)
        cos, sin = (None, None) if rope is None else map(to_dlpack, rope)
        arrays = gains.arrays if gains else {}
        _native.run_blocks(blocks, step and step.native, to_dlpack(x), to_dlpack(output), cos, sin, arrays)
        return output

    def project(self, block: Any, heads: Attention, x: Tensor, rope: tuple[Tensor, Tensor]) -> list[Tensor]:
        parts = [x.new_empty(*x.shape[:2], n, heads.head_width) for n in (heads.heads, heads.kv_heads, heads.kv_heads)]
        block.project(*map(to_dlpack, (x, *rope, *parts)))
        return parts

    def finish(self, block: Any, attended: Tensor, x: Tensor) -> Tensor:
        output = torch.empty_like(x)
        block.finish(*map(to_dlpack, (attended.contiguous(), x, output)))
        return output


def _exported(spec: Any) -> Any:
    if isinstance(spec, Tensor):
        return to_dlpack(spec)
    if isinstance(spec, tuple):
        return getattr(type(spec), "_make", tuple)(map(_exported, spec))
    return spec
