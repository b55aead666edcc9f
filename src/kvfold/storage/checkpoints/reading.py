"""Looks into a model's folder without loading the model."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from kvfold.errors import InvalidInput

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_IN_ATTENTION = re.compile(r"((?:.*\.)?(?:layers|h))\.(\d+)\.(self_attn|mixer|attention|attn)\.(.+)")
_OTHER_STACK = re.compile(r"vision|visual|audio|encoder|mtp|draft")


class AttentionTensor(NamedTuple):
    """The parts of a name such as model.layers.3.self_attn.k_proj.weight."""

    stack: str
    layer: int
    module: str
    leaf: str

    def sibling(self, leaf: str) -> str:
        return f"{self.stack}.{self.layer}.{self.module}.{leaf}"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidInput(f"Cannot read {path} as JSON: {getattr(error, 'strerror', None) or error}.") from error
    if not isinstance(content, dict):
        raise InvalidInput(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}


@contextmanager
def open_shard(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as shard:
            yield shard
    except (OSError, SafetensorError) as error:
        raise InvalidInput(f"Cannot read the weights in {path}: {error}. Copy or download the file again.") from error


def shards(folder: Path) -> list[Path]:
    """The files that transformers would load; failing those, every safetensors file."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        return sorted(folder.glob("*.safetensors"))
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(x, str) and Path(x).name == x for x in files.values()):
        raise InvalidInput(f"{folder / INDEX} needs a weight_map from tensor names to files in the same folder.")
    return [folder / name for name in sorted(set(files.values()))]


def tensor_files(folder: Path) -> dict[str, Path]:
    """Each tensor's file. Only the headers are read."""
    files: dict[str, Path] = {}
    for path in shards(folder):
        with open_shard(path) as shard:
            files |= dict.fromkeys(shard.keys(), path)
    return files


def attention_tensors(names: Iterable[str]) -> dict[str, AttentionTensor]:
    """Those of the text decoder: not of a vision or audio tower, or of a draft head."""
    matches = (match for name in names if (match := _IN_ATTENTION.fullmatch(name)))
    return {m[0]: AttentionTensor(m[1], int(m[2]), m[3], m[4]) for m in matches if not _OTHER_STACK.search(m[1])}
