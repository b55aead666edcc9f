"""Sets a page's words in lines, columns and tables. Distances are in multiples of the font's size.

The order in which a PDF draws its text is nearly always the order of reading, so it is kept. It is changed only for
text that is drawn after what lies below it, a table that is drawn column by column, columns of prose that are drawn
line by line, and lines that have a script from right to left.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from kvfold.documents.converters import notation

_SAME_LINE, _SAME_BASELINE, _SPACE, _CELL_GAP, _PARAGRAPH_GAP, _TABLE_GAP = 0.62, 0.12, 0.15, 1.1, 1.7, 3.5
_WORDS_IN_A_CELL, _WORDS_IN_PROSE = 3, 4.5
RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdcf\ufdf0-\ufdff\ufe70-\ufefc]")
_RUNS_IN_A_FORMULA = 20  # each fraction and large sign starts one, and the line goes on after them
_LIST_LABEL = re.compile(r"[^\w\s]|\(?\w{1,3}[.)]|\[\w*]")


class Word(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float  # downwards
    size: float
    is_spaced: bool  # from the word before it


class _Cell(NamedTuple):
    text: str
    left: float
    right: float


class _Line:
    def __init__(self, word: Word) -> None:
        self.words, self.baseline, self.size = [word], word.baseline, word.size

    def add(self, word: Word) -> None:
        self.words.append(word)
        if word.size > 1.1 * self.size:  # it began with raised text
            self.baseline, self.size = word.baseline, word.size

    def insert(self, value: Word) -> None:
        place = next((n for n, word in enumerate(self.words) if word.left > value.left), len(self.words))
        self.words[place : place + 1] = [
            word._replace(baseline=self.baseline, size=self.size, is_spaced=True)
            for word in (value, *self.words[place : place + 1])
        ]

    def goes_on_with(self, word: Word) -> bool:
        is_back_at_margin = self.words[-1].left - word.right > 8 * min(self.size, word.size)
        size = min(self.size, word.size) if is_back_at_margin else max(self.size, word.size)
        return abs(word.baseline - self.baseline) < _SAME_LINE * size

    def has_room_for(self, other: "_Line") -> bool:
        is_level = abs(self.baseline - other.baseline) < 0.3 * self.size
        return is_level and max(word.right for word in self.words) < min(word.left for word in other.words)

    def cells(self) -> list[_Cell]:
        is_mixed = any(RIGHT_TO_LEFT.search(word.text) for word in self.words)
        ordered = sorted(self.words, key=lambda word: word.left + word.right) if is_mixed else self.words
        groups = [[ordered[0]]]
        for before, word in pairwise(ordered):
            is_label = len(groups) == len(groups[0]) == 1 and _LIST_LABEL.fullmatch(before.text)
            if _gap(before, word) > _CELL_GAP * self.size and not is_label:
                groups.append([])
            groups[-1].append(word)
        if is_mixed:
            groups = groups[::-1] if _runs_leftwards(ordered) else groups
            groups = [_in_spoken_order(words, set(pairwise(self.words))) for words in groups]
        return [_Cell(_text(words), min(x.left for x in words), max(x.right for x in words)) for words in groups]


def lay_out(words: list[Word], values: list[Word]) -> str:
    """`values` were typed on the page. Each joins the line that is level with it."""
    runs: list[list[_Line]] = []
    for run in _downward_runs(words):
        if not _add_as_column(runs, run):
            place = len(runs)
            while place and _stands_over(run, runs[place - 1][0]):
                place -= 1
            runs.insert(place, run)
    lines = [line for run in runs for line in run]
    for value in sorted(values, key=lambda value: (value.baseline, value.left)):
        level = [line for line in lines if abs(line.baseline - value.baseline) < 0.8 * line.size]
        if level:
            min(level, key=lambda line: min(_gap(word, value) for word in line.words)).insert(value)
        else:
            above = [(line.baseline, n + 1) for n, line in enumerate(lines) if line.baseline < value.baseline]
            lines.insert(max(above, default=(0, 0))[1], _Line(value))
    return "".join(_blocks(lines)).replace("\n\n\n", "\n\n").strip()


def _gap(one: Word | _Cell, other: Word | _Cell) -> float:
    """In either direction. It is negative if they overlap."""
    return max(other.left - one.right, one.left - other.right)


def _downward_runs(words: list[Word]) -> list[list[_Line]]:
    runs: list[list[_Line]] = []
    for word in words:
        line = runs[-1][-1] if runs else None
        if line and line.goes_on_with(word):
            line.add(word)
        elif line and word.baseline > line.baseline:
            runs[-1].append(_Line(word))
        else:
            runs.append([_Line(word)])
    return runs


def _stands_over(run: list[_Line], below: _Line) -> bool:
    if run[-1].baseline > below.baseline - _SAME_LINE * below.size:
        return False
    left, right = min(word.left for word in below.words), max(word.right for word in below.words)
    return any(word.left < right and left < word.right for line in run for word in line.words)


def _add_as_column(runs: list[list[_Line]], run: list[_Line]) -> bool:
    """Joins a run to the lines on its left, if they are level and either side is too short to be prose."""
    lines = [line for earlier in runs[-_RUNS_IN_A_FORMULA:] for line in earlier]
    pairs = [(next((x for x in reversed(lines) if x.has_room_for(line)), None), line) for line in run]
    level = [(left, line) for left, line in pairs if left]
    if not level or not pairs[0][0]:
        return False
    beside = [line for line in run if line.baseline < lines[-1].baseline + _SAME_LINE * line.size]
    lengths = [fmean(len(line.cells()[-1].text.split()) for line in side) for side in zip(*level, strict=True)]
    if len(level) < len(beside) or min(lengths) > _WORDS_IN_A_CELL:
        return False
    for left, line in pairs:
        if left:
            left.words += line.words
        else:
            runs[-1].append(line)
    return True


def _runs_leftwards(words: list[Word]) -> bool:
    letters = [letter for word in words for letter in word.text if letter.isalpha()]
    return 3 * sum(bool(RIGHT_TO_LEFT.match(letter)) for letter in letters) > len(letters)


def _in_spoken_order(words: list[Word], neighbours: set[tuple[Word, Word]]) -> list[Word]:
    """From words that go from left to right. pdfium turns each word's letters, but often not the order of words."""
    units: list[list[Word]] = []  # pieces of one number or Latin word stay as they are
    for before, word in zip([None, *words], words, strict=False):
        touches = before is not None and _gap(before, word) <= _SPACE * word.size
        if before and touches and not RIGHT_TO_LEFT.search(before.text + word.text):
            units[-1].append(word)
        else:
            units.append([word])
    leftwards = _runs_leftwards(words)
    if leftwards:
        units.reverse()
    letters = ["".join(filter(str.isalpha, "".join(word.text for word in unit))) for unit in units]
    kinds = "".join("-" if not x else "a" if bool(RIGHT_TO_LEFT.search(x)) == leftwards else "b" for x in letters)
    for against in re.finditer("b(?:-*b)*", kinds):  # a phrase in the other direction
        units[slice(*against.span())] = units[slice(*against.span())][::-1]
    spoken = [word for unit in units for word in unit]
    # Between words that were not `neighbours` in the file, only the gap says if there is a space.
    return [spoken[0], *(b if (a, b) in neighbours else b._replace(is_spaced=False) for a, b in pairwise(spoken))]


def _text(words: list[Word]) -> str:
    size = max(word.size for word in words)
    base, parts = words[0] if words[0].size > 0.9 * size else next(x for x in words if x.size == size), []
    for before, word in zip([None, *words], words, strict=False):
        is_apart = before is not None and (word.is_spaced or _gap(before, word) > _SPACE * size)
        rise, marks = (base.baseline - word.baseline) / base.size, None
        is_small = word.size < 0.9 * base.size
        if abs(rise) > _SAME_BASELINE and (is_small or (abs(rise) > 0.25 and before and not is_apart)):
            marks = notation.RAISED if rise > 0 else notation.LOWERED
            is_apart = before is not None and _gap(before, word) > _SPACE * size
        elif not is_small or abs(rise) > _SAME_BASELINE:
            base = word
        parts.append(" " * is_apart + notation.shifted(word.text, marks))
    return "".join(parts)


def _blocks(lines: list[_Line]) -> Iterator[str]:
    """Each begins with the line break that comes before it."""
    rows, start = [line.cells() for line in lines], 0

    def step(index: int) -> float:
        return (lines[index].baseline - lines[index - 1].baseline) / lines[index].size

    while start < len(rows):
        end = start + 1
        while len(rows[start]) > 1 and end < len(rows) and 0 < step(end) < _TABLE_GAP:
            if len(rows[end]) == 1 and sum(_gap(rows[end][0], cell) < 0 for cell in rows[start]) > 1:
                break  # it runs across the columns
            end += 1
        while end > start + 1 and len(rows[end - 1]) == 1 and step(end - 1) > _PARAGRAPH_GAP:
            end -= 1
        if sum(len(row) > 1 for row in rows[start:end]) > 1:
            yield f"\n\n{_columns(rows[start:end])}\n"
            start = end
        else:
            is_next = start and 0 < step(start) < _PARAGRAPH_GAP
            yield ("\n" if is_next else "\n\n") + "  ".join(cell.text for cell in rows[start])
            start += 1


def _columns(rows: list[list[_Cell]]) -> str:
    """The fullest rows say where the columns are. A cell of another row goes to the one that it overlaps most."""
    most = max(map(len, rows))
    fullest = zip(*(sorted(row, key=lambda cell: cell.left) for row in rows if len(row) == most), strict=True)
    columns = [_Cell("", min(cell.left for cell in each), max(cell.right for cell in each)) for each in fullest]
    given, placed = list(columns), []
    for row in rows:
        ordered = sorted(row, key=lambda cell: cell.left)
        if len(row) < most:
            columns += [cell for cell in row if all(_gap(cell, column) > 0 for column in columns)]
        places = given if len(row) == most else [min(columns, key=lambda x: _distance(cell, x)) for cell in ordered]
        placed.append(list(zip(places, ordered, strict=True)))
    columns.sort(key=lambda column: column.left)
    grid = [[" ".join(cell.text for place, cell in row if place is column) for column in columns] for row in placed]
    texts = [list(filter(None, column)) for column in zip(*grid, strict=True)]
    if all(map(_is_prose, texts)):
        return "\n\n".join("\n".join(column) for column in texts)
    return notation.table(grid)


def _distance(cell: _Cell, column: _Cell) -> float:
    return max(cell.left, column.left) - min(cell.right, column.right)


def _is_prose(lines: list[str]) -> bool:
    """Its lines are long, and sentences run on from one to the next."""
    running_on = sum(not line[0].isupper() and line[0].isalpha() for line in lines[1:])
    return len(lines) > 1 and fmean(len(x.split()) for x in lines) >= _WORDS_IN_PROSE and 3 * running_on >= len(lines)
