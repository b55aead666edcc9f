"""Reads FP8 KV scales under the names that checkpoints give them."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvfold.errors import InvalidInput
from kvfold.storage.checkpoints.reading import (
    AttentionTensor,
    attention_tensors,
    open_shard,
    read_config,
    read_json,
    tensor_files,
)

Scales = dict[int, tuple[Tensor, Tensor]]

VLLM_FILE = "kv_cache_scales.json"

# (key scale, value scale) inside an attention module. The first that a layer has wins.
NAMINGS = (
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("qkv_proj.k_scale", "qkv_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("kv_scale", "kv_scale"),
)
SCALE_LEAVES = frozenset(leaf for naming in NAMINGS for leaf in naming)

_KEY_PROJECTION = re.compile(r"(k_proj|qkv_proj|kv_a_proj_with_mqa|query_key_value|c_attn)\.q?weight")
_RECURRENT = re.compile(r"A_log|conv1d")
_WAY_OUT = "Run kvfold calibrate, or pass scales='dynamic' to the cache."


def read_fp8_scales(model_dir: str | os.PathLike[str]) -> Scales:
    """`{layer: (key scale, value scale)}` from a model's folder, or from vLLM's JSON file of scales.

    A scale is a float32 tensor: a scalar, or [KV heads]. The result is empty if the checkpoint has no scales.
    """
    if not isinstance(model_dir, str | os.PathLike) or not os.path.exists(path := os.path.expanduser(model_dir)):
        raise InvalidInput(f"{model_dir} does not exist. Give a model's folder, or vLLM's JSON file of scales.")
    folder = Path(path)
    if not folder.is_dir():
        return _from_vllm_file(folder)
    files = tensor_files(folder)
    if not files and not (folder / VLLM_FILE).is_file():
        raise InvalidInput(f"{folder} has no safetensors weights and no {VLLM_FILE}. Give a model's folder.")
    return scales_in(folder, files)


def scales_in(folder: Path, files: dict[str, Path]) -> Scales:
    """`files` is what `tensor_files` gives for the folder."""
    tensors = attention_tensors(files)
    found = [tensor for tensor in tensors.values() if tensor.leaf in SCALE_LEAVES]
    if not found:
        return _from_vllm_file(folder / VLLM_FILE) if (folder / VLLM_FILE).is_file() else {}
    if len(stacks := sorted({tensor.stack for tensor in found})) > 1:
        raise InvalidInput(f"{folder} has scales under both {stacks[0]} and {stacks[1]}. {_WAY_OUT}")
    config = read_config(folder)
    _require_fp8(folder, config)
    # A layer without scales is reported under the naming of one that has them.
    layers = {layer: found[0]._replace(layer=layer) for layer in _layers_with_keys(tensors.values(), config)}
    layers |= {tensor.layer: tensor for tensor in found}
    scales = {}
    for layer, tensor in sorted(layers.items()):
        namings = [(tensor.sibling(key), tensor.sibling(value)) for key, value in NAMINGS]
        present = [pair for pair in namings if pair[0] in files or pair[1] in files]
        names = present[0] if present else [tensor.sibling(tensor.leaf)]
        if missing := [name for name in names if name not in files]:
            raise InvalidInput(f"{folder} has FP8 scales, but lacks {missing[0]}. {_WAY_OUT}")
        key, value = (_load(name, files[name]) for name in names)
        scales[layer] = key, value
    return scales


def _layers_with_keys(tensors: Collection[AttentionTensor], config: dict[str, Any]) -> set[int]:
    """Not those that are recurrent, read another layer's keys, or lie past the last one to draft tokens."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    layers = {tensor.layer for tensor in tensors if _KEY_PROJECTION.match(tensor.leaf)}
    layers -= {tensor.layer for tensor in tensors if _RECURRENT.search(tensor.leaf)}
    count, shared = text.get("num_hidden_layers"), text.get("num_kv_shared_layers")
    if isinstance(count, int):
        layers = {layer for layer in layers if layer < count - (shared if isinstance(shared, int) else 0)}
    return layers


def _require_fp8(folder: Path, config: dict[str, Any]) -> None:
    quantization = config.get("quantization_config")
    scheme = quantization.get("kv_cache_scheme") if isinstance(quantization, dict) else None
    if isinstance(scheme, dict):
        bits, kind = scheme.get("num_bits", 8), scheme.get("type", "float")
        if (bits, kind) != (8, "float") or scheme.get("symmetric") is False:
            raise InvalidInput(f"The kv_cache_scheme of {folder} is {bits}-bit {kind}, not symmetric FP8. {_WAY_OUT}")


def _load(name: str, file: Path) -> Tensor:
    with open_shard(file) as shard:
        scale: Tensor = shard.get_tensor(name)
    if not scale.is_floating_point() or not scale.numel() or scale.squeeze().ndim > 1:
        raise InvalidInput(
            f"{name} in {file} must be one float, or one for each KV head, "
            f"not {list(scale.shape)} of {scale.dtype}. {_WAY_OUT}"
        )
    return _checked(f"{name} in {file}", scale.to(torch.float32, copy=True).squeeze())


def _checked(name: str, scale: Tensor) -> Tensor:
    if not ((scale > 0) & scale.isfinite()).all():
        raise InvalidInput(f"{name} must be positive and finite, not {scale.tolist()}. {_WAY_OUT}")
    return scale


def _from_vllm_file(path: Path) -> Scales:
    """One scale for each tensor-parallel rank and layer. The largest over the ranks covers every head."""
    section = read_json(path).get("kv_cache")
    ranks = _numbered(section.get("scaling_factor")) if isinstance(section, dict) else {}
    factors = {rank: _numbered(layers) for rank, layers in ranks.items()}
    if not isinstance(section, dict) or not any(factors.values()):
        raise InvalidInput(f"{path} has no kv_cache.scaling_factor[rank][layer]. Give vLLM's JSON file of scales.")
    if section.get("dtype") != "float8_e4m3fn":
        raise InvalidInput(f"kv_cache.dtype in {path} must be 'float8_e4m3fn', not {section.get('dtype')!r}.")
    scales = {}
    for layer in range(max(max(layers, default=0) for layers in factors.values()) + 1):
        candidates = []
        for rank, layers in factors.items():
            name, value = f"kv_cache.scaling_factor[{rank}][{layer}] in {path}", layers.get(layer)
            if type(value) not in (int, float):
                raise InvalidInput(f"{name} is missing, or is not a number. {_WAY_OUT}")
            candidates.append(_checked(name, torch.tensor(float(str(value)), dtype=torch.float32)))
        largest = torch.stack(candidates).max()
        scales[layer] = largest, largest.clone()
    return scales


def _numbered(entries: Any) -> dict[int, Any]:
    if isinstance(entries, dict) and all(key.isdecimal() and len(key) < 10 for key in entries):
        return {int(key): value for key, value in entries.items()}
    return dict(enumerate(entries)) if isinstance(entries, list) else {}
