"""Tells one model from another that has taken its name, by its files and without loading it."""

import hashlib
import os
from pathlib import Path

import xxhash

from kvfold.batch.jobs import digest
from kvfold.batch.results import ModelStamp
from kvfold.errors import InvalidInput
from kvfold.hf.loading import weight_files
from kvfold.hf.weights.adapters import find_adapter
from kvfold.models.files.sources import find_source
from kvfold.storage.migrations import UNKNOWN_MODEL
from kvfold.storage.projections import FILE_NAME

_SMALL_FILES = {"config.json", "generation_config.json", "adapter_config.json", "chat_template.jinja"}
_SMALL_FILES |= {"tokenizer.json", "tokenizer_config.json"}


def stamp_model(name: str, latent: str | None) -> ModelStamp | None:
    """None if this machine lacks the model. The job then stops when it needs one."""
    try:
        files = weight_files(name)
        for source in map(find_source, [name, *([adapter.base] if (adapter := find_adapter(name)) else [])]):
            files += [] if source.gguf else map(source.file, sorted(_SMALL_FILES & source.sizes.keys()))
        files += [Path(latent, FILE_NAME) if os.path.isdir(latent) else Path(latent)] if latent else []
        stamp = digest([_contents(file) for file in files])[: len(UNKNOWN_MODEL)]
        return ModelStamp(stamp, max(file.stat().st_mtime for file in files) if os.path.exists(name) else None)
    except (InvalidInput, OSError):
        return None


def _contents(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
