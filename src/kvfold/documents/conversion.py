"""Reads one file of any kind: plain text as it is, and other formats through the converter."""

import hashlib
import json
import math
import os
import re
import subprocess
import sys
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kvfold.documents.files import MAX_BYTES, NoText, check_size, display_name, read_bytes, stored_name, text_of
from kvfold.documents.kinds import kind_by_name
from kvfold.errors import InvalidInput
from kvfold.terminal import one_line

MAX_SECONDS = 180
MAX_MEMORY = 2 << 30

# Part of the key of a converted text in a store. Raise it whenever a converter gives other text than it did.
_VERSION = "3"
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # what Office wraps an encrypted file in, and its old formats
_INSTALL = 'the documents extra: pip install ".[documents]" in a clone'


class Memo(Protocol):
    """Keeps small JSON values between runs. It may lose any of them."""

    def get(self, *key: str) -> Any: ...

    def put(self, value: Any, *key: str) -> None: ...

    def about(self, document: str) -> "Memo":
        """The same values. Those that are used through it are listed and removed with that document."""


class Converted(NamedTuple):
    text: str
    gaps: list[str]  # sentences on what could not be read


def is_html(path: Path | str) -> bool:
    return kind_by_name(str(path)) == "html"


def read_document(path: Path | str, encoding: str | None = None, memory: Memo | None = None) -> str:
    """The text, stripped and never empty. With a `memory`, a file is converted only once."""
    data = read_bytes(path)
    return document_text(data, display_name(path), None, encoding, memory and memory.about(stored_name(path)))


def document_text(
    data: bytes, name: str, media_type: str | None = None, encoding: str | None = None, memory: Memo | None = None
) -> str:
    """As `read_document`, for a file's bytes. What cannot be read of it is named in warnings."""
    text, gaps = converted(data, name, media_type, encoding, memory)
    for gap in gaps:
        warnings.warn(gap, stacklevel=1)
    return text


def converted(
    data: bytes,
    name: str,
    media_type: str | None = None,
    encoding: str | None = None,
    memory: Memo | None = None,
    seconds_spent: float = 0.0,
) -> Converted:
    """`seconds_spent` went to earlier files that share the limit of time with this one."""
    kind = "pdf" if data.startswith(b"%PDF-") else kind_by_name(name, media_type)
    if data.startswith(_COMPOUND_FILE) and (kind or name.lower().endswith(".doc")):
        raise InvalidInput(f"{name} is encrypted, or in an old format. Save it as .{kind or 'docx'} with no password.")
    if kind is None or not data:
        return Converted(text_of(data, name, encoding).strip(), [])
    check_size(data, name)
    if kind == "html":
        data = text_of(data, name, encoding or _declared_encoding(data)).encode()
    if kind != "ipynb" and not find_spec("pypdfium2" if kind == "pdf" else "anydoc"):
        if kind != "html":
            raise InvalidInput(f"Reading {name} needs {_INSTALL}.")
        warnings.warn(f"{name} is read with its tags. Removing them needs {_INSTALL}.", stacklevel=1)
        return Converted(data.decode().strip(), [])
    key = "converted", _VERSION, kind, hashlib.sha256(data).hexdigest()
    if not (result := memory and memory.get(*key)):
        result = _convert(kind, data, name, seconds_spent)
        if memory:
            memory.put(result, *key)
    return Converted(result["text"], [f"{name} has {one_line(unread)}." for unread in result["unread"]])


def _declared_encoding(html: bytes) -> str | None:
    """That of its meta tag, unless it is UTF-8: editors change a file's encoding and leave the tag."""
    with suppress(UnicodeError):
        html.decode()
        return None
    found = re.search(rb"<meta[^>]+charset=[\"']?(?!utf|iso-8859-1\b)([\w-]+)", html[:1024], re.IGNORECASE)
    return found[1].decode() if found else None


def _convert(kind: str, data: bytes, name: str, seconds_spent: float) -> dict[str, Any]:
    program = [sys.executable, "-P", "-m", "kvfold.documents.converters"]
    try:
        done = subprocess.run(
            [*program, kind, str(MAX_MEMORY), str(math.ceil(MAX_SECONDS) + 5)],
            input=data,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=MAX_SECONDS - seconds_spent,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread's buffer would count against the limit
        )
    except subprocess.TimeoutExpired as error:
        if seconds_spent:
            message = f"Converting {name} and the files before it takes more than {MAX_SECONDS} s. Send fewer at once."
            raise InvalidInput(message) from error
        raise InvalidInput(
            f"Converting {name} takes more than {MAX_SECONDS} s. Split it, or save it as text."
        ) from error
    result: dict[str, Any] = {"error": "MemoryError"} if done.returncode else json.loads(done.stdout)
    if "error" in result:
        raise InvalidInput(
            _explain(name, result["error"], " ".join(result.get("message", "").split())[:200].rstrip("."))
        )
    text = re.sub(r"\r\n?|\f", "\n", result["text"]).encode("utf-8", "replace").decode().strip()
    if not re.sub(r"!\[[^\]\[]*\]\([^()]*\)", "", text).strip():
        kind_of_error = InvalidInput if kind == "pdf" or (result["unread"] and kind != "html") else NoText
        raise kind_of_error(f"{name} has no text: it is scanned, or blank. For a scan, run it through OCR first.")
    if len(text) > MAX_BYTES:
        raise InvalidInput(f"{name} holds more than {MAX_BYTES >> 20} MiB of text, the limit for one file. Split it.")
    return result | {"text": text}


def _explain(name: str, error: str, message: str) -> str:
    if "password" in message.lower() or error == "EncryptedError":
        return f"{name} is encrypted. Save a copy with no password."
    if error in ("ModuleNotFoundError", "ImportError"):
        return f"The converter cannot start ({message}). Reading {name} needs {_INSTALL}."
    if error == "MemoryError":
        return (
            f"Converting {name} needs more than {MAX_MEMORY >> 20:,} MiB of memory, or it is damaged. Save it as text."
        )
    if error in ("LimitExceeded", "ResourceLimitError"):
        return f"{name} is too large to convert ({message}). Split it, or save it as text."
    return f"{name} is damaged, or is not what its name says ({message or error}). Copy or export it again."
