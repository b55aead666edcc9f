"""Reads a job file: rows of a document and a question."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from kvfold.documents.conversion import Memo, is_html
from kvfold.documents.files import display_name, read_text
from kvfold.documents.records import Record, find_field, read_rows
from kvfold.documents.sources import Source, join_sources, read_sources
from kvfold.errors import InvalidInput

_SOURCES = ("document", "text", "file")

_URL = re.compile(r"([a-z][a-z0-9+.-]*://|www\.)\S+", re.IGNORECASE)
_SENTENCE = re.compile(r"[.!?](\s|$)|[,;:]\s|[\u3001\u3002\uff01\uff0c\uff1f]")
_SURE_NAME = re.compile(
    r"\S+\.[a-z]\w{0,4}|.{1,200}\.(txt|md|rst|x?html?|pdf|docx?|odt|rtf|epub|tex|csv|json|xml|log)", re.IGNORECASE
)
_LIKELY_NAME = re.compile(
    r"[!-~]{1,255}"  # one word
    r"|(~|\.\.?|[A-Za-z]:|[a-z]+:/)?[/\\]\S.*"  # the start of a path
    r"|(\S+ ){0,3}\S+[/\\]\S+( \S+){0,3}"  # a few words around a slash
)
_LONGEST_NAME = 4096


@dataclass(frozen=True)
class Document:
    """A file's text is read again when its turn comes, so that only one is in memory."""

    digest: str
    source: Path | str  # a file or a folder, or the text itself
    encoding: str | None = None
    memory: Memo | None = None

    def read(self) -> str:
        return join_sources(self.sources())

    def sources(self) -> list[Source]:
        return [Source("the text", self.source)] if isinstance(self.source, str) else _read_again(self)


@dataclass(frozen=True)
class BatchJob:
    row: int  # among the rows that are not blank, from 1
    id: Any = None
    question: str | None = None
    document: Document | None = None
    problem: str | None = None  # why there is no document
    key: str = ""  # covers all that decides the answer, and not the row's place in the file
    others: dict[str, Any] = field(default_factory=dict)  # the row's other fields
    misread_key: str | None = None  # of an answer that kvfold 0.1 gave about a path, or about HTML's tags


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def read_jobs(
    path: Path | str,
    encoding: str | None = None,
    settings: object = None,
    report: Callable[[str], object] = len,
    memory: Memo | None = None,
) -> list[BatchJob]:
    """A row that cannot be used has a `problem`. `settings` goes into each key."""
    rows, name = read_rows(path, encoding, expected=["question"]), display_name(path)
    names = {column for row in rows for column in row.fields}
    if not (find_field(names, ["question"]) and find_field(names, _SOURCES)):
        found = f"it has {', '.join(map(repr, sorted(names)[:8]))}." if names else rows[0].problem or "it has none."
        raise InvalidInput(f"{name} needs the fields question, and document, text or file; {found}")
    documents, repeats, jobs = _Documents(Path(path).parent, encoding, report, memory), Counter[str](), []

    def key(*parts: object) -> str:
        repeats[content := digest(settings, *parts)] += 1
        return digest(content, repeats[content])

    for number, row in enumerate(rows, 1):
        used = {wanted: find_field(row.fields, [wanted]) for wanted in ("id", "question", *_SOURCES)}
        values = {wanted: _value(row, spelling) for wanted, spelling in used.items()}
        label, question, document, problem, misread = values["id"], None, None, row.problem, None
        try:
            if not problem:
                question = _text(values, "question")
                given = [source for source in _SOURCES if values[source] is not None]
                if len(given) != 1:
                    raise InvalidInput(f"Give exactly one of document, text and file. The row has {len(given)}.")
                value = _text(values, given[0])
                misread = documents.misread(given[0], value)
                document = documents.of(given[0], value)
        except InvalidInput as error:
            problem = f"Line {row.line} of {name}: {error}"
        others = {column: value for column, value in row.fields.items() if column not in used.values()}
        content = document and document.digest
        former = key(label, question, misread) if misread not in (None, content) else None
        jobs.append(BatchJob(number, label, question, document, problem, key(label, question, content), others, former))
    return jobs


class _Documents:
    def __init__(
        self, folder: Path, encoding: str | None, report: Callable[[str], object], memory: Memo | None
    ) -> None:
        self._folder, self._encoding, self._report, self._memory = folder.absolute(), encoding, report, memory
        self._files: dict[Path, Document | str] = {}
        self._markup: dict[Path, str | None] = {}

    def of(self, column: str, value: str) -> Document:
        if (path := self._path(column, value)) is None:
            return Document(digest(value), value)
        if path not in self._files:
            try:
                if _URL.fullmatch(value) and not os.path.exists(path):
                    raise InvalidInput(f"{value} is a URL, and kvfold fetches nothing. Download it, and name the file.")
                text = join_sources(_read(path, self._encoding, self._report, self._memory))
                self._files[path] = Document(digest(text), path, self._encoding, self._memory)
            except InvalidInput as error:
                self._files[path] = str(error)
        if isinstance(found := self._files[path], str):
            raise InvalidInput(found + " For text that is no file's name, use the field text." * (column != "file"))
        return found

    def misread(self, column: str, value: str) -> str | None:
        """The digest of what kvfold 0.1 took for the document, if that may differ from what is read now."""
        if (path := self._path(column, value)) is None:
            return None
        if not os.path.isfile(path):
            return digest(value) if column == "document" else None
        if is_html(path) and path not in self._markup:
            self._markup[path] = None
            with suppress(InvalidInput):
                self._markup[path] = digest(read_text(path, self._encoding).strip())
        return self._markup.get(path)

    def _path(self, column: str, value: str) -> Path | None:
        """None if the value is the text itself."""
        if column == "text" or (column == "document" and len(value) > _LONGEST_NAME):
            return None
        path = self._folder / os.path.expanduser(value.replace("\0", " "))
        return path if column == "file" or os.path.exists(path) or _looks_like_a_name(value) else None


def _looks_like_a_name(value: str) -> bool:
    """In doubt it does: an error is seen, and an answer about a mistyped path is not."""
    if _URL.fullmatch(value) or _SURE_NAME.fullmatch(value):
        return True
    return bool(not _SENTENCE.search(value) and _LIKELY_NAME.fullmatch(value))


def _read(path: Path, encoding: str | None, report: Callable[[str], object], memory: Memo | None) -> list[Source]:
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise InvalidInput(f"{path} is not a regular file.")
    # By name, because a row's key must not depend on what a store remembers.
    return sorted(read_sources([path], encoding, report, memory), key=lambda source: source.name.split("/"))


@lru_cache(maxsize=1)  # a document's tasks follow each other
def _read_again(document: Document) -> list[Source]:
    sources = _read(Path(document.source), document.encoding, len, document.memory)
    if digest(join_sources(sources)) != document.digest:
        raise InvalidInput(f"{document.source} changed while the job ran. Run the command again.")
    return sources


def _value(row: Record, spelling: str | None) -> Any:
    """None if it is missing or blank."""
    value = None if spelling is None else row.fields[spelling]
    return value.strip() or None if isinstance(value, str) else value


def _text(values: dict[str, Any], name: str) -> str:
    if not isinstance(value := values[name], str):
        raise InvalidInput(f"The {name} is " + ("missing." if value is None else "not text. Put it in quotes."))
    return re.sub(r"\r\n?", "\n", value)
