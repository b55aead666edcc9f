"""Reads text files as people save them."""

import os
import re
import sys
import warnings
from pathlib import Path

import chardet

from kvfold.errors import InvalidInput
from kvfold.terminal import one_line

MAX_BYTES = 64 << 20
STANDARD_INPUT = "-"

_SAMPLE_BYTES = 1 << 16
_ADVICE = "Name its encoding with --encoding, or save it as UTF-8."


class NoText(InvalidInput):
    """The file is empty or binary. In a folder, that is a reason to skip it."""


def display_name(path: Path | str) -> str:
    return "Standard input" if str(path) == STANDARD_INPUT else one_line(path)


def stored_name(path: Path | str) -> str:
    """What a store lists the document as."""
    return "standard input" if str(path) == STANDARD_INPUT else os.path.realpath(path)


def read_text(path: Path | str, encoding: str | None = None) -> str:
    """The text of a file, or of standard input for "-", with "\\n" line ends. Never empty."""
    return text_of(read_bytes(path), display_name(path), encoding)


def read_bytes(path: Path | str) -> bytes:
    """At most one byte more than `MAX_BYTES`."""
    try:
        if str(path) == STANDARD_INPUT:
            return sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"Cannot read {one_line(path)}: {getattr(error, 'strerror', None) or error}.") from error


def check_size(data: bytes, name: str) -> None:
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{name} is larger than {MAX_BYTES >> 20} MiB, the limit for one file. Split it.")


def text_of(data: bytes, name: str, encoding: str | None = None) -> str:
    if len(data) > MAX_BYTES and not _encoding_of(data[:_SAMPLE_BYTES]):
        raise _binary(name)
    check_size(data, name)
    found = encoding or _encoding_of(data)
    try:
        text = data.decode(found or "utf-8").lstrip("\ufeff").rstrip("\x1a")
    except LookupError as error:
        raise InvalidInput(f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1252 or shift_jis.") from error
    except UnicodeError as error:
        if not _encoding_of(data):
            raise _binary(name) from error
        place = f"at byte {getattr(error, 'start', 0):,}"
        raise InvalidInput(
            f"{name} is not valid {found} ({place}). It is damaged, or mixes encodings. {_ADVICE}"
        ) from error
    if "\0" in text or text.startswith("%PDF-"):
        raise _binary(name)
    if not text.strip():
        raise NoText(f"{name} is empty. Give a file with some text in it.")
    if found and not encoding and not found.lower().startswith("utf") and not data.isascii():
        # Any bytes are valid in most older encodings, so a wrong guess would go unseen. Only the likeliest is taken.
        if text != data.decode("cp1252", "replace").rstrip("\x1a"):
            raise InvalidInput(f"{name} is not valid UTF-8. It looks like {found}. {_ADVICE}")
        warnings.warn(f"{name} is not UTF-8, so it was read as Windows-1252. --encoding overrides that.", stacklevel=1)
    return re.sub(r"\r\r?\n|\r", "\n", text)


def _encoding_of(data: bytes) -> str | None:
    """None if it has many control characters, as a binary file or a coloured log has."""
    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(data, encoding_era=era, max_bytes=len(data) or 1, prefer_superset=True)["encoding"]


def _binary(name: str) -> NoText:
    return NoText(f"{name} is a binary file, not text. Convert it to plain text first.")
