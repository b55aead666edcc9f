"""Reads rows from JSON Lines and CSV files as people save them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from kvfold.documents.files import MAX_BYTES, display_name, read_text
from kvfold.errors import InvalidInput

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
MAX_BROKEN_ROWS = 100_000

# A header that has several is split by the first: a name is likelier to contain a comma than a tab.
_SEPARATORS = "\t;|,"
_ONE_COLUMN = "\0"  # read_text lets none through
_LINES_TO_FIND_A_HEADER = 100
_WRONG_QUOTES = (
    "opens a quote that is not closed, or has text or a space after the closing quote. "
    "Put quotes around the whole cell, and double those inside it."
)

_DECODER = json.JSONDecoder()
_VALUE = re.compile(r"[^\s,\ufeff]")


@dataclass(frozen=True)
class Record:
    line: int  # where it starts, from 1
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it could not be read: a sentence that names the file and the line


def read_rows(path: Path | str, encoding: str | None = None, expected: Collection[str] = ()) -> list[Record]:
    """The rows that are not blank. One that cannot be read has a `problem`, and does not spoil the others.

    A table needs a header. `expected` holds names that it may have, which tell it from a title above it.
    """
    text, name, suffix = read_text(path, encoding), display_name(path), Path(path).suffix.lower()
    if fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL):  # copied from Markdown
        text = fenced[1]
    is_json = suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and re.match(r"\s*(\[\s*)?\{", text))
    rows, broken = [], 0
    for row in _json_rows(text, name) if is_json else _table_rows(text, name, expected):
        rows.append(row)
        if (broken := broken + bool(row.problem)) > MAX_BROKEN_ROWS:
            first = next(row.problem for row in rows if row.problem)
            raise InvalidInput(f"{name} has more than {MAX_BROKEN_ROWS:,} rows that cannot be read. {first}")
    if not rows:
        raise InvalidInput(f"{name} has no rows. A table needs a header, and at least one row below it.")
    return rows


def find_field(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first of `wanted` that is among `names`, as `names` spells it. Case and spacing may differ."""
    names = list(names)
    spellings = {_plain(name): name for name in names}
    return next(
        (name if name in names else spellings[_plain(name)] for name in wanted if _plain(name) in spellings), None
    )


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _json_rows(text: str, name: str) -> Iterator[Record]:
    """Objects in one array, or one after another."""
    if array := re.match(r"(\s*)\[(?=\s*[{\]])", text):
        if not text.rstrip().endswith("]"):
            raise InvalidInput(f"{name} is not valid JSON: its array is not closed. It may have been cut short.")
        for row in _json_values(array[1] + text.rstrip()[array.end() : -1], 1, name):
            if row.problem:  # an array is one value, and where its next item starts is unknown
                raise InvalidInput(row.problem)
            yield row
        return
    rows = list(_json_values(text, 1, name))
    if not any(row.problem for row in rows):
        yield from rows
        return
    for number, line in enumerate(text.split("\n"), 1):  # as JSON Lines, in which a broken row ends with its line
        yield from _json_values(line, number, name)


def _json_values(text: str, line: int, name: str) -> Iterator[Record]:
    """Up to the first that is broken."""
    position = counted = 0
    while start := _VALUE.search(text, position):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, position = _DECODER.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            yield Record(line, problem=f"Line {line} of {name} is not valid JSON ({getattr(error, 'msg', error)}).")
            return
        if isinstance(value, dict):
            yield Record(line, value)
        else:
            yield Record(line, problem=f'Line {line} of {name} must be a JSON object, such as {{"text": "..."}}.')
            return


def _table_rows(text: str, name: str, expected: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    lines = text.split("\n")
    start, separator = _find_header(lines, expected)
    rows = _split(lines, separator, start)
    header_line, header = next(rows, (0, list[str]()))
    if header is None:
        raise InvalidInput(f"Line {header_line} of {name} {_WRONG_QUOTES}")
    columns = [cell.strip() for cell in header]
    if repeated := [column for column, count in Counter(columns).items() if column and count > 1]:
        raise InvalidInput(f"Line {header_line} of {name} names the column {repeated[0]!r} twice. Rename one.")
    for line, cells in rows:
        if cells is None:
            yield Record(line, problem=f"Line {line} of {name} {_WRONG_QUOTES}")
        elif any(cell.strip() for cell in cells[len(columns) :]):
            problem = f"Line {line} of {name} has {len(cells)} cells, and the header has {len(columns)}."
            yield Record(line, problem=f"{problem} Put quotes around text that contains {separator!r}.")
        elif cells != header:  # joined files repeat it
            yield Record(line, {column: cell for column, cell in zip_longest(columns, cells, fillvalue="") if column})


def _find_header(lines: list[str], expected: Collection[str]) -> tuple[int, str]:
    """The first line that has an expected name, or else the first that is not blank; and its separator."""
    filled = ((index, line[: 1 << 16]) for index, line in enumerate(lines) if line.strip(" " + _SEPARATORS))
    candidates = [(index, line, _separator(line)) for index, line in islice(filled, _LINES_TO_FIND_A_HEADER)]
    for index, line, separator in candidates:
        if find_field(next(csv.reader([line], delimiter=separator, skipinitialspace=True)), expected):
            return index, separator
    return (candidates[0][0], candidates[0][2]) if candidates else (len(lines), _ONE_COLUMN)


def _separator(header: str) -> str:
    """From the header alone. Prose in the rows below misleads every sniffer."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(re.sub(r""""[^"]*"|["']""", "x", header), _SEPARATORS).delimiter
    except csv.Error:
        return _ONE_COLUMN


def _split(lines: list[str], separator: str, start: int) -> Iterator[tuple[int, list[str] | None]]:
    """The line and cells of each row that is not blank. The cells are None if its quotes are wrong.

    A quote that is left open takes in the rows below it, so a new reader starts at the next line.
    """
    searched = 0  # a row before this line gets one line only, or each would search to the same place again
    while start < len(lines):
        rest = (lines[index] + "\n" for index in range(start, start + 1 if start < searched else len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells, length = next(reader), reader.line_num
        except csv.Error:
            searched, length, cells = max(searched, start + reader.line_num - 1), 1, None
        if cells is None or any(cell.strip() for cell in cells):
            yield start + 1, cells
        start += length
