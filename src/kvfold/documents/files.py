"""Reads text files as people save them."""

import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from kvfold.errors import InvalidInput

MAX_BYTES = 64 << 20
STANDARD_INPUT = "-"

_SAMPLE_BYTES = 1 << 16


class NoText(InvalidInput):
    """The file is empty or binary. In a folder, that is a reason to skip it."""


def display_name(path: Path | str) -> str:
    return "Standard input" if str(path) == STANDARD_INPUT else str(path)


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
        raise InvalidInput(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def check_size(data: bytes, name: str) -> None:
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{name} is larger than {MAX_BYTES >> 20} MiB, the limit for one file. Split it.")


def text_of(data: bytes, name: str, encoding: str | None = None) -> str:
    if len(data) > MAX_BYTES and not _detect(data[:_SAMPLE_BYTES]):
        raise _binary(name)
    check_size(data, name)
    text = _decode(data, name, encoding).lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text or text.startswith("%PDF-"):
        raise _binary(name)
    if not text.strip():
        raise NoText(f"{name} is empty. Give a file with some text in it.")
    return re.sub(r"\r\r?\n|\r", "\n", text)


def _decode(data: bytes, name: str, encoding: str | None) -> str:
    try:
        text = data.decode(encoding or "utf-8")
        # chardet takes some UTF-8 for binary, such as a coloured log, so it is not asked. UTF-16 has zeros.
        if encoding or "\0" not in text:
            return text
    except LookupError as error:
        raise InvalidInput(f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1252 or shift_jis.") from error
    except UnicodeError as error:
        position = getattr(error, "start", 0)
    else:
        position = data.index(0)
    if not (guess := _detect(data)):
        raise _binary(name)
    with suppress(UnicodeError):
        if not encoding and guess.lower().startswith("utf"):
            return data.decode(guess)
        # Any bytes are valid in most older encodings, so a wrong guess would go unseen. Only the likeliest is taken.
        if not encoding and not _is_damaged_utf8(data) and (text := data.decode(guess)) == data.decode("cp1252"):
            warnings.warn(
                f"{name} is not UTF-8, so it was read as Windows-1252. --encoding overrides that.", stacklevel=1
            )
            return text
    likeness = "It is damaged, or mixes encodings." if _is_damaged_utf8(data) else f"It looks like {guess}."
    raise InvalidInput(
        f"{name} is not valid {encoding or 'UTF-8'} (at byte {position:,}). {likeness} "
        "Name its encoding with --encoding, or save it as UTF-8."
    )


def _detect(data: bytes) -> str | None:
    """None for a binary file."""
    import chardet  # here, because most files never need it

    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(data, encoding_era=era, max_bytes=len(data), prefer_superset=True)["encoding"]


def _is_damaged_utf8(data: bytes) -> bool:
    """Whether it has as many characters beyond ASCII that are valid as bytes that are not."""
    valid = data.decode("utf-8", "ignore")
    return len(valid) - len(valid.encode("ascii", "ignore")) >= len(data) - len(valid.encode()) > 0


def _binary(name: str) -> NoText:
    return NoText(f"{name} is a binary file, not text. Convert it to plain text first.")
