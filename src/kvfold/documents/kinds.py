"""The kinds of file that need converting."""

from pathlib import PurePath
from typing import NamedTuple


class Kind(NamedTuple):
    converter: str  # a module of `converters`
    suffixes: tuple[str, ...]
    media_types: tuple[str, ...]


_OFFICE, _OPEN = "application/vnd.openxmlformats-officedocument.", "application/vnd.oasis.opendocument."

KINDS = {
    "pdf": Kind("pdf", (".pdf",), ("application/pdf",)),
    "docx": Kind("word", (".docx", ".docm"), (_OFFICE + "wordprocessingml.document",)),
    "xlsx": Kind("sheets", (".xlsx", ".xlsm"), (_OFFICE + "spreadsheetml.sheet",)),
    "pptx": Kind("slides", (".pptx", ".pptm"), (_OFFICE + "presentationml.presentation",)),
    "odt": Kind("opendocument", (".odt",), (_OPEN + "text",)),
    "epub": Kind("epub", (".epub",), ("application/epub+zip",)),
    "html": Kind("html", (".html", ".htm", ".xhtml"), ("text/html", "application/xhtml+xml")),
    "ipynb": Kind("notebook", (".ipynb",), ("application/x-ipynb+json",)),
}


def kind_by_name(name: str, media_type: str | None = None) -> str | None:
    media_type, suffix = (media_type or "").partition(";")[0].strip().lower(), PurePath(name).suffix.lower()
    by_type = next((kind for kind, each in KINDS.items() if media_type in each.media_types), None)
    return by_type or next((kind for kind, each in KINDS.items() if suffix in each.suffixes), None)
