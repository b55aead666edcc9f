"""Reads rows from JSON Lines and CSV files as people save them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from kvfold.documents.files import MAX_BYTES, display_name, read_text
from kvfold.errors import InvalidInput

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\0"  # read_text lets none through
_ROWS_TO_INSPECT = 50

_DECODER = json.JSONDecoder()
_NEW_RECORD = re.compile(r"\n(?=[^\s}\]])")
_INDENTED_RECORD = re.compile(r"\n(?=[ \t]*\{)")
_VALUE = re.compile(r"[^\s,\ufeff]")


@dataclass(frozen=True)
class Row:
    line: int  # where it starts, from 1
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it could not be read: a sentence that names the file and the line


def read_rows(path: Path | str, encoding: str | None = None, expected: Collection[str] = ()) -> list[Row]:
    """The rows that are not blank. One that cannot be read has a `problem`, and does not spoil the others.

    A table needs a header. `expected` holds names that it may have, which tell it from a title above it.
    """
    text, name, suffix = read_text(path, encoding), display_name(path), Path(path).suffix.lower()
    if fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL):  # copied from Markdown
        text = fenced[1]
    is_json = suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and re.match(r"\s*(\[\s*)?\{", text))
    rows = list(_json_rows(text, name) if is_json else _table_rows(text, name, expected))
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


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _json_rows(text: str, name: str) -> Iterator[Row]:
    """Objects one after another or in one array, each on one line or on several."""
    array = re.match(r"(\s*)\[(?=\s*[{\]])", text)
    # A piece at a time, because each of the decoder's errors takes time in proportion to its input.
    pieces = [array[1] + text[array.end() :].rstrip().removesuffix("]")] if array else _NEW_RECORD.split(text)
    line = 1
    for piece in pieces:
        for row in _json_values(piece, line, name):
            if array and row.problem:  # an array is one value, and where its next item starts is unknown
                raise InvalidInput(row.problem)
            yield row
        line += piece.count("\n") + 1


def _json_values(text: str, line: int, name: str) -> Iterator[Row]:
    position = counted = 0
    while start := _VALUE.search(text, position):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, position = _DECODER.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            yield Row(line, problem=f"Line {line} of {name} is not valid JSON ({getattr(error, 'msg', error)}).")
            following = _INDENTED_RECORD.search(text, counted)
            position = following.end() if following else len(text)
            continue
        if isinstance(value, dict):
            yield Row(line, value)
        else:
            yield Row(line, problem=f'Line {line} of {name} must be a JSON object, such as {{"text": "..."}}.')


def _table_rows(text: str, name: str, expected: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    lines = [f"{line}\n" for line in text.split("\n")]
    separators = _SEPARATORS + _ONE_COLUMN
    if declared := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\n', lines[0], re.IGNORECASE):  # Excel's hint
        separators, lines[0] = declared[1], "\n"
    separator, header_line, header = _find_header(lines, separators, expected)
    columns = [cell.strip() for cell in header]
    if repeated := [column for column, count in Counter(columns).items() if column and count > 1]:
        raise InvalidInput(f"Line {header_line} of {name} names the column {repeated[0]!r} twice. Rename one.")
    for line, cells in _split(lines, separator, header_line):
        if cells is None:
            yield Row(line, problem=f"Line {line} of {name} opens a quote that is not closed.")
        elif any(cell.strip() for cell in cells[len(columns) :]):
            problem = f"Line {line} of {name} has {len(cells)} cells, and the header has {len(columns)}."
            yield Row(line, problem=f"{problem} Put quotes around text that contains {separator!r}.")
        elif cells != header:  # joined files repeat it
            cells += [""] * (len(columns) - len(cells))
            yield Row(line, {column: cell for column, cell in zip(columns, cells, strict=False) if column})


def _find_header(lines: list[str], separators: str, expected: Collection[str]) -> tuple[str, int, list[str]]:
    """The separator, line and cells of the likeliest header: a row of names as wide as the rows below it."""
    candidates = []
    for separator in separators:
        rows = [(line, cells) for line, cells in islice(_split(lines, separator), _ROWS_TO_INSPECT) if cells]
        for index, (line, cells) in enumerate(rows):
            names = sum(bool(cell.strip()) for cell in cells)
            if names == 1 and len(cells) == 1 and separator != separators[-1]:
                continue  # this separator does not occur in it
            fits = [len(below) == len(cells) for _, below in rows[index + 1 :]]
            is_table = names > 1 and 2 * sum(fits) > len(fits)
            rank = find_field(cells, expected) is not None, is_table, -line, names
            candidates.append((rank, separator, line, cells))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else (separators[0], 0, [])


def _split(lines: list[str], separator: str, start: int = 0) -> Iterator[tuple[int, list[str] | None]]:
    """The line and cells of each row that is not blank. The cells are None if its quotes are broken."""
    while start < len(lines):
        first, rest = start, map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=separator != " ", strict=True)
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield start + 1, cells
                start = first + reader.line_num
        except csv.Error:
            yield start + 1, _loose_cells(lines[start], separator)
            start += 1


def _loose_cells(line: str, separator: str) -> list[str] | None:
    """A row that no CSV writer made: its quotes are part of the text, or spaces follow them."""
    if line.count('"') % 2:
        return None
    tidied = re.sub(f'" +(?={re.escape(separator)}|$)', '"', line)
    try:
        return next(csv.reader([tidied], delimiter=separator, skipinitialspace=separator != " ", strict=True))
    except csv.Error:
        return line.rstrip("\n").split(separator)
