"""Finds the files that a model's name stands for, on disk or on the Hugging Face Hub."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import huggingface_hub as hub

from kvfold.errors import InvalidInput, first_line
from kvfold.sizes import readable_bytes
from kvfold.storage.checkpoints.reading import CONFIG, INDEX, WEIGHTS, shards
from kvfold.terminal import printable

_ON_THE_HUB = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?([\w.-]+(?:/[\w.-]+)?)(?:[:/](.+))?")
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)mtp-", re.IGNORECASE)
_USUAL_TYPE = "Q4_K_M"
_LISTING_SECONDS = 60


@dataclass(frozen=True)
class Source:
    place: str  # a folder, or a repository
    sizes: dict[str, int]  # of its files
    gguf: tuple[str, ...] = ()  # the parts of the chosen file; none for safetensors
    is_remote: bool = False

    def file(self, name: str) -> Path:
        return self._fetch([name]) / name

    def weight_files(self, before_download: Callable[[int], object] = lambda size: None) -> list[Path]:
        """`before_download` is given the size of all the weights, and may refuse them."""
        if self.gguf:
            folder = self._fetch(self.gguf, before_download)
            return [folder / name for name in self.gguf]
        if WEIGHTS in self.sizes:
            return [self._fetch([WEIGHTS], before_download) / WEIGHTS]
        if INDEX not in self.sizes:
            raise InvalidInput(f"{self.place} has no {WEIGHTS}. It needs safetensors weights: pickles are never read.")
        paths = shards(self._fetch([INDEX]))
        self._fetch([path.name for path in paths], before_download)
        return paths

    def _fetch(self, names: Sequence[str], before_download: Callable[[int], object] | None = None) -> Path:
        if not self.is_remote:
            return Path(self.place)
        try:
            if before_download and (size := self._missing_bytes(names)):
                before_download(sum(self.sizes.get(name, 0) for name in names))
                notice = f"Downloading {readable_bytes(size)} of {self.place} to {hub.constants.HF_HUB_CACHE}, once."
                print(printable(notice), file=sys.stderr, flush=True)
            for name in names:  # each with its own progress bar, and none if it is there
                path = Path(hub.hf_hub_download(self.place, name))
        except InvalidInput:
            raise
        except Exception as error:  # the Hub's client raises many kinds
            raise InvalidInput(f"Cannot download {self.place}: {first_line(error)}.") from error
        return path.parents[name.count("/")]

    def _missing_bytes(self, names: Sequence[str]) -> int:
        files = [hub.hf_hub_download(self.place, name, dry_run=True) for name in names]
        return sum(file.file_size or 0 for file in files if file.will_download)


def find_source(name: str) -> Source:
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return Source(str(path.parent), {}, _parts(path.name))
    if os.path.isdir(path):
        return _choose(Source(str(path), _files_in(path, "*")), None)
    folder, _, tag = str(path).rpartition(":")
    if os.path.isdir(folder):
        return _choose(Source(folder, _files_in(Path(folder), "**/*")), tag)
    found = _ON_THE_HUB.fullmatch(name)
    if not found or name.startswith(".") or (found[1].lower().endswith(".gguf") and not found[2]):
        raise InvalidInput(
            f"Cannot load the model {name}: it is not a folder or a file. Give a model's folder, its GGUF file, or "
            "its name on the Hugging Face Hub."
        )
    return _choose(_repository(found[1]), found[2] and re.sub(r"^(blob|resolve)/main/", "", found[2]))


def _repository(name: str) -> Source:
    """Without a connection, it is what has been downloaded."""
    if isinstance(listing := _ask_the_hub(name, time.monotonic() // _LISTING_SECONDS), dict):
        return Source(name, listing, is_remote=True)
    try:
        folder = Path(hub.snapshot_download(name, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError) as error:
        raise InvalidInput(f"Cannot load the model {name}: {listing}. Check its name and your connection.") from error
    return Source(str(folder), _files_in(folder, "**/*"))


@lru_cache(8)
def _ask_the_hub(name: str, period: float) -> dict[str, int] | str:
    """The sizes of its files, or why they cannot be had. The parts of one load share an answer."""
    try:
        files = hub.model_info(name, files_metadata=True, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT).siblings
    except Exception as error:  # the Hub's client raises many kinds
        return first_line(error)
    return {file.rfilename: file.size or 0 for file in files or ()}


def _files_in(folder: Path, pattern: str) -> dict[str, int]:
    return {x.relative_to(folder).as_posix(): x.stat().st_size for x in folder.glob(pattern) if x.is_file()}


def _choose(source: Source, tag: str | None) -> Source:
    files = [x for x in sorted(source.sizes) if x.lower().endswith(".gguf") and not _NOT_A_MODEL.search(x)]
    if tag is None and (not files or (CONFIG in source.sizes and {WEIGHTS, INDEX} & source.sizes.keys())):
        return source
    models = {_PART.sub("", name)[: -len(".gguf")]: name for name in files}
    is_named = tag not in (None, "latest")
    ending = re.compile(rf"(^|[-._/]){re.escape(str(tag if is_named else _USUAL_TYPE))}$", re.IGNORECASE)
    matches = [name for model, name in models.items() if ending.search(model)] + [x for x in files if x == tag]
    if not matches and not is_named and len(models) == 1:
        matches = files
    if not matches or (len(matches) > 1 and not source.is_remote and not _are_variants(matches)):
        raise InvalidInput(
            f"{source.place} has no GGUF file."
            if not models
            else f"Say which GGUF file of {source.place} to use, after a colon: {', '.join(models):.600}."
        )
    return Source(source.place, source.sizes, _parts(min(matches, key=len)), source.is_remote)


def _are_variants(names: Iterable[str]) -> bool:
    """Whether they are one model's, and not several models' that share a folder."""
    return len({_PART.sub("", Path(name).name).replace("UD-", "") for name in names}) == 1


def _parts(name: str) -> tuple[str, ...]:
    if not (found := _PART.search(name)):
        return (name,)
    return tuple(_PART.sub(f"-{n + 1:05}-of-{found[2]}", name) for n in range(int(found[2]))) or (name,)
