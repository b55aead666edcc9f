"""Lists, verifies and prunes a prefix store, and keeps it within a limit. It needs no model."""

import re
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from kvfold.errors import CacheFileError
from kvfold.storage.container import validating
from kvfold.storage.files import PARTIAL
from kvfold.storage.prefixes.labels import LABEL_NAME, read_labels, stem_of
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
    documents: list[str]


class Document(NamedTuple):
    name: str
    nbytes: int  # of its prefixes and its converted text; what it shares with another counts in both
    used: float


class Block(NamedTuple):
    item: Item
    parent: str | None  # its stem
    start: int
    stop: int
    model: str
    setting: str


def stored_files(location: Location) -> list[Item]:
    return _prunable(location.items())


def read_blocks(location: Location, files: list[Item]) -> dict[str, Block]:
    """The readable ones by their stems, each after its parent."""
    blocks = {}
    for item in sorted((item for item in files if item.name.endswith(".block")), key=position):
        with suppress(FileNotFoundError, CacheFileError), validating(item.name):
            manifest, start = read_manifest(location, item.name), position(item)
            parent, stop = manifest["parent"] and stem_of(manifest["parent"]), start + len(manifest["tokens"])
            origin = str(manifest["model"]), str(manifest["setting"])
            blocks[stem_of(item.name)] = Block(item, parent, start, stop, *origin)
    return blocks


def prefixes(location: Location, files: list[Item]) -> list[Prefix]:
    """The most recently used first. Those with a missing or unreadable block are left out."""
    sizes, labels, chains, continued = _sizes(files), read_labels(location, files), dict[str, Prefix](), set()
    for stem, block in read_blocks(location, files).items():
        if (parent := chains.get(block.parent or "")) is None and block.parent is not None:
            continue
        nbytes = sizes[stem] + (parent.nbytes if parent else 0)
        names = list(dict.fromkeys(x for label in labels[stem] if label.stop == block.stop for x in label.documents))
        chains[stem] = Prefix(block.stop, nbytes, block.item.used, block.model, block.setting, names)
        if parent and parent.tokens == block.start:
            continued.add(block.parent)
    return sorted((prefix for stem, prefix in chains.items() if stem not in continued), key=lambda x: -x.used)


def documents(location: Location, files: list[Item]) -> list[Document]:
    """The most recently used first."""
    sizes, labels, found = _sizes(files), read_labels(location, files), dict[str, Document]()
    for item in (item for item in files if "/" not in item.name):
        stem = stem_of(item.name)
        for name in {name for label in labels[stem] for name in label.documents}:
            _, nbytes, used = found.get(name, Document(name, 0, 0))
            found[name] = Document(name, nbytes + sizes[stem], max(used, item.used))
    return sorted(found.values(), key=lambda x: (-x.used, x.name))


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


def position(item: Item) -> int:
    """Where a block starts, or the length of a state."""
    return int(item.name.rpartition("-")[2].partition(".")[0])


def _sizes(files: list[Item]) -> Counter[str]:
    sizes = Counter[str]()
    for item in files:
        sizes[stem_of(item.name)] += item.nbytes
    return sizes


def _prunable(items: list[Item]) -> list[Item]:
    return [item for item in items if any(kind.fullmatch(item.name) for kind in (NAME, MEMO_NAME, LABEL_NAME))]


def _surplus(items: list[Item], max_bytes: int) -> list[Item]:
    cutoff, files = time.time() - _ABANDONED_SECONDS, _prunable(items)
    surplus = [item for item in items if item.name.endswith(PARTIAL) and item.used < cutoff]
    excess = sum(item.nbytes for item in files) - max_bytes
    entries, labels = list[Item](), defaultdict[str, list[Item]](list)
    for item in files:
        (labels[stem_of(item.name)] if item.name.endswith(".label") else entries).append(item)
    # Of files that were used together, the end of the sequence goes first: its start is of use without it.
    entries.sort(key=lambda item: (item.used, -position(item)))
    groups = [[item, *(() if "/" in item.name else labels.pop(stem_of(item.name), ()))] for item in entries]
    for group in [*labels.values(), *groups]:  # the labels that are left have lost their entries
        if excess <= 0 < max_bytes:
            break
        surplus += group
        excess -= sum(item.nbytes for item in group)
    return surplus
