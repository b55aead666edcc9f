"""Gathers the files and folders that a user names into one text."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kvfold.documents.conversion import Memo, read_document
from kvfold.documents.files import MAX_BYTES, STANDARD_INPUT, NoText, check_size, display_name, read_bytes
from kvfold.errors import InvalidInput

MAX_FILES = 10_000

_SKIPS_TO_NAME = 20
_IMAGE_KINDS = {".jpg": "jpeg", ".tif": "tiff"} | {f".{x}": x for x in ("png", "jpeg", "webp", "gif", "bmp", "tiff")}


class Source(NamedTuple):
    name: str  # as the model is told it
    text: str


class Image(NamedTuple):
    name: str
    media_type: str
    data: bytes  # the file's


def is_image(path: Path | str) -> bool:
    return Path(path).suffix.lower() in _IMAGE_KINDS and not os.path.isdir(path)


def read_images(paths: Sequence[Path | str]) -> list[Image]:
    images, size = [], 0
    for path in paths:
        check_size(data := read_bytes(path), str(path))
        if (size := size + len(data)) > MAX_BYTES:
            raise InvalidInput(f"With {path}, the images take more than {MAX_BYTES >> 20} MiB. Give fewer.")
        images.append(Image(str(path), f"image/{_IMAGE_KINDS[Path(path).suffix.lower()]}", data))
    return images


def read_sources(
    paths: Sequence[Path | str],
    encoding: str | None = None,
    report: Callable[[str], object] = len,
    memory: Memo | None = None,
) -> list[Source]:
    """In the order given. `report` is told what is skipped in a folder.

    A folder's files come by name. With a `memory`, those that it had when it was last read come first, as they did
    then, so that a new or changed file leaves the start of the text as it was.
    """
    reading, sources = _Reading(encoding, report, memory), []
    for path in paths:
        if str(path) != STANDARD_INPUT and os.path.isdir(path):
            sources += reading.folder(Path(path))
        else:
            sources.append(Source(Path(display_name(path)).name, reading.file(path)))
    return sources


def join_sources(sources: Sequence[Source]) -> str:
    """The first is named after its text and not before, so that adding a second file changes nothing before it."""
    if len(sources) < 2:
        return "".join(source.text for source in sources)
    first, *others = sources
    parts = [first.text, f"The text above is the file {first.name}.", *(f"File: {x.name}\n\n{x.text}" for x in others)]
    return "\n\n".join(parts)


class _Reading:
    """Counts what it reads, so that too much is refused before it is all in memory."""

    def __init__(self, encoding: str | None, report: Callable[[str], object], memory: Memo | None) -> None:
        self._encoding, self._report, self._memory = encoding, report, memory
        self._characters = 0

    def file(self, path: Path | str) -> str:
        text = read_document(path, self._encoding, self._memory)
        self._characters += len(text)
        if self._characters > MAX_BYTES:
            raise InvalidInput(f"With {path}, the files hold more than {MAX_BYTES >> 20} MiB of text. Give fewer.")
        return text

    def folder(self, folder: Path) -> list[Source]:
        entries = list(islice(_walk(folder), MAX_FILES + 1))
        if len(entries) > MAX_FILES:
            raise InvalidInput(f"{folder} has more than {MAX_FILES:,} files. Give a smaller folder, or name the files.")
        sources, skipped = [], []
        for path, reason in entries:
            if reason:
                skipped.append(f"{path} is {reason}")
                continue
            try:
                sources.append(Source(path.relative_to(folder).as_posix(), self.file(path)))
            except NoText as error:
                skipped.append(str(error).rpartition(". ")[0])  # without the advice
        for line in skipped[:_SKIPS_TO_NAME]:
            self._report(f"Skipped: {line}.")
        if len(skipped) > _SKIPS_TO_NAME:
            self._report(f"Skipped {len(skipped) - _SKIPS_TO_NAME:,} more in {folder}.")
        if not sources:
            raise InvalidInput(f"The folder {folder} has no file with text in it.")
        return _in_earlier_order(sources, folder, self._memory) if self._memory else sources


def _walk(folder: Path) -> Iterator[tuple[Path, str | None]]:
    """Each file by name, with the reason to skip it if there is one."""
    pending = [folder]
    while pending:
        path = pending.pop()
        try:
            if path is not folder and path.name.startswith("."):
                yield path, "hidden"
            elif not path.is_dir():
                yield path, None if path.is_file() else "not a regular file"
            elif path is not folder and path.is_symlink():
                yield path, "a link to a folder"
            else:
                pending += sorted(path.iterdir(), reverse=True)
        except OSError as error:
            raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from error


def _in_earlier_order(sources: list[Source], folder: Path, memory: Memo) -> list[Source]:
    key = "order", os.path.realpath(folder)
    by_digest = {hashlib.sha256(ascii(source).encode()).hexdigest()[:16]: source for source in sources}
    earlier = memory.get(*key) or []
    order = [digest for digest in dict.fromkeys([*earlier, *by_digest]) if digest in by_digest]
    if order != earlier:
        memory.put(order, *key)
    return [by_digest[digest] for digest in order]
