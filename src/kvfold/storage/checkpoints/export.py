"""Copies a checkpoint, with new FP8 KV scales in place of any that it had."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from kvfold.storage.checkpoints.reading import (
    CONFIG,
    INDEX,
    WEIGHTS,
    attention_tensors,
    open_shard,
    read_json,
    shards,
    tensor_files,
)
from kvfold.storage.checkpoints.scales import SCALE_LEAVES, VLLM_FILE

# Other copies of the weights would lack the scales, and a trainer's state is of no use.
_LEFT_BEHIND = (
    *(".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".gguf"),
    *(".onnx", ".onnx_data", VLLM_FILE),
)
_TEMPLATES = "additional_chat_templates"
_STALE_LEAVES = SCALE_LEAVES | {"k_zero_point", "v_zero_point"}


def copy_with_scales(source: Path, target: Path, scales: dict[str, Tensor], config: dict[str, Any]) -> None:
    """Fills the empty folder `target`. At most one shard is in memory at a time."""
    files = tensor_files(source)
    stale = {name for name, tensor in attention_tensors(files).items() if tensor.leaf in _STALE_LEAVES}
    paths = shards(source)
    home = min(paths, key=lambda path: path.stat().st_size)
    growth = 0
    for path in paths:
        if path == home or any(files[name] == path for name in stale):
            growth += _rewrite(path, target / path.name, stale, scales if path == home else {})
        else:
            shutil.copyfile(path, target / path.name)
    if home.name != WEIGHTS and (source / INDEX).is_file():
        index = read_json(source / INDEX)
        kept = {name: path.name for name, path in files.items() if name not in stale}
        index["weight_map"] = dict(sorted((kept | dict.fromkeys(scales, home.name)).items()))
        if isinstance(index.get("metadata"), dict) and isinstance(index["metadata"].get("total_size"), int):
            index["metadata"]["total_size"] += growth
        _write_json(target / INDEX, index)
    for path in (*source.iterdir(), *source.glob(f"{_TEMPLATES}/*")):
        if path.is_file() and not (
            path.name == CONFIG or path.name.startswith(".") or path.name.endswith(_LEFT_BEHIND)
        ):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    _write_json(target / CONFIG, config)  # last, so that what a killed process leaves does not load


def _rewrite(source: Path, target: Path, stale: set[str], added: dict[str, Tensor]) -> int:
    """Returns the bytes of tensors gained."""
    with open_shard(source) as shard:
        names, metadata = shard.keys(), shard.metadata()
        before = {name: shard.get_tensor(name) for name in names}
    after = {name: tensor for name, tensor in before.items() if name not in stale} | added
    target.touch()
    mode = target.stat().st_mode
    save_file(after, target, metadata)
    target.chmod(mode)  # safetensors makes its files private, and a server may run as another user
    return sum(x.nbytes for x in after.values()) - sum(x.nbytes for x in before.values())


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
