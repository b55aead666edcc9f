"""The matrices that take keys and values to latents and back."""

import torch
from torch import Tensor

from kvfold.cache.projection import times_per_head
from kvfold.checks import check_tensor, whole_number
from kvfold.errors import InvalidInput
from kvfold.formats import MAX_WIDTH, codec_for

Matrices = Tensor | tuple[Tensor, Tensor]


class MultiHeadLatentAttention:
    """Latents are `k @ down` and `v @ down`. They are restored by `up + rope_key` and by `up`.

    `down` is [D, rank], [heads, D, rank] or [layers, heads, D, rank], where a size of 1 serves all layers or
    heads. `up` and `rope_key` end in [rank, D]. `down` and `up` may each be a pair (keys, values).
    The matrices are copied, and their dtype is that of the keys, values and latents.
    """

    def __init__(self, down: Matrices, up: Matrices, rope_key: Tensor | None = None) -> None:
        downs, ups = _pair("down", down), _pair("up", up)
        given = [*downs, *ups] + ([] if rope_key is None else [_checked("rope_key", rope_key)])
        self.dtype = downs[0].dtype
        if any(matrix.dtype != self.dtype for matrix in given):
            raise InvalidInput(f"The matrices must have one dtype, not {sorted({str(m.dtype) for m in given})}.")
        for name, forth, back in zip(("up", "up", "rope_key"), (*downs, downs[0]), given[2:], strict=False):
            if back.shape[2:] != forth.mT.shape[2:]:
                raise InvalidInput(
                    f"down is [D, rank] = {list(forth.shape[2:])}, so {name} must be [rank, D], "
                    f"not {list(back.shape[2:])}."
                )
        self.head_dim, self.value_dim = (matrix.shape[2] for matrix in downs)
        self.key_rank, self.value_rank = (whole_number("The rank", m.shape[3], 1, MAX_WIDTH) for m in downs)
        # None where the matrices serve any number.
        self.num_layers, self.num_heads = _common_size(given, 0, "layers"), _common_size(given, 1, "heads")
        key_down, value_down, key_up, value_up, *rope = (m.to(downs[0].device, torch.float32, copy=True) for m in given)
        self._down, self._up = (key_down, value_down), (sum(rope, key_up), value_up)

    def latent_dim(self) -> int:
        """The rank of the keys."""
        return self.key_rank

    def compress_kv(self, keys: Tensor, values: Tensor, layer: int = 0) -> tuple[Tensor, Tensor]:
        """[heads, T, D] to [heads, T, rank]."""
        return self._apply(self._down, keys, values, layer)

    def decompress_kv(self, keys: Tensor, values: Tensor, layer: int = 0) -> tuple[Tensor, Tensor]:
        """[heads, T, rank] to [heads, T, D]."""
        return self._apply(self._up, keys, values, layer)

    def _absorb(self, queries: Tensor, layer: int) -> Tensor:
        """Queries whose products with latents are the logits."""
        return self._times(queries, self._up[0].mT, layer)

    def _restore(self, mixed_latents: Tensor, layer: int) -> Tensor:
        return self._times(mixed_latents, self._up[1], layer)

    def _move(self, device: torch.device) -> None:
        self._down, self._up = ((keys.to(device), values.to(device)) for keys, values in (self._down, self._up))

    def _apply(self, pair: tuple[Tensor, Tensor], keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        check_tensor("keys", keys, [self.num_heads or "heads", "tokens", pair[0].shape[2]], self.dtype)
        check_tensor("values", values, [*keys.shape[:2], pair[1].shape[2]], self.dtype, keys.device)
        return self._times(keys, pair[0], layer), self._times(values, pair[1], layer)

    def _times(self, x: Tensor, matrices: Tensor, layer: int) -> Tensor:
        layer = whole_number("layer", layer, 0, self.num_layers and self.num_layers - 1)
        return times_per_head(x, matrices[layer % len(matrices)])


def _pair(name: str, given: Matrices) -> tuple[Tensor, Tensor]:
    keys, values = given if isinstance(given, tuple | list) and len(given) == 2 else (given, given)
    return _checked(name, keys), _checked(name, values)


def _checked(name: str, matrix: object) -> Tensor:
    """As [layers, heads, a, b]."""
    if not isinstance(matrix, Tensor) or not 2 <= matrix.ndim <= 4 or not matrix.numel():
        found = f"the shape {list(matrix.shape)}" if isinstance(matrix, Tensor) else type(matrix).__name__
        raise InvalidInput(f"{name} must be a tensor of 2 to 4 axes, none of them empty, not {found}.")
    check_tensor(name, matrix, ["any"] * matrix.ndim)
    codec_for("exact", matrix.dtype)
    if not matrix.isfinite().all():
        raise InvalidInput(f"{name} has values that are not finite.")
    return matrix.detach()[(None,) * (4 - matrix.ndim)]


def _common_size(matrices: list[Tensor], axis: int, name: str) -> int | None:
    sizes = {matrix.shape[axis] for matrix in matrices} - {1}
    if len(sizes) > 1:
        raise InvalidInput(f"The matrices are for different numbers of {name}: {sorted(sizes)}.")
    return max(sizes, default=None)
