"""The two formats of an output file, JSON Lines and CSV. Each can be appended to, and read back after a kill."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

from kvfold.errors import InvalidInput

Record = dict[str, Any]

FIRST_FIELDS = ("row", "id", "question")
LAST_FIELDS = ("answer", "new_tokens", "finish_reason", "error", "key")
_WAY_OUT = "Choose another --output, or delete it to start again."

_LINE_START = b'{"row": '
_KEY = re.compile(r"[0-9a-f]{24}([0-9a-f]{8})?")
# A spreadsheet runs a cell that starts so, unless an apostrophe comes first. Apostrophes that were there already get
# one more, so that taking one away restores any text. A plain negative number is left as it is.
_FORMULA = re.compile(r"'*(?!-\d+(\.\d+)?\Z)([\t\r]|\s*[-=+@\uff0b\uff0d\uff1d\uff20])")
_FILLERS = "\u115f\u1160\u2800\u3164\uffa0"  # letters and symbols that show nothing


class JsonLines:
    header = b""

    def line(self, record: Record) -> bytes:
        return json.dumps(record).encode() + b"\n"


class Csv:
    def __init__(self, other_fields: Sequence[str]) -> None:
        self._fields = [*FIRST_FIELDS, *other_fields, *LAST_FIELDS]
        self.header = codecs.BOM_UTF8 + _csv_line(self._fields)  # without the mark, Excel does not take it for UTF-8

    def line(self, record: Record) -> bytes:
        return _csv_line(record.get(name) for name in self._fields)


def read_records(path: Path) -> Iterator[Record]:
    """In either format, whatever the name: kvfold 0.1 wrote JSON Lines to a file named .csv too."""
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8).rstrip(b"\0") if path.exists() else b""
    for number, record in _csv_records(data) if data.startswith((b'"row",', b"row,")) else _json_records(data):
        if not (isinstance(record, dict) and isinstance(record.get("key"), str) and {"answer", "error"} & set(record)):
            raise InvalidInput(f"Line {number} of {path} is not a result of kvfold batch. {_WAY_OUT}")
        yield record


def cell_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _is_formula(text: str) -> bool:
    """Some spreadsheets drop control and zero-width characters before they look, so those count as spaces."""
    rest = text.lstrip("'")
    shown = "".join(dropwhile(lambda x: x in _FILLERS or unicodedata.category(x)[0] in "CMZ", rest))
    return bool(_FORMULA.match(text) or (shown != rest and _FORMULA.match(f" {shown}")))


def _csv_line(values: Iterable[Any]) -> bytes:
    cells = ("'" + text if _is_formula(text) else text for text in map(cell_text, values))
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue().encode("utf-8", "replace")


def _json_records(data: bytes) -> Iterator[tuple[int, Any]]:
    lines = data.split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError):
            is_cut_short = number == len(lines) and _LINE_START.startswith(line[: len(_LINE_START)])
            if line.strip() and not is_cut_short:
                yield number, None


def _csv_records(data: bytes) -> Iterator[tuple[int, Any]]:
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(data)  # it may end in the middle of a character
    except UnicodeDecodeError as error:
        yield data.count(b"\n", 0, error.start) + 1, None
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text, newline=""))
    (_, header), *rows = [(reader.line_num, cells) for cells in reader if cells]
    own = header[header.index("answer") :] if "answer" in header else []
    if {*own, "finish_reason"} != set(LAST_FIELDS):  # earlier releases had no such column
        yield 1, None
    for number, cells in rows:
        if len(cells) == len(header) and _KEY.fullmatch(cells[-1]):
            texts = (cell[1:] if cell.startswith("'") and _is_formula(cell) else cell for cell in cells)
            record: Record = dict(zip(header, texts, strict=True))
            record |= {name: int(record[name]) if record[name].isdecimal() else None for name in ("row", "new_tokens")}
            if "finish_reason" not in own or not record["finish_reason"]:
                record.pop("finish_reason", None)
            del record["answer" if record["error"] else "error"]
            yield number, record
        elif number != rows[-1][0]:  # the last may have been cut short
            yield number, None
