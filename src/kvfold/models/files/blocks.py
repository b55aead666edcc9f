"""A tensor of a GGUF file. Its rows are whole blocks, so they can be put in another order without being decoded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import gguf
import torch
from torch import Tensor

from kvfold.backends.matrices import GGUF_TYPES, Matrix, from_floats, from_gguf
from kvfold.formats.weights import BLOCK
from kvfold.models.files.stored import Stored

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Blocks:
    """`rows` and `columns` say which of the file's go where."""

    shape: tuple[int, ...]
    kind: str  # such as Q4_K
    read: Callable[[], Tensor]  # the file's bytes, [..., rows, the size of a row]
    rows: Tensor | None = None
    columns: Tensor | None = None

    def pick(self, rows: Tensor) -> "Blocks":
        """A vector's values count as its rows."""
        if len(self.shape) == 1:
            return replace(self, shape=(len(rows),), columns=rows if self.columns is None else self.columns[rows])
        shape = (*self.shape[:-2], len(rows), self.shape[-1])
        return replace(self, shape=shape, rows=rows if self.rows is None else self.rows[rows])

    def stored(self) -> Stored:
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        bits = 8 * size / values
        if self.kind in FLOATS:
            return Stored(self.shape, bits, self._values, dtype=FLOATS[self.kind])
        if self.kind in GGUF_TYPES and (self.columns is None or (self.columns.view(-1, BLOCK).diff() == 1).all()):
            return Stored(self.shape, bits, self._values, self._matrices)
        return Stored(self.shape, bits, self._values, lambda: (from_floats(self._values(), 8),), widened=self.kind)

    def _raw(self) -> Tensor:
        return self.read() if self.rows is None else self.read().index_select(-2, self.rows)

    def _matrices(self) -> tuple[Matrix, ...]:
        order = None if self.columns is None else (self.columns[::BLOCK] // BLOCK).numpy()
        return (from_gguf(self._raw().numpy(), self.kind, order),)

    def _values(self) -> Tensor:
        if self.kind in FLOATS:
            values = self._raw().view(FLOATS[self.kind])
        else:
            values = torch.from_numpy(gguf.dequantize(self._raw().numpy(), gguf.GGMLQuantizationType[self.kind]))
        return values if self.columns is None else values.index_select(-1, self.columns)


def byte_shape(shape: Sequence[int], kind: str) -> tuple[int, ...]:
    """Raises ValueError if a row is not whole blocks."""
    if not math.prod(shape):
        raise ValueError("it is empty")
    return gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[kind])
