"""The text that calibration and evaluation run on: the user's files, a data set, or text that Python ships."""

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from kvfold.documents.conversion import read_document
from kvfold.documents.files import display_name
from kvfold.documents.records import JSON_SUFFIXES, TABLE_SUFFIXES, find_field, read_rows
from kvfold.errors import InvalidInput, KVFoldError

File = str | os.PathLike[str]

TEXT_FIELDS = ("text", "content", "article", "document", "messages", "prompt")

_SOURCE_MODULES = ("argparse", "difflib", "json.decoder", "statistics")


class Corpus(NamedTuple):
    source: str  # for people to read
    documents: list[str]


def choose_corpus(
    files: Sequence[File],
    field: str | None,
    encoding: str | None,
    dataset: str | None,
    config: str | None,
    split: str,
    documents: int,
) -> Corpus:
    """What to calibrate on: a data set, files, or the built-in text."""
    if dataset is not None:
        if files:
            raise InvalidInput("Give text files or --dataset, not both.")
        return read_dataset(dataset, config, split, field, documents)
    if config is not None or split != "train":
        raise InvalidInput("--dataset-config and --split need --dataset.")
    return read_corpus(files, field, encoding) if files or field is not None else calibration_corpus()


def read_corpus(files: Sequence[File], field: str | None = None, encoding: str | None = None) -> Corpus:
    """A plain file is one document, and so is each row of JSON Lines or CSV."""
    paths = [os.fspath(file) for file in files]
    if not paths:
        raise InvalidInput("--field names a field of JSON Lines or a column of CSV. Give such a file with it.")
    has_rows = [Path(path).suffix.lower() in JSON_SUFFIXES + TABLE_SUFFIXES for path in paths]
    if field is not None and not any(has_rows):  # rows under another suffix, or from a pipe
        has_rows = [True] * len(paths)
    parts = [
        _read_rows(path, field, encoding) if rows else Corpus(display_name(path), [read_document(path, encoding)])
        for path, rows in zip(paths, has_rows, strict=True)
    ]
    sources = [part.source for part in parts]
    if len(sources) > 4:
        sources[3:] = [f"and {len(sources) - 3:,} more files"]
    return Corpus(", ".join(sources), [document for part in parts for document in part.documents])


def read_dataset(name: str, config: str | None, split: str, field: str | None, documents: int) -> Corpus:
    """The first rows that have text. They are streamed, so the rest is not downloaded."""
    try:
        datasets = import_module("datasets")
    except ImportError as error:
        raise InvalidInput('Data sets need the datasets extra: pip install ".[datasets]" in a clone.') from error
    try:
        rows = iter(datasets.load_dataset(name, config, split=split, streaming=True))
        first = list(islice(rows, 1))
        field = _choose_field(first, field, name)
        texts = (_text_of(row[field], f"A row of {name}", field) for row in chain(first, rows))
        found = list(islice(filter(None, texts), documents))
    except KVFoldError:
        raise
    except Exception as error:  # the hub and each file reader raise their own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise InvalidInput(
            f"Cannot read the data set {name}: {cause}. Check its name, --dataset-config and --split."
        ) from error
    return _of_field(f"the {split} split of {name}", field, found)


def calibration_corpus() -> Corpus:
    documents = [_manual_halves()[1]]
    for name in _SOURCE_MODULES:
        with suppress(OSError):  # some builds of Python ship only bytecode
            documents.append(inspect.getsource(import_module(name)))
    return Corpus("the built-in text (half of Python's manual, and code from its library)", documents)


def evaluation_corpus() -> Corpus:
    """It shares no paragraph with `calibration_corpus`."""
    return Corpus("the built-in text (the other half of Python's manual)", [_manual_halves()[0]])


def _manual_halves() -> tuple[str, str]:
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise InvalidInput("This Python has no pydoc_data, the built-in text. Give a text file.") from error
    paragraphs = list(dict.fromkeys(part.strip("\n") for topic in topics.values() for part in topic.split("\n\n")))
    middle = len(paragraphs) // 2
    return "\n\n".join(paragraphs[:middle]), "\n\n".join(paragraphs[middle:])


def _read_rows(path: str, wanted: str | None, encoding: str | None) -> Corpus:
    name, rows = display_name(path), read_rows(path, encoding, TEXT_FIELDS if wanted is None else [wanted])
    if problem := next((row.problem for row in rows if row.problem), None):
        raise InvalidInput(problem)
    field = _choose_field([row.fields for row in rows], wanted, name)
    texts = []
    for row in rows:
        if (spelling := field if field in row.fields else find_field(row.fields, [field])) is None:
            raise InvalidInput(f"Line {row.line} of {name} has no field {field!r}. Add it, or remove the line.")
        texts.append(_text_of(row.fields[spelling], f"Line {row.line} of {name}", field))
    return _of_field(name, field, list(filter(None, texts)))


def _of_field(name: str, field: str, documents: list[str]) -> Corpus:
    if not documents:
        raise InvalidInput(f"The field {field!r} is empty in every row of {name}. Name another with --field.")
    return Corpus(f"{name} (field {field!r}, {len(documents):,} rows)", documents)


def _choose_field(rows: Iterable[Mapping[str, Any]], wanted: str | None, name: str) -> str:
    names = list(dict.fromkeys(key for row in rows for key in row))
    field = find_field(names, TEXT_FIELDS if wanted is None else [wanted])
    if field is None:
        missing = "a field called 'text'" if wanted is None else f"a field {wanted!r}"
        listed = ", ".join(repr(key[:40]) for key in names[:12]) or "none"
        raise InvalidInput(f"Cannot find {missing} in {name}. Name one of its fields with --field: {listed}.")
    return field


def _text_of(value: Any, place: str, field: str) -> str:
    if isinstance(value, list):  # paragraphs, or the turns of a chat
        parts = (part.get("content", part) if isinstance(part, dict) else part for part in value)
        return "\n\n".join(_text_of(part, place, field) for part in parts).strip()
    if value is not None and not isinstance(value, str):
        raise InvalidInput(f"{place} has {type(value).__name__} in {field!r}, not text. Name another with --field.")
    # JSON can spell half of a surrogate pair, which tokenizers refuse.
    return (value or "").strip().encode("utf-8", "replace").decode()
