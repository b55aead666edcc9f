"""Cuts documents into parts that each fit a model's context."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise

from kvfold.documents.records import TABLE_SUFFIXES
from kvfold.documents.sources import Source
from kvfold.errors import InvalidInput

Part = list[Source]
Count = Callable[[str], int]

# From the best place for a cut to the worst: before a heading, a paragraph, a line, a sentence and a word.
_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (r"\n(?=# )", r"\n(?=## )", r"\n(?=#{3,6} )", r"\n\n(?=\S)", r"\n", r"[.!?]\s|\u3002", r"\s")
]
_MOST_CHARACTERS_IN_A_TOKEN = 8  # on average; text with more gets smaller parts
_TABLE_ROWS = re.compile(r"^(\|.*\n)(?:\|.*\n?)*+", re.MULTILINE)


def part_text(part: Part) -> str:
    return "\n\n".join(f"File: {source.name}\n\n{source.text}" for source in part)


def cut_into_parts(sources: Sequence[Source], count: Count, limit: int) -> list[Part]:
    """The text of each has at most `limit` tokens by `count`. A change to one file leaves other parts as they are."""

    def size(source: Source) -> int:
        is_far_too_long = len(source.text) > _MOST_CHARACTERS_IN_A_TOKEN * limit
        return limit + 1 if is_far_too_long else count(part_text([source]) + "\n\n")

    parts: list[Part] = []
    for fit, group in groupby(((source, size(source)) for source in sources), lambda pair: pair[1] <= limit):
        if fit:
            files, sizes = zip(*group, strict=True)
            parts += _grouped(files, sizes, limit)
        else:
            parts += [[piece] for source, _ in group for piece in _pieces(source, count, limit)]
    return parts


def _grouped(sources: Sequence[Source], sizes: Sequence[int], limit: int) -> Iterator[Part]:
    """Filling each part in turn would move every later cut when a file grows. So names, not sizes, say where to cut."""
    ends = [0, *accumulate(sizes)]
    # The files of one folder stay together longest.
    ranks = [(0, b"")] + [
        (_shared_folders(before.name, after.name), hashlib.sha256(ascii(after.name).encode()).digest())
        for before, after in pairwise(sources)
    ]
    pending = [(0, len(sources))]
    while pending:
        start, stop = pending.pop()
        if ends[stop] - ends[start] <= limit:
            yield list(sources[start:stop])
        else:
            cut = min(range(start + 1, stop), key=ranks.__getitem__)
            pending += (cut, stop), (start, cut)


def _shared_folders(one: str, other: str) -> int:
    pairs = zip(one.split("/")[:-1], other.split("/")[:-1], strict=False)
    return sum(accumulate((mine == theirs for mine, theirs in pairs), min))


def _pieces(source: Source, count: Count, limit: int) -> Iterator[Source]:
    """A piece that begins within a table gets its header."""
    text, start = source.text, 0
    tables = [(found.end(1), found.end(), found[1]) for found in _TABLE_ROWS.finditer(text)][::-1]
    if source.name.lower().endswith(TABLE_SUFFIXES):
        tables = [(len(header := text.partition("\n")[0] + "\n"), len(text), header)]
    while start < len(text):
        while tables and tables[-1][1] <= start:
            tables.pop()
        header = tables[-1][2] if tables and tables[-1][0] <= start else ""
        if header and count(header) > limit // 4:
            header = ""
        end = min(len(text), start + _MOST_CHARACTERS_IN_A_TOKEN * limit)
        while True:
            end = end if end == len(text) else _boundary(text, start, end)
            piece = Source(source.name, header + text[start:end].strip("\n").rstrip())
            if (tokens := count(part_text([piece]))) <= limit:
                break
            if end == start + 1:
                raise InvalidInput(f"A part of {limit:,} tokens has no room for {source.name}. Raise --part-tokens.")
            end = start + max((end - start) * limit // tokens, 1)
        if piece.text != header:
            yield piece
        start = end


def _boundary(text: str, start: int, end: int) -> int:
    """The last of the best kind, within the last two thirds."""
    for pattern in _BOUNDARIES:
        places = (found.end() for found in pattern.finditer(text, start + (end - start) // 3, end + 7))
        if place := max((place for place in places if place <= end), default=0):
            return place
    return end
