"""Removes what a store holds of one document, and leaves what the others need."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from kvfold.errors import CacheFileError, InvalidInput
from kvfold.storage.container import serialise, validating
from kvfold.storage.prefixes.inventory import Block, position, read_blocks, stored_files
from kvfold.storage.prefixes.labels import Label, read_labels, stem_of
from kvfold.storage.prefixes.locations import Location
from kvfold.storage.prefixes.tree import KIND, read_entry
from kvfold.terminal import one_line


class Removal(NamedTuple):
    documents: list[str]
    nbytes: int
    shared_tokens: int  # how far its text stays, as the start of other prefixes


def remove_document(location: Location, name: str) -> Removal:
    """A prefix that holds the document among others goes too."""
    items = stored_files(location)
    labels, blocks = read_labels(location, items), read_blocks(location, items)
    every = [label for some in labels.values() for label in some]
    asked = {document for stem in blocks for label in labels[stem] for document in label.documents}
    documents = _meant(name, {document for label in every for document in label.documents}, asked)
    own = {label for label in every if documents.intersection(label.documents)}
    needed = _needed(blocks, labels, own)

    gone = {label.item for label in own}
    for item in items:
        stem = stem_of(item.name)
        if not own.intersection(labels[stem]):
            continue
        if stem in blocks:
            is_needed = position(item) <= needed[stem] and needed[stem] > blocks[stem].start
        else:
            is_needed = not own.issuperset(labels[stem])
        if not is_needed:
            gone.add(item)
    freed = sum(item.nbytes for item in gone)
    for stem, block in blocks.items():
        if block.start < needed[stem] < block.stop:
            freed += block.item.nbytes - _cut(location, blocks, block, needed[stem])
    # Labels go last, so that a removal that was interrupted can be repeated.
    location.remove(sorted((item.name for item in gone), key=lambda name: name.endswith(".label")))
    stays = (
        min(needed[stem], label.stop)
        for stem, block in blocks.items()
        for label in own.intersection(labels[stem])
        if needed[stem] > block.start
    )
    return Removal(sorted(documents), freed, max(stays, default=0))


def _meant(name: str, known: Collection[str], asked: Collection[str]) -> set[str]:
    """The document, the folders that were read with it inside, and the files that were read only as its parts."""
    path = os.path.realpath(os.path.expanduser(name))
    named = {x for x in known if name in (x, one_line(x)) or x in (path, os.path.abspath(name))}
    around = sorted(x for x in known if PurePath(path).is_relative_to(x))
    if not named and around and os.path.exists(path):
        named = {path}
    if not named and len(named := {x for x in known if os.path.basename(x) == name}) > 1:
        raise InvalidInput(
            f"Several documents are called {one_line(name)}. Give the path that kvfold store list shows."
        )
    if not named and around:  # mistyped, or deleted since it was read
        folder = one_line(around[-1])
        raise InvalidInput(f"{one_line(name)} does not exist. If it was in {folder} when that was read, remove that.")
    if not named:
        raise InvalidInput(
            f"The store holds nothing of {one_line(name)} by that name. Give one that kvfold store list shows, or the "
            "whole path of a file that was read with its folder."
        )
    folders = {x for x in known for y in named if PurePath(y).is_relative_to(x)}
    return named | folders | {x for x in known for y in named if x not in asked and PurePath(x).is_relative_to(y)}


def _needed(blocks: dict[str, Block], labels: dict[str, list[Label]], own: set[Label]) -> dict[str, int]:
    """For each block, the token up to which others use it. What no label covers was stored by someone else."""
    needed = dict.fromkeys(blocks, 0)
    for stem, block in reversed(blocks.items()):
        stops = [label.stop for label in labels[stem] if label not in own]
        if all(label.stop < block.stop for label in labels[stem]):
            stops.append(block.stop)
        needed[stem] = min(max([needed[stem], *stops]), block.stop)
        if needed[stem] > block.start and block.parent in needed:
            needed[block.parent] = max(needed[block.parent], block.start)
    return needed


def _cut(location: Location, blocks: dict[str, Block], block: Block, stop: int) -> int:
    """Keeps a block's tokens before `stop`, and returns its size. One that cannot be cut goes, to be computed again."""
    from kvfold.storage.prefixes.blocks import cut_block

    chain, name, pieces = [block], block.item.name, []
    while (parent := chain[-1].parent) in blocks and blocks[parent].start < chain[-1].start:
        chain.append(blocks[parent])
    with suppress(FileNotFoundError, CacheFileError), validating(name):
        contents = read_entry(location, name)
        cut_block(contents, read_entry(location, chain[-1].item.name), block.start, stop)
        pieces = serialise(KIND, contents)
    location.remove([name])
    if pieces:
        with suppress(FileExistsError):
            location.create(name, pieces)
        location.touch([each.item.name for each in chain])
    return sum(piece.nbytes for piece in pieces)
