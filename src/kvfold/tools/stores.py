"""The prefix store that the command line uses."""

import os
import re
from typing import TYPE_CHECKING, NamedTuple

from platformdirs import user_cache_dir

from kvfold.errors import InvalidInput

if TYPE_CHECKING:
    from kvfold.hf.reuse.store import PrefixStore

DEFAULT_LIMIT = "5GB"
_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


class StoreChoice(NamedTuple):
    location: str
    max_bytes: int | None


def choose_store(location: str | None, limit: str | None = None) -> StoreChoice:
    """A store that is named has no limit unless one is given, because others may be using it."""
    if location is None:
        location = os.environ.get("KVFOLD_STORE") or None
    if limit is None:
        limit = os.environ.get("KVFOLD_STORE_LIMIT") or (DEFAULT_LIMIT if location is None else None)
    location = user_cache_dir("kvfold", appauthor=False) if location is None else location
    return StoreChoice(location, None if limit is None else parse_size(limit))


def open_store(location: str | None, limit: str | None = None) -> "PrefixStore":
    from kvfold.hf.reuse.store import PrefixStore

    return PrefixStore(*choose_store(location, limit))


def parse_size(text: str) -> int:
    if not (found := _SIZE.fullmatch(text.strip())):
        raise InvalidInput(f"Cannot read the size {text!r}. Give bytes, or a size such as 500MB or 2GiB.")
    number, unit, is_binary = found.groups("")
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(unit.lower() or " "))
