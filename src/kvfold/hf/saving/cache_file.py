"""`Cache.save` and `Cache.load`."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from kvfold.cache.store import Store
from kvfold.checks import whole_number
from kvfold.errors import CacheFileError, InvalidInput
from kvfold.hf.cache import Cache
from kvfold.hf.passes.mode import Mode
from kvfold.hf.saving.identity import describe_model, model_difference
from kvfold.hf.saving.settings import add_settings, read_settings
from kvfold.hf.saving.state import add_state, read_state
from kvfold.hf.settings import Settings
from kvfold.policies import Policy
from kvfold.storage.container import START_BYTES, Contents, header_end, parse, serialise, validating
from kvfold.storage.files import read_file, write_file
from kvfold.storage.policies import read_policy

_KIND = "cache"


def save_cache(cache: Cache, path: Path | str) -> None:
    path, model = _checked_path(path), cache._outer_model()
    if model is None:
        raise InvalidInput("The cache's model is gone, and the file has to name it. Keep the model until you save.")
    cache = cache.fork()
    cache._settle()
    contents = Contents({"model": describe_model(model)})
    contents.manifest["drafting"] = {"may_crop": cache._mode.recording, "most_tokens": cache._mode.drafts}
    add_settings(contents, cache._settings)
    add_state(contents, cache._state)
    try:
        write_file(Path(os.path.realpath(path)), serialise(_KIND, contents))
    except OSError as error:
        raise CacheFileError(f"Cannot write {path}: {error.strerror}. Check its folder and free space.") from error


def load_cache(
    path: Path | str,
    model: nn.Module,
    *,
    evict: Policy | None = None,
    tokenizer: Any = None,
    max_bytes: int | None = None,
    backend: str = "auto",
) -> Cache:
    path, store = _checked_path(path), Store(backend, max_bytes)
    if evict is not None:
        Settings.of(model, "int8", evict, None, store, None, None, 1, None)  # or the file would be blamed for it
    name = str(path)
    try:
        header_end(name, read_file(path, START_BYTES))
        contents = parse(name, _KIND, read_file(path))
    except (OSError, MemoryError) as error:
        cause = getattr(error, "strerror", "it does not fit in memory")
        raise CacheFileError(f"Cannot read {path}: {cause}. Give a file that cache.save wrote.") from error
    with validating(name):
        manifest = contents.manifest
        if difference := model_difference(manifest["model"], model):
            raise CacheFileError(f"{path} was saved with another model: {difference}. Load it with that model.")
        policy = read_policy(name, manifest["settings"]["evict"], evict, tokenizer)
        settings = read_settings(contents, model, policy, store)
        cache = Cache._from_parts(model, settings, read_state(contents, model, settings))
        drafts = manifest["drafting"]["most_tokens"]
        drafts = None if drafts is None else whole_number("most_tokens", drafts, 0)
        cache._mode = Mode(bool(manifest["drafting"]["may_crop"]), drafts)
    cache._check_limit(cache._state)
    return cache


def _checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidInput(f"A saved cache needs the path of a file, not {path!r:.80}.")
    path = os.path.expanduser(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise CacheFileError(f"{path} is a folder or a device. Give the path of a file.")
    return Path(path)
