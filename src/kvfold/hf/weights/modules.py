"""Linear layers and embeddings whose weights are held in blocks of 8 or 4 bits."""

import torch
from torch import Tensor, nn

from kvfold.backends import load_backend
from kvfold.backends.blocks import Decoder
from kvfold.backends.matrices import Matrix
from kvfold.checks import has_data, is_tracing
from kvfold.formats import EXACT
from kvfold.formats.weights import unpack_rows

_VALUES_AT_ONCE = 1 << 22


class _Quantized(nn.Module):
    packed: Tensor

    def __init__(self, packed: Tensor, bits: int, outputs: int, inputs: int, like: Tensor) -> None:
        super().__init__()
        self.bits, self.out_features, self.in_features = bits, outputs, inputs
        self.register_buffer("packed", packed)
        # It follows the model's dtype. transformers looks for a first parameter at every step, to learn the device.
        self.like = nn.Parameter(like.new_empty(0), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        """A decoded copy, for code that wants to look. Changing it changes nothing."""
        return self._rows(torch.arange(self.out_features, device=self.packed.device))

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, int{self.bits}"

    def matrix(self) -> Matrix:
        return Matrix(self.packed, self._parameters.get("bias"), self.bits, self.out_features, self.in_features)

    def _decoder(self, x: Tensor) -> Decoder | None:
        if torch.compiler.is_compiling() or type(x) is not Tensor or not (x.is_cpu and x.numel()) or is_tracing():
            return None
        return load_backend("auto", x.device).decoder if has_data(x) and has_data(self.packed) else None

    def _rows(self, rows: Tensor) -> Tensor:
        return unpack_rows(self.packed, self.bits, rows, self.in_features).to(self.like.dtype)


class QuantizedLinear(_Quantized):
    def __init__(
        self, packed: Tensor, bits: int, outputs: int, inputs: int, like: Tensor, bias: nn.Parameter | None
    ) -> None:
        super().__init__(packed, bits, outputs, inputs, like)
        self.bias = bias

    def forward(self, input: Tensor) -> Tensor:
        bias, has_gradient = self.bias, torch.is_grad_enabled() and input.requires_grad
        fits = (
            input.dtype in EXACT
            and input.shape[-1:] == (self.in_features,)
            and (bias is None or bias.dtype == input.dtype)
        )
        if fits and not has_gradient and (decoder := self._decoder(input)):
            return decoder.multiply(self.matrix(), input.resolve_neg().contiguous())
        # The reference, and the way on other devices: a bounded part of the weight is decoded at a time.
        parts = torch.arange(self.out_features, device=input.device).split(max(_VALUES_AT_ONCE // self.in_features, 1))
        output = torch.cat([nn.functional.linear(input, self._rows(part).to(input.dtype)) for part in parts], -1)
        return output if bias is None else output + bias.to(output.dtype)


class QuantizedEmbedding(_Quantized):
    def __init__(self, packed: Tensor, bits: int, rows: int, width: int, like: Tensor, scale: Tensor | None) -> None:
        super().__init__(packed, bits, rows, width, like)
        self.num_embeddings, self.embedding_dim = rows, width
        self.register_buffer("embed_scale", scale, persistent=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        if (dtype := self.like.dtype) in EXACT and (decoder := self._decoder(input_ids)):
            vectors = decoder.look_up(self.matrix(), input_ids.long().contiguous(), dtype)
        else:
            # By way of index_select, which refuses an id that is out of range.
            rows = torch.arange(self.num_embeddings, device=input_ids.device).index_select(0, input_ids.flatten())
            vectors = self._rows(rows).reshape(*input_ids.shape, self.embedding_dim)
        scale = self._buffers["embed_scale"]
        return vectors if scale is None else vectors * scale.to(dtype)
