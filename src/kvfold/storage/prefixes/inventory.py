"""Lists, verifies and prunes a prefix store, and keeps it within a limit. It needs no model."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from kvfold.errors import CacheFileError
from kvfold.storage.container import validating
from kvfold.storage.files import PARTIAL
from kvfold.storage.prefixes.locations import Item, Location
from kvfold.storage.prefixes.memos import MEMO_NAME
from kvfold.storage.prefixes.tree import NAME, read_entry, read_manifest, without_advice

_ABANDONED_SECONDS = 3600

_TALLIES = "tallies"
_TALLY = re.compile(rf"{_TALLIES}/(?P<kind>listed|added)-(?P<bytes>\d+)-(?P<time>\d+)-[0-9a-f]+")
_TALLIES_BEFORE_MERGING = 16
_TRUSTED_SECONDS = 3600
_FILES_CHEAP_TO_LIST = 200  # a store of no more is listed at each write, and pruned to just its limit


class Prefix(NamedTuple):
    """A stored sequence that no other continues."""

    tokens: int
    nbytes: int  # what it shares with another counts in both
    used: float
    model: str
    setting: str


def stored_files(location: Location) -> list[Item]:
    return [item for item in location.items() if NAME.fullmatch(item.name)]


def prefixes(location: Location, files: list[Item]) -> list[Prefix]:
    """The most recently used first. Those with a missing or unreadable block are left out."""
    sizes: Counter[str] = Counter()
    for item in files:
        sizes[item.name.partition("/")[0].removesuffix(".block") + ".block"] += item.nbytes
    chains: dict[str, Prefix] = {}
    continued = set()
    for item in sorted((item for item in files if item.name.endswith(".block")), key=_position):
        with suppress(FileNotFoundError, CacheFileError), validating(item.name):
            manifest = read_manifest(location, item.name)
            parent, tokens = manifest["parent"], _position(item) + len(manifest["tokens"])
            nbytes = sizes[item.name] + (0 if parent is None else chains[parent].nbytes)
            chains[item.name] = Prefix(tokens, nbytes, item.used, str(manifest["model"]), str(manifest["setting"]))
            if parent is not None and chains[parent].tokens == _position(item):
                continued.add(parent)
    return sorted((prefix for name, prefix in chains.items() if name not in continued), key=lambda x: -x.used)


def damaged_files(location: Location, files: list[Item]) -> Iterator[tuple[str, str]]:
    """Each name, and what is wrong."""
    for item in files:
        try:
            read_entry(location, item.name)
        except FileNotFoundError:
            continue  # another process has pruned it
        except CacheFileError as error:
            yield item.name, without_advice(error)


def prune(location: Location, max_bytes: int) -> list[Item]:
    """Removes the least recently used files until the rest fit, and what killed writers left. Returns those."""
    items = location.items()
    removed = _surplus(items, max_bytes)
    tallies = [item for item in items if _TALLY.fullmatch(item.name)]  # the next writer counts again
    location.remove([item.name for item in removed + tallies])
    return removed


class SizeLimit:
    """Keeps a store within `max_bytes`, at a cost for each write that does not grow with the store.

    Writers tally what they add in the names of empty files, so that no lock is needed and no process has to stay alive.
    One lists the store only when the tallies pass the limit, and then frees a tenth of it. A race can make a tally
    count twice, which only brings that listing forward. An hourly listing sees writers that keep no tally.
    """

    def __init__(self, location: Location, max_bytes: int) -> None:
        self.max_bytes, self._location = max_bytes, location

    def record(self, written: int, in_use: int) -> None:
        """Call it after writing `written` bytes of a prefix that takes `in_use` in all."""
        names = (f"{_TALLIES}/{name}" for name in self._location.names_in(_TALLIES))
        tallies = [found for name in names if (found := _TALLY.fullmatch(name))]
        additions = [found for found in tallies if found["kind"] == "added"]
        listings = [
            x for x in tallies if x["kind"] == "listed" and abs(time.time() - int(x["time"])) < _TRUSTED_SECONDS
        ]
        added = written + sum(int(found["bytes"]) for found in additions)
        if not listings or max(int(found["bytes"]) for found in listings) + added > self.max_bytes:
            self._list_and_prune(in_use)
            spent = tallies
        else:
            spent = additions if len(additions) >= _TALLIES_BEFORE_MERGING else []
            self._tally("added", added if spent else written)
        self._location.remove([found[0] for found in spent])

    def _list_and_prune(self, in_use: int) -> None:
        items = self._location.items()
        total, is_large = sum(item.nbytes for item in _prunable(items)), len(items) > _FILES_CHEAP_TO_LIST
        leaves_room = is_large and total > self.max_bytes and in_use < self.max_bytes * 0.8
        removed = _surplus(items, self.max_bytes - self.max_bytes // 10 if leaves_room else self.max_bytes)
        self._location.remove([item.name for item in removed])
        if is_large:
            self._tally("listed", total - sum(item.nbytes for item in _prunable(removed)))

    def _tally(self, kind: str, nbytes: int) -> None:
        with suppress(FileExistsError):  # a request that was sent twice
            self._location.create(f"{_TALLIES}/{kind}-{nbytes}-{int(time.time())}-{secrets.token_hex(8)}", [])


def _prunable(items: list[Item]) -> list[Item]:
    return [item for item in items if NAME.fullmatch(item.name) or MEMO_NAME.fullmatch(item.name)]


def _surplus(items: list[Item], max_bytes: int) -> list[Item]:
    cutoff, files = time.time() - _ABANDONED_SECONDS, _prunable(items)
    surplus = [item for item in items if item.name.endswith(PARTIAL) and item.used < cutoff]
    excess = sum(item.nbytes for item in files) - max_bytes
    # Of files that were used together, the end of the sequence goes first: its start is of use without it.
    for item in sorted(files, key=lambda item: (item.used, -_position(item))):
        if excess <= 0 < max_bytes:
            break
        surplus.append(item)
        excess -= item.nbytes
    return surplus


def _position(item: Item) -> int:
    return int(item.name.rpartition("-")[2].partition(".")[0])
