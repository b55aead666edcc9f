"""Reads text files as people save them."""

import codecs
import re
import sys
import warnings
from pathlib import Path

from kvfold.errors import InvalidInput

MAX_BYTES = 64 << 20
STANDARD_INPUT = "-"

# UTF-32 first: its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")


def display_name(path: Path | str) -> str:
    return "Standard input" if str(path) == STANDARD_INPUT else str(path)


def read_text(path: Path | str, encoding: str | None = None) -> str:
    """The text of a file, or of standard input for "-", with "\\n" line ends. Never empty."""
    name = display_name(path)
    try:
        if str(path) == STANDARD_INPUT:
            data = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        else:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{name} is larger than {MAX_BYTES >> 20} MiB, the limit for one file. Split it.")
    text = _decode(data, name, encoding).lstrip("\ufeff").rstrip("\x1a")
    if not text.strip():
        raise InvalidInput(f"{name} is empty. Give a file with some text in it.")
    return re.sub(r"\r\r?\n|\r", "\n", text)


def _decode(data: bytes, name: str, encoding: str | None) -> str:
    declared = encoding or next((codec for mark, codec in _MARKS.items() if data.startswith(mark)), None)
    declared = declared or _unmarked_utf16(data)
    undecodable = None
    try:
        text = data.decode(declared or "utf-8")
    except LookupError as error:
        raise InvalidInput(f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1252 or shift_jis.") from error
    except UnicodeError as error:
        text, undecodable = data.decode("cp1252", "replace"), error
    if data.startswith(b"%PDF-") or (
        not (undecodable and declared)
        and ("\0" in text or len(_CONTROL.findall(text, 0, 65536)) > min(len(text), 65536) / 100)
    ):
        raise InvalidInput(f"{name} is a binary file, not text. Convert it to plain text first.")
    if undecodable:
        if declared or not _looks_western(data, text):
            raise InvalidInput(
                f"{name} is not valid {declared or 'UTF-8'} (at byte {getattr(undecodable, 'start', 0):,}). "
                "Name its encoding with --encoding, or save it as UTF-8."
            )
        warnings.warn(f"{name} is not UTF-8, so it was read as Windows-1252. --encoding overrides that.", stacklevel=3)
    return text


def _unmarked_utf16(data: bytes) -> str | None:
    """In mostly Latin text, every other byte is zero."""
    even, odd = data[0:4096:2], data[1:4096:2]
    for high, low, codec in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > 0.6 * len(high) and low.count(0) < 0.05 * len(low):
            return codec
    return None


def _looks_western(data: bytes, text: str) -> bool:
    """Accents come singly. Runs of high bytes are another script, and valid sequences are damaged UTF-8."""
    return "\ufffd" not in text and not re.search(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]", data)
