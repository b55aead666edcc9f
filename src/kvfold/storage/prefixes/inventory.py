"""Lists, verifies and prunes a prefix store. It needs no model."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from kvfold.errors import CacheFileError
from kvfold.storage.container import validating
from kvfold.storage.files import PARTIAL
from kvfold.storage.prefixes.locations import Item, Location
from kvfold.storage.prefixes.tree import NAME, cause_of, read_entry, read_manifest

_ABANDONED_SECONDS = 3600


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
            yield item.name, cause_of(error)


def prune(location: Location, max_bytes: int) -> list[Item]:
    """Removes the least recently used files until the rest fit, and what killed writers left. Returns those."""
    items, cutoff = location.items(), time.time() - _ABANDONED_SECONDS
    removed = [item for item in items if item.name.endswith(PARTIAL) and item.used < cutoff]
    files = [item for item in items if NAME.fullmatch(item.name)]
    excess = sum(item.nbytes for item in files) - max_bytes
    # Of files that were used together, the end of the sequence goes first: its start is of use without it.
    for item in sorted(files, key=lambda item: (item.used, -_position(item))):
        if excess <= 0 < max_bytes:
            break
        removed.append(item)
        excess -= item.nbytes
    location.remove([item.name for item in removed])
    return removed


def _position(item: Item) -> int:
    return int(item.name.rpartition("-")[2].partition(".")[0])
