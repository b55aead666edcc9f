"""Runs programs on the C++ kernels."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from kvfold import _native
from kvfold.backends.operations import Buffer, Inputs, Operation, Value

_LONG_PASS = 256
_DTYPES = torch.float32, torch.bfloat16, torch.float16  # in the order of their codecs
# On these, PyTorch multiplies floats with matrix units.
_HAS_MATRIX_UNITS = sys.platform == "darwin" or getattr(torch.cpu, "_is_amx_tile_supported", bool)()


class NativeInterpreter:
    def is_faster(self, tokens: int, is_quantised: bool) -> bool:
        return tokens <= _LONG_PASS or is_quantised or not (_HAS_MATRIX_UNITS or _native.current_build() == "portable")

    def stamp(self, objects: list[Any]) -> bytes | None:
        return _native.stamp(objects, Tensor, getattr(Tensor, "__dlpack_c_exchange_api__", None))

    def bind(
        self, operations: list[Operation], homes: list[int], buffers: list[Buffer], dtype: torch.dtype
    ) -> _native.Program:
        return _native.Program(exported(tuple(operations)), homes, buffers, _DTYPES.index(dtype))

    def start(self, bound: _native.Program, inputs: Inputs) -> "NativeRun":
        tokens, counts, ids, tables, step, gains, states, stretches, kept, output = inputs
        given = Inputs(
            tokens,
            counts,
            None if ids is None else to_dlpack(ids),
            [(to_dlpack(cos), to_dlpack(sin)) for cos, sin in tables],
            step and step.native,
            gains,
            [list(map(to_dlpack, tensors)) for tensors in states],
            stretches,
            kept,
            None if output is None else to_dlpack(output),
        )
        return NativeRun(bound, given)


class NativeRun(_native.Run):
    def read(self, value: Value, tensor: Tensor) -> None:
        super().read(value, to_dlpack(tensor))

    def write(self, value: Value, tensor: Tensor) -> None:
        super().write(value, to_dlpack(tensor))


def exported(spec: Any) -> Any:
    """With a DLPack capsule in the place of each tensor."""
    if isinstance(spec, Tensor):
        return to_dlpack(spec)
    if isinstance(spec, tuple) and type(spec) is not Value:
        return getattr(type(spec), "_make", tuple)(map(exported, spec))
    return spec
