"""The safetensors file of a model's fitted latent projections."""

import os
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from kvfold.cache.projection import LayerProjection, Projections
from kvfold.errors import InvalidInput
from kvfold.storage.migrations import has_checksum

FILE_NAME = "latent.safetensors"
_KIND, _VERSION = "latent", "2"  # version 1 has no checksum
MATRICES = ("key_basis", "query_basis", "value_down", "value_up")


def serialise_projections(projections: Projections) -> bytes:
    tensors = {}
    for layer, projection in projections.items():
        tensors[f"layers.{layer}.key_rank"] = torch.tensor(projection.key_rank)
        for name in MATRICES:
            tensors[f"layers.{layer}.{name}"] = getattr(projection, name).float().cpu().contiguous().clone()
    return save(tensors, {"kvfold": _KIND, "version": _VERSION, "checksum": _checksum(tensors)})


def load_projections(location: Path | str) -> Projections:
    """From the file, or from a folder that holds it."""
    if not isinstance(location, str | Path):
        raise InvalidInput(f"latent takes the path of a file that kvfold calibrate wrote, not {location!r}.")
    path = Path(os.path.expanduser(location))
    path = path / FILE_NAME if os.path.isdir(path) else path
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kvfold") != _KIND or metadata.get("version") not in ("1", _VERSION):
                raise ValueError("it is another kind of file, or is from a newer kvfold")
            # Copies, because a mapped file could change after its checksum was taken.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if has_checksum(metadata) and metadata.get("checksum") != _checksum(tensors):
            raise ValueError("it was altered or damaged, and does not match its checksum")
        return {
            layer: checked_projection(*(tensors[f"layers.{layer}.{name}"] for name in (*MATRICES, "key_rank")))
            for layer in sorted({int(name.split(".")[1]) for name in tensors})
        }
    except (OSError, SafetensorError, ValueError, LookupError, RuntimeError) as error:
        raise InvalidInput(
            f"Cannot read latent projections from {path}: {error}. Make them with kvfold calibrate --latent-ratio."
        ) from error


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def checked_projection(
    key_basis: Tensor, query_basis: Tensor, down: Tensor, up: Tensor, key_rank: Tensor
) -> LayerProjection:
    (heads, width, _), (_, value_width, rank) = key_basis.shape, down.shape
    shapes = (heads, width, width), (heads, width, width), (heads, value_width, rank), (heads, rank, value_width)
    for matrix, shape in zip((key_basis, query_basis, down, up), shapes, strict=True):
        if matrix.shape != shape or matrix.dtype != torch.float32 or not matrix.isfinite().all():
            raise ValueError("a matrix has the wrong shape or dtype, or is not finite")
    if not (0 < int(key_rank) <= width and 0 < rank <= value_width):
        raise ValueError("a rank is out of range")
    if not torch.allclose(query_basis @ key_basis.mT, torch.eye(width, device="cpu"), atol=1e-2):
        raise ValueError("its key and query bases do not match")
    return LayerProjection(key_basis, query_basis, int(key_rank), down, up)
