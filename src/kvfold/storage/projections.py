"""The safetensors file of a model's fitted latent projections."""

import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from kvfold.cache.projection import LayerProjection, Projections
from kvfold.errors import InvalidInput

FILE_NAME = "latent.safetensors"
_FORMAT = {"kvfold": "latent", "version": "1"}
MATRICES = ("key_basis", "query_basis", "value_down", "value_up")


def serialise_projections(projections: Projections) -> bytes:
    tensors = {}
    for layer, projection in projections.items():
        tensors[f"layers.{layer}.key_rank"] = torch.tensor(projection.key_rank)
        for name in MATRICES:
            tensors[f"layers.{layer}.{name}"] = getattr(projection, name).float().cpu().contiguous().clone()
    return save(tensors, _FORMAT)


def load_projections(location: Path | str) -> Projections:
    """From the file, or from a folder that holds it."""
    if not isinstance(location, str | Path):
        raise InvalidInput(f"latent takes the path of a file that kvfold calibrate wrote, not {location!r}.")
    path = Path(os.path.expanduser(location))
    path = path / FILE_NAME if os.path.isdir(path) else path
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if any(metadata.get(key) != value for key, value in _FORMAT.items()):
                raise ValueError("it is another kind of file, or is from a newer kvfold")
            layers = sorted({int(name.split(".")[1]) for name in file.keys()})  # noqa: SIM118
            return {
                layer: checked_projection(
                    *(file.get_tensor(f"layers.{layer}.{name}").clone() for name in (*MATRICES, "key_rank"))
                )
                for layer in layers
            }
    except (OSError, SafetensorError, ValueError, IndexError, RuntimeError) as error:
        raise InvalidInput(
            f"Cannot read latent projections from {path}: {error}. Make them with kvfold calibrate --latent-ratio."
        ) from error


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
