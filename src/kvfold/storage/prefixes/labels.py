"""Says which documents a block or a memo serves, in small files that live and die with it.

A label lies in the folder that is named after its entry. Its name ends with the token up to which the documents use
the block, and it holds their names as JSON. Since labels are only ever added, writers need no lock.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import xxhash

from kvfold.storage.prefixes.locations import Item, Location

LABEL_NAME = re.compile(r"[0-9a-f]{32}-\d+/(?P<digest>[0-9a-f]{32})-(?P<stop>\d+)\.label")


class Label(NamedTuple):
    item: Item
    documents: tuple[str, ...]
    stop: int


def stem_of(name: str) -> str:
    """What a block or a memo has in common with the states and labels in its folder."""
    return name.partition("/")[0].partition(".")[0]


def add_label(location: Location, stem: str, stop: int, documents: Sequence[str]) -> int:
    """Returns the bytes that were written."""
    content = json.dumps(list(documents)).encode()
    name = f"{xxhash.xxh3_128_hexdigest(content)}-{stop}.label"
    if name not in location.names_in(stem):
        with suppress(FileExistsError):
            location.create(f"{stem}/{name}", [memoryview(content)])
            return len(content)
    return 0


def read_labels(location: Location, items: Iterable[Item]) -> defaultdict[str, list[Label]]:
    """By their entries' stems. A damaged one is left out."""
    labels, known = defaultdict[str, list[Label]](list), dict[str, tuple[str, ...]]()
    for item in items:
        if not (found := LABEL_NAME.fullmatch(item.name)):
            continue
        if (digest := found["digest"]) not in known:
            with suppress(FileNotFoundError, ValueError, TypeError):
                if xxhash.xxh3_128_hexdigest(content := bytes(location.read(item.name))) == digest:
                    known[digest] = tuple(map(str, json.loads(content)))
        if digest in known:
            labels[stem_of(item.name)].append(Label(item, known[digest], int(found["stop"])))
    return labels
