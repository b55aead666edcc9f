"""Reads a job file: rows of a document and a question."""

import hashlib
import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvfold.documents.files import display_name, read_text
from kvfold.documents.records import Row, find_field, read_rows
from kvfold.errors import InvalidInput

_SOURCES = ("document", "text", "file")
_FILE_NAME = re.compile(r"\S+\.[a-z]\w{0,4}|[^\n]{1,200}\.(txt|md|rst|html?|pdf|docx?)", re.IGNORECASE)


@dataclass(frozen=True)
class Document:
    """A file's text is read again when its turn comes, so that only one is in memory."""

    digest: str
    source: Path | str  # a file, or the text itself
    encoding: str | None = None

    def read(self) -> str:
        if isinstance(self.source, str):
            return self.source
        text = read_text(self.source, self.encoding).strip()
        if digest(text) != self.digest:
            raise InvalidInput(f"{self.source} changed while the job ran. Run the command again.")
        return text


@dataclass(frozen=True)
class Job:
    row: int  # among the rows that are not blank, from 1
    id: Any = None
    question: str | None = None
    document: Document | None = None
    problem: str | None = None  # why there is no document
    key: str = ""  # covers all that decides the answer, and not the row's place in the file


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def read_jobs(path: Path | str, encoding: str | None = None, settings: object = None) -> list[Job]:
    """A row that cannot be used has a `problem`. `settings` goes into each key."""
    rows, name = read_rows(path, encoding, expected=("question", *_SOURCES)), display_name(path)
    names = {column for row in rows for column in row.fields}
    if not (find_field(names, ["question"]) and find_field(names, _SOURCES)):
        found = f"it has {', '.join(map(repr, sorted(names)[:8]))}." if names else rows[0].problem or "it has none."
        raise InvalidInput(f"{name} needs the fields question, and document, text or file; {found}")
    documents, repeats, jobs = _Documents(Path(path).parent, encoding), Counter[str](), []
    for number, row in enumerate(rows, 1):
        label, question, document, problem = _field(row, "id"), None, None, row.problem
        try:
            if not problem:
                question = _text(row, "question")
                document = documents.of(row)
        except InvalidInput as error:
            problem = f"Line {row.line} of {name}: {error}"
        content = digest(settings, label, question, document and document.digest)
        repeats[content] += 1
        jobs.append(Job(number, label, question, document, problem, digest(content, repeats[content])))
    return jobs


class _Documents:
    def __init__(self, folder: Path, encoding: str | None) -> None:
        self._folder, self._encoding = folder.absolute(), encoding
        self._files: dict[Path, Document | str] = {}

    def of(self, row: Row) -> Document:
        given = [name for name in _SOURCES if _field(row, name) is not None]
        if len(given) != 1:
            raise InvalidInput(f"Give exactly one of document, text and file. The row has {len(given)}.")
        value = _text(row, given[0])
        path = self._folder / os.path.expanduser(value.replace("\0", " "))
        if given == ["text"] or (given == ["document"] and not (_FILE_NAME.fullmatch(value) or os.path.isfile(path))):
            return Document(digest(value), value)
        if path not in self._files:
            try:
                if os.path.exists(path) and not os.path.isfile(path):
                    raise InvalidInput(f"{path} is not a regular file.")
                self._files[path] = Document(digest(read_text(path, self._encoding).strip()), path, self._encoding)
            except InvalidInput as error:
                self._files[path] = str(error)
        if isinstance(found := self._files[path], str):
            raise InvalidInput(found + (" For text that is no file's name, use the field text." * (given != ["file"])))
        return found


def _field(row: Row, name: str) -> Any:
    """None if it is missing or blank."""
    spelling = find_field(row.fields, [name])
    value = None if spelling is None else row.fields[spelling]
    return value.strip() or None if isinstance(value, str) else value


def _text(row: Row, name: str) -> str:
    value = _field(row, name)
    if not isinstance(value, str):
        raise InvalidInput(f"The {name} is " + ("missing." if value is None else "not text. Put it in quotes."))
    return re.sub(r"\r\n?", "\n", value)
