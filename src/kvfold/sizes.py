"""Counts of bytes, as people write and read them."""

import re

from kvfold.errors import InvalidInput

_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    if not (found := _SIZE.fullmatch(text.strip())):
        raise InvalidInput(f"{text!r} is not a size. Give bytes, or a size such as 500MB or 2GiB.")
    number, unit, is_binary = found.groups("")
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(unit.lower() or " "))


def readable_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
