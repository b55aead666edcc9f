"""A radix tree of token sequences, whose nodes are files. It has no index to lock or to damage.

A block holds a run of tokens, and is named by a hash of all the tokens up to and including its first. A prompt
that leaves a block after n tokens therefore knows the name of the only block that can continue it. A state holds
what is valid at one length only, and lies in a folder named after the block in which that length falls.
"""

import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kvfold.cache.sharing import Tokens as Tokens
from kvfold.cache.sharing import shared_tokens
from kvfold.errors import CacheFileError
from kvfold.storage.container import Contents, header_end, parse, peek, require, serialise, validating
from kvfold.storage.prefixes.labels import add_label
from kvfold.storage.prefixes.locations import Location

NAME = re.compile(r"[0-9a-f]{32}-(?P<start>\d+)(\.block|/[0-9a-f]{32}-(?P<length>\d+)\.state)")
KIND = "prefix"
_FIRST_READ = 16 << 10
_READ_AHEAD = 2


class Step(NamedTuple):
    """A block, and the prompt's tokens that it holds."""

    stem: str
    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.stem}.block"


class Lost(Exception):
    """A file was damaged or has gone, so the look-up has to start again."""


def read_entry(location: Location, name: str) -> Contents:
    return _checked(name, location.read(name))


def read_manifest(location: Location, name: str) -> Any:
    """It is checked only if the file is small."""
    data = location.read(name, _FIRST_READ)
    if len(data) < _FIRST_READ:
        return _checked(name, data, with_tensors=False).manifest
    end = header_end(name, data)
    return peek(name, data if end <= len(data) else location.read(name, end))


def without_advice(error: CacheFileError) -> str:
    """Without its last sentence, which is advice for a file that the user saved."""
    return str(error).rpartition(". ")[0] + "."


class Branch:
    """One prompt's way through the tree of one `key`. `documents` name those that the prompt holds."""

    def __init__(self, location: Location, key: str, tokens: Tokens, documents: Sequence[str] = ()) -> None:
        self.steps: list[Step] = []
        self.written_bytes = 0
        self._location, self._key, self._tokens, self._documents = location, key, tokens, documents
        self._damaged: set[str] = set()
        self._used_states: set[str] = set()

    @property
    def length(self) -> int:
        return self.steps[-1].stop if self.steps else 0

    def follow(self) -> None:
        """Goes on for as long as stored blocks match."""
        with suppress(Lost):
            while (start := self.length) < len(self._tokens):
                step = Step(self._label(start + 1, start), start, start)
                with self._reading(step.name):
                    self.steps.append(step._replace(stop=self._match(step, read_manifest(self._location, step.name))))

    def shorten(self, length: int) -> None:
        self._tokens = self._tokens[:length]
        self.steps = [step._replace(stop=min(step.stop, length)) for step in self.steps if step.start < length]

    def state_lengths(self) -> Iterator[int]:
        """The lengths along the way that have a state, longest first."""
        for step in reversed(self.steps):
            names = {f"{step.stem}/{name}" for name in self._location.names_in(step.stem)} - self._damaged
            lengths = {int(found["length"]) for name in names if (found := NAME.fullmatch(name))}
            for length in sorted(lengths, reverse=True):
                if step.start < length <= step.stop and self._state_name(length) in names:
                    yield length

    def has_state(self, length: int) -> bool:
        folder, _, file = (name := self._state_name(length)).partition("/")
        if name in self._damaged or file not in self._location.names_in(folder):
            return False
        self._used_states.add(name)
        return True

    def read_blocks(self, length: int, take: Callable[[Contents, int, int], None]) -> None:
        """Calls `take(contents, start, stop)` for each block of the first `length` tokens, in order."""
        steps = [step for step in self.steps if step.start < length]
        # The next blocks are fetched and checked while this one is copied.
        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            reads = (pool.submit(read_entry, self._location, step.name) for step in steps)
            started = deque(islice(reads, _READ_AHEAD))
            for step in steps:
                with self._reading(step.name):
                    contents = started.popleft().result()
                    started.extend(islice(reads, 1))
                    if self._match(step, contents.manifest) < step.stop:
                        raise Lost  # it was dropped and written again, for another prompt
                    take(contents, step.start, min(step.stop, length))

    @contextmanager
    def state(self, length: int) -> Iterator[Contents]:
        with self._reading(name := self._state_name(length)):
            yield read_entry(self._location, name)
        self._used_states.add(name)

    def extend(self, make_block: Callable[[int], tuple[Contents, int]]) -> bool:
        """Stores the rest of the tokens, and says whether there were any. `make_block(start)` also gives its stop."""
        has_written = False
        self._name_documents(self.steps)
        while (start := self.length) < len(self._tokens):
            contents, stop = make_block(start)
            count = len(self.steps)
            step = Step(self._label(start + 1, start), start, stop)
            parent = self.steps[-1].name if self.steps else None
            contents.manifest |= {"parent": parent, "tokens": self._tokens[start:stop].tolist()}
            if self._create(step.name, contents):
                self.steps.append(step)
                has_written = True
            else:
                self.follow()
                if self.length == start:
                    raise OSError(f"{step.name} can be neither read nor replaced")
            self._name_documents(self.steps[count:])
        return has_written

    def add_state(self, length: int, contents: Contents) -> None:
        self._create(name := self._state_name(length), contents)
        self._used_states.add(name)

    def touch(self) -> None:
        """From the leaf to the root, so that no block is older than one that needs it."""
        self._location.touch([*self._used_states, *(step.name for step in reversed(self.steps))])

    def _name_documents(self, steps: list[Step]) -> None:
        for step in steps if self._documents else ():
            self.written_bytes += add_label(self._location, step.stem, step.stop, self._documents)

    def _create(self, name: str, contents: Contents) -> bool:
        contents.manifest["name"] = name
        try:
            self._location.create(name, pieces := serialise(KIND, contents))
        except FileExistsError:
            return False
        self.written_bytes += sum(piece.nbytes for piece in pieces)
        self._damaged.discard(name)
        return True

    def _match(self, step: Step, manifest: Any) -> int:
        shared = shared_tokens(np.array(manifest["tokens"], np.int64).reshape(-1), self._tokens[step.start :])
        require(shared, "it holds other tokens")
        return step.start + shared

    def _state_name(self, length: int) -> str:
        step = next(step for step in self.steps if length <= step.stop)
        return f"{step.stem}/{self._label(length, length)}.state"

    def _label(self, tokens: int, number: int) -> str:
        return f"{xxhash.xxh3_128_hexdigest(self._key.encode() + self._tokens[:tokens].tobytes())}-{number}"

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        if name in self._damaged:
            raise Lost
        try:
            with validating(name):
                yield
        except FileNotFoundError as error:
            raise Lost from error
        except CacheFileError as error:
            self._damaged.add(name)
            with suppress(OSError):
                self._location.remove([name])
            warnings.warn(
                f"A damaged entry of the store {self._location} is computed again. {without_advice(error)}",
                stacklevel=1,
            )
            raise Lost from error


def _checked(name: str, data: memoryview, with_tensors: bool = True) -> Contents:
    contents = parse(name, KIND, data, with_tensors)
    if contents.manifest.get("name") != name:
        raise CacheFileError(f"{name} holds another entry. Remove it.")
    return contents
