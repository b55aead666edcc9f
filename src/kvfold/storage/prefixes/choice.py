"""The prefix store that the command line uses."""

import os
from typing import NamedTuple

from platformdirs import user_cache_dir

from kvfold.errors import InvalidInput
from kvfold.sizes import parse_size
from kvfold.storage.prefixes.locations import open_location
from kvfold.storage.prefixes.memos import Memos

DEFAULT_LIMIT = "5GB"


class StoreChoice(NamedTuple):
    location: str
    max_bytes: int | None

    def memos(self) -> Memos:
        return Memos(open_location(self.location), self.max_bytes)


def choose_store(location: str | None, limit: str | None = None) -> StoreChoice:
    """A store that is named has no limit unless one is given, because others may be using it."""
    if location is None:
        location = os.environ.get("KVFOLD_STORE") or None
    if limit is None:
        limit = os.environ.get("KVFOLD_STORE_LIMIT") or (DEFAULT_LIMIT if location is None else None)
    location = user_cache_dir("kvfold", appauthor=False) if location is None else location
    return StoreChoice(location, None if limit is None else parse_size(limit, "KVFOLD_STORE_LIMIT"))


def store_unless_declined(location: str | None, declined: bool) -> StoreChoice | None:
    if declined and location is not None:
        raise InvalidInput("--store and --no-store contradict each other. Give one of them.")
    return None if declined else choose_store(location)
