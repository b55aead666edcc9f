"""Linear layers, embeddings and experts whose weights are held in the layouts of `formats.weights`."""

from typing import Any

import torch
from torch import Tensor, nn

from kvfold.backends.matrices import Matrix, decode, native_kernels
from kvfold.checks import has_data, is_tracing
from kvfold.formats import EXACT

_VALUES_AT_ONCE = 1 << 22


def _kernels_for(matrix: Matrix, x: Tensor) -> Any:
    if torch.compiler.is_compiling() or type(x) is not Tensor or not (x.is_cpu and x.numel()) or is_tracing():
        return None
    return native_kernels() if has_data(x) and has_data(matrix.weight) else None


def _multiply(matrix: Matrix, x: Tensor) -> Tensor:
    bias, has_gradient = matrix.bias, torch.is_grad_enabled() and x.requires_grad
    fits = x.dtype in EXACT and x.shape[-1:] == (matrix.inputs,) and (bias is None or bias.dtype in EXACT)
    if fits and not has_gradient and (kernels := _kernels_for(matrix, x)):
        return kernels.multiply(matrix, x.resolve_neg().contiguous())  # type: ignore[no-any-return]
    # The reference, and the way on other devices: a bounded part of the weight is decoded at a time.
    parts = torch.arange(matrix.outputs, device=x.device).split(max(_VALUES_AT_ONCE // matrix.inputs, 1))
    output = torch.cat([nn.functional.linear(x, decode(matrix, part).to(x.dtype)) for part in parts], -1)
    return output if bias is None else output + bias.to(output.dtype)


def _parameter(x: Tensor | None) -> nn.Parameter | None:
    return x if x is None or isinstance(x, nn.Parameter) else nn.Parameter(x.contiguous(), requires_grad=False)


class _Quantized(nn.Module):
    packed: Tensor

    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        super().__init__()
        self.bits, self.layout = matrix.bits, matrix.layout
        self.out_features, self.in_features = matrix.outputs, matrix.inputs
        self.register_buffer("packed", matrix.weight.contiguous())
        # It follows the model's dtype. transformers looks for a first parameter at every step, to learn the device.
        self.like = nn.Parameter(matrix.weight.new_empty(0, dtype=dtype), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        """A decoded copy, for code that wants to look. Changing it changes nothing."""
        return decode(self.matrix()).to(self.like.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, {self.layout or self.packed.dtype}"

    def matrix(self) -> Matrix:
        bias = self._parameters.get("bias")
        return Matrix(self.packed, bias, self.bits, self.out_features, self.in_features, self.layout)


class QuantizedLinear(_Quantized):
    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        super().__init__(matrix, dtype)
        self.bias = _parameter(matrix.bias)

    def forward(self, input: Tensor) -> Tensor:
        return _multiply(self.matrix(), input)


class QuantizedEmbedding(_Quantized):
    origin: tuple[list[Any], list[Any]] | None = None  # as `hf.identity.note_origin` sets it

    def __init__(self, matrix: Matrix, dtype: torch.dtype, scale: Tensor | None = None) -> None:
        super().__init__(matrix, dtype)
        self.num_embeddings, self.embedding_dim = matrix.outputs, matrix.inputs
        self.register_buffer("embed_scale", scale, persistent=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        matrix, dtype = self.matrix(), self.like.dtype
        if dtype in EXACT and (kernels := _kernels_for(matrix, input_ids)):
            vectors: Tensor = kernels.look_up(matrix, input_ids.long().contiguous(), dtype)
        else:
            # By way of index_select, which refuses an id that is out of range.
            rows = torch.arange(self.num_embeddings, device=input_ids.device).index_select(0, input_ids.flatten())
            vectors = decode(matrix, rows).to(dtype).reshape(*input_ids.shape, self.embedding_dim)
        scale = self._buffers["embed_scale"]
        return vectors if scale is None else vectors * scale.to(dtype)


class _Stack(_Quantized):
    """One matrix for each expert."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        super().__init__(matrix, dtype)
        self.bias = _parameter(matrix.bias)

    def of(self, expert: int) -> Matrix:
        bias = None if self.bias is None else self.bias.detach()[expert]
        return self.matrix()._replace(weight=self.packed[expert], bias=bias)


class QuantizedExperts(nn.Module):
    """Takes the place of one of transformers' fused experts modules, the `original`, whose weights it does not read."""

    origin: tuple[list[Any], list[Any]] | None = None  # as `hf.identity.note_origin` sets it

    def __init__(self, gate: Matrix, up: Matrix, down: Matrix, dtype: torch.dtype, original: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = (_Stack(matrix, dtype) for matrix in (gate, up, down))
        self.num_experts = len(gate.weight)
        if hasattr(original, "act_fn"):
            self.act_fn = original.act_fn
        else:
            self.alpha, self.limit = original.alpha, original.limit

    def matrices(self, expert: int) -> tuple[Matrix, Matrix, Matrix]:
        return self.gate.of(expert), self.up.of(expert), self.down.of(expert)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index[top_k_index < self.num_experts].unique().tolist():
            tokens, places = torch.where(top_k_index == expert)
            (gate, up, down), x = self.matrices(expert), hidden_states[tokens]
            y = _multiply(down, self._gated(_multiply(gate, x), _multiply(up, x)))
            output.index_add_(0, tokens, y.float() * top_k_weights[tokens, places, None].float())
        return output.to(hidden_states.dtype)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        if hasattr(self, "act_fn"):
            return self.act_fn(gate) * up  # type: ignore[no-any-return]
        gate = gate.clamp(max=self.limit)
        return (up.clamp(-self.limit, self.limit) + 1) * (gate * torch.sigmoid(gate * self.alpha))
