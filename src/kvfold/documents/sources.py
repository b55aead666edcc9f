"""Gathers the files and folders that a user names into one text."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kvfold.documents.conversion import Memo, read_document
from kvfold.documents.files import MAX_BYTES, STANDARD_INPUT, NoText, check_size, display_name, read_bytes, stored_name
from kvfold.documents.folders import IGNORED, MOST_COUNTED, Filter, count_files, walk
from kvfold.errors import InvalidInput
from kvfold.terminal import one_line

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
        check_size(data := read_bytes(path), one_line(path))
        if (size := size + len(data)) > MAX_BYTES:
            raise InvalidInput(f"With {one_line(path)}, the images take more than {MAX_BYTES >> 20} MiB. Give fewer.")
        images.append(Image(str(path), f"image/{_IMAGE_KINDS[Path(path).suffix.lower()]}", data))
    return images


def read_sources(
    paths: Sequence[Path | str],
    encoding: str | None = None,
    report: Callable[[str], object] = len,
    memory: Memo | None = None,
    wanted: Filter = Filter(),  # noqa: B008
    by_name: bool = False,
) -> list[Source]:
    """In the order given. `report` is told what is skipped in a folder.

    A folder's files come by name. With a `memory`, and unless `by_name`, those that it had when it was last read come
    first, as they did then, so that a new or changed file leaves the start of the text as it was.
    """
    reading, sources = _Reading(encoding, report, memory), []
    for path in paths:
        if str(path) != STANDARD_INPUT and os.path.isdir(path):
            files = reading.folder(Path(path), wanted)
            sources += _in_earlier_order(files, stored_name(path), memory) if memory and not by_name else files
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
            limit = f"{MAX_BYTES >> 20} MiB"
            raise InvalidInput(f"With {one_line(path)}, the files hold more than {limit} of text. Give fewer.")
        return text

    def folder(self, folder: Path, wanted: Filter) -> list[Source]:
        sources, skipped, ignored = [], [], []
        for path, reason in walk(folder, wanted, MAX_FILES):
            if reason == IGNORED:
                ignored.append(path)
            elif reason:
                skipped.append(f"{one_line(path)} is {reason}")
            else:
                try:
                    sources.append(Source(one_line(path.relative_to(folder).as_posix()), self.file(path)))
                except NoText as error:
                    skipped.append(str(error).rpartition(". ")[0])  # without the advice
        for line in skipped[:_SKIPS_TO_NAME]:
            self._report(f"Skipped: {line}.")
        if len(skipped) > _SKIPS_TO_NAME:
            self._report(f"Skipped {len(skipped) - _SKIPS_TO_NAME:,} more in {one_line(folder)}.")
        if count := count_files(ignored):
            self._report(_say_ignored(folder, ignored, count, wanted))
        if not sources:
            raise InvalidInput(f"The folder {one_line(folder)} has no file with text in it.")
        return sources


def _say_ignored(folder: Path, paths: list[Path], count: int, wanted: Filter) -> str:
    files = f"{count:,}{' or more' * (count == MOST_COUNTED)} file{'s' * (count != 1)}"
    causes = [".gitignore"] * wanted.follows_ignore_files + ["--exclude"] * bool(wanted.excluded)
    names = ", ".join(one_line(path.relative_to(folder)) for path in paths[:5]) + ", ..." * (len(paths) > 5)
    return f"Skipped {files} in {one_line(folder)} because of {' or '.join(causes)}: {names}"


def _in_earlier_order(sources: list[Source], folder: str, memory: Memo) -> list[Source]:
    key, memory = ("order", folder), memory.about(folder)
    by_digest = {hashlib.sha256(ascii(source).encode()).hexdigest()[:16]: source for source in sources}
    earlier = memory.get(*key) or []
    order = [digest for digest in dict.fromkeys([*earlier, *by_digest]) if digest in by_digest]
    if order != earlier:
        memory.put(order, *key)
    return [by_digest[digest] for digest in order]
