"""The weights in safetensors files, also those quantised as compressed-tensors, FP8 or MXFP4."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvfold.backends.matrices import Matrix, from_codes, from_floats, from_mxfp4
from kvfold.errors import UnsupportedModel, first_line
from kvfold.formats.weights import BLOCK
from kvfold.models.files.stored import Stored, WeightFile, damaged

_METHODS = ("compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4")
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
}
_PARTS = ("packed", "scale", "scale_inv", "global_scale", "zero_point", "g_idx", "shape")
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def check_quantization(settings: Mapping[str, Any]) -> None:
    """transformers runs the other methods with code from other packages, or from the Hub."""
    if settings and (method := settings.get("quant_method", _METHODS[0])) not in _METHODS:
        raise UnsupportedModel(f"it is quantised with {method!r:.40}, and kvfold reads {', '.join(_METHODS)} and GGUF")
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnsupportedModel("its weights are rotated, or stored sparsely")


def read_shards(paths: Iterable[Path], settings: Mapping[str, Any]) -> dict[str, Stored]:
    """Reads the headers. The parts of a quantised weight become one entry, under the name of a plain one."""
    tensors = {name: tensor for path in paths for name, tensor in _tensors(path).items()}
    for name in [name for name in tensors if name.endswith("_blocks") and f"{name[:-6]}scales" in tensors]:
        stem = name.removesuffix("_blocks")
        tensors[stem] = _gpt_oss_experts(tensors.pop(name), tensors.pop(f"{stem}_scales"), "gate_up" in stem)
    for name in [name.rpartition("_scale")[0] for name in tensors if name.endswith(("_scale", "_scale_inv"))]:
        if f"{name}_packed" in tensors or (name in tensors and tensors[name].bits == 8):
            parts = {part: tensors.pop(f"{name}_{part}") for part in _PARTS if f"{name}_{part}" in tensors}
            tensors[name] = _quantized(name, parts | ({"codes": tensors[name]} if name in tensors else {}), settings)
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.dtype and not tensor.dtype.is_floating_point:
            raise ValueError(f"its tensor {name} holds integers, and has no scales")
    return tensors


def stack(experts: Sequence[Stored]) -> Stored:
    first, ways = experts[0], [x.matrices for x in experts if x.matrices]
    if any(x.shape != first.shape for x in experts):
        raise ValueError("its experts differ in shape")
    is_alike = len(ways) == len(experts) and len({(x.bits, x.widened) for x in experts}) == 1

    def values() -> Tensor:
        return torch.stack([x.values() for x in experts])

    def matrices() -> tuple[Matrix, ...]:
        each = [read()[0] for read in ways]
        if len({(x.layout, x.weight.shape) for x in each}) > 1:
            return (from_floats(values(), 8),)
        return (each[0]._replace(weight=torch.stack([x.weight for x in each])),)

    shape = (len(experts), *first.shape)
    return Stored(shape, first.bits, values, matrices if is_alike else None, first.dtype, first.widened)


def _tensors(path: Path) -> dict[str, Stored]:
    file = WeightFile(path)
    try:
        with safe_open(path, "pt", backend="pread") as shard:
            slices = {name: shard.get_slice(name) for name in shard.offset_keys()}
            described = {name: (_DTYPES[x.get_dtype()], tuple(x.get_shape())) for name, x in slices.items()}
    except (OSError, SafetensorError) as error:
        raise damaged(path, first_line(error)) from error
    except KeyError as error:
        raise UnsupportedModel(f"{path.name} has a tensor of the type {error}") from error

    def read(offset: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        return file.read(offset, size).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)

    # safetensors has checked that the tensors fill the rest of the file, without gaps.
    tensors, offset = {}, file.size
    for name, (dtype, shape) in reversed(described.items()):
        offset -= (size := math.prod(shape) * dtype.itemsize)
        tensors[name] = Stored(shape, 8 * dtype.itemsize, partial(read, offset, size, dtype, shape), dtype=dtype)
    return tensors


def _gpt_oss_experts(blocks: Stored, scales: Stored, is_pair: bool) -> Stored:
    """The rows of the gate and of the other half take turns. Unquantised, the outputs are the last axis."""
    experts, outputs, groups = scales.shape

    def matrices() -> tuple[Matrix, ...]:
        codes, powers, step = blocks.values(), scales.values(), 1 + is_pair
        return tuple(from_mxfp4(codes[:, x::step], powers[:, x::step]) for x in range(step))

    def values() -> Tensor:
        return _mxfp4_values(blocks.values(), scales.values()).mT.contiguous()

    if blocks.shape != (*scales.shape, BLOCK // 2):
        raise ValueError(f"its MXFP4 blocks have the shape {blocks.shape}, and their scales {scales.shape}")
    return Stored((experts, groups * BLOCK, outputs), 4.25, values, matrices)


def _quantized(name: str, parts: dict[str, Stored], settings: Mapping[str, Any]) -> Stored:
    scale, packed = parts.get("scale") or parts["scale_inv"], parts.get("packed")
    if packed is not None and packed.dtype == torch.uint8:
        return _fp4(packed, scale, parts.get("global_scale"))
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    if packed is None:
        shape, is_integer = parts["codes"].shape, parts["codes"].dtype == torch.int8
        bits = 4 if is_integer and {x.get("num_bits") for x in schemes} == {4} else 8
    else:
        shape = tuple(parts["shape"].values().tolist())
        if not (bits := next((n for n in (4, 8) if packed.shape == (*shape[:-1], -(-shape[-1] * n // 32))), 0)):
            raise UnsupportedModel(f"{name} is packed in neither 4 nor 8 bits")

    def size(stated: Iterable[int | None], length: int, count: int) -> int:
        """Of a group. The last may be short, so the shapes alone do not always tell."""
        return next((x for x in stated if x and -(-length // x) == count), -(-length // count))

    tiles = [x for x in (settings.get("weight_block_size"), *(x.get("block_structure") for x in schemes)) if x]
    counts = (*scale.shape, 1, 1)[:2] if len(scale.shape) < 2 else scale.shape[-2:]
    rows = size((x[0] for x in tiles), shape[-2], counts[0])
    group = size([*(x[1] for x in tiles), *(x.get("group_size") for x in schemes)], shape[-1], counts[1])
    is_pair = len(shape) == 3 and "gate_up" in name
    return _Scaled(parts, shape, bits, (counts[0], counts[1]), rows, group, is_pair).stored()


class _Codes(NamedTuple):
    codes: Tensor
    scales: Tensor  # [..., rows, groups]
    zeros: Tensor | None


@dataclass(frozen=True)
class _Scaled:
    """Integers or FP8, with a scale, and perhaps a zero point, for each tile of `rows` by `group` values."""

    parts: dict[str, Stored]
    shape: tuple[int, ...]
    bits: int
    tiles: tuple[int, int]
    rows: int
    group: int
    is_pair: bool  # the two halves of a stack of experts

    def stored(self) -> Stored:
        kind = self.parts["codes"].dtype if "codes" in self.parts else torch.int8
        is_whole = self.group % BLOCK == 0 or self.tiles[1] == 1
        if kind in (torch.int8, torch.float8_e4m3fn) and is_whole and "g_idx" not in self.parts:
            return Stored(self.shape, self.bits + 0.5, self._values, self._matrices)
        return _widened(self.shape, self.bits, self._values, "reordered or unusual groups")

    def _read(self) -> _Codes:
        parts, zeros = self.parts, None
        codes = parts["codes"].values() if "codes" in parts else self._unpacked(parts["packed"].values())
        if "zero_point" in parts and not codes.dtype.is_floating_point:
            zeros = parts["zero_point"].values()
            if zeros.dtype == torch.int32 and "packed" in parts:
                zeros = self._unpacked(zeros.mT)[..., : self.shape[-2]].mT
            zeros = self._for_each_row(zeros)
        scales = (parts.get("scale") or parts["scale_inv"]).values()
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales  # powers of two
        return _Codes(codes[..., : self.shape[-1]], self._for_each_row(scales.float()), zeros)

    def _unpacked(self, words: Tensor) -> Tensor:
        codes = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
        return ((_nibbles(codes) if self.bits == 4 else codes) - (1 << self.bits - 1)).view(torch.int8)

    def _for_each_row(self, tiles: Tensor) -> Tensor:
        tiles = tiles.reshape(*tiles.shape[:-2], *self.tiles).expand(*self.shape[:-2], -1, -1)
        return tiles.index_select(-2, torch.arange(self.shape[-2]) // self.rows)

    def _matrices(self) -> tuple[Matrix, ...]:
        (codes, scales, zeros), group = self._read(), -(-self.group // BLOCK) * BLOCK
        halves = [slice(self.shape[1] // 2), slice(self.shape[1] // 2, None)] if self.is_pair else [slice(None)]
        return tuple(
            from_codes(
                codes[..., x, :], scales[..., x, :], None if zeros is None else zeros[..., x, :], self.bits, group
            )
            for x in halves
        )

    def _values(self) -> Tensor:
        codes, scales, zeros = self._read()
        groups = torch.arange(self.shape[-1]) // self.group
        if "g_idx" in self.parts and (stated := self.parts["g_idx"].values().long()).min() >= 0:
            groups = stated
        return (codes.float() - (0 if zeros is None else zeros[..., groups])) * scales[..., groups]


def _fp4(packed: Stored, scale: Stored, divisor: Stored | None) -> Stored:
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])

    def mxfp4() -> tuple[Tensor, Tensor]:
        return packed.values().unflatten(-1, (-1, BLOCK // 2)), scale.values().view(torch.uint8)

    if divisor is None:
        return Stored(shape, 4.25, lambda: _mxfp4_values(*mxfp4()), lambda: (from_mxfp4(*mxfp4()),))

    def nvfp4() -> Tensor:
        groups: Tensor = torch.tensor(_FP4)[_nibbles(packed.values()).int()].unflatten(-1, (scale.shape[-1], -1))
        return (groups * (scale.values().float() / divisor.values())[..., None]).flatten(-2)

    return _widened(shape, 4.5, nvfp4, "NVFP4")


def _mxfp4_values(blocks: Tensor, exponents: Tensor) -> Tensor:
    return (torch.tensor(_FP4)[_nibbles(blocks).int()] * torch.exp2(exponents[..., None] - 127.0)).flatten(-2)


def _widened(shape: tuple[int, ...], bits: float, values: Callable[[], Tensor], name: str) -> Stored:
    return Stored(shape, bits, values, lambda: (from_floats(values(), 8),), widened=name)


def _nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
