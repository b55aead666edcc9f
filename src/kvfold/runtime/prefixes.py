"""The one prefix cache, over memory and the store, which serves generate(), `PrefixStore` and the engine."""

from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from kvfold.cache.sequence import TOKEN_BYTES, UNKNOWN, Sequence, encode_ids, total_bytes, unpaged_parts
from kvfold.cache.settings import Settings
from kvfold.cache.sharing import Tokens, can_extend, needs_state, shareable_prefix, shared_tokens
from kvfold.formats import PAGE_TOKENS
from kvfold.runtime.checkpoints import checkpoint_count, checkpoints, documents, thinned
from kvfold.runtime.prefix_files import PrefixFiles
from kvfold.storage.cache_file import Devices
from kvfold.storage.prefixes.entries import load_prefix
from kvfold.storage.prefixes.tree import Branch

_MOST_ENTRIES = 1024  # a look-up compares the prompt with each


class Key(NamedTuple):
    """All but the tokens that decides a sequence. Only those under one key match each other."""

    memory: Hashable
    stored: tuple[str, ...] = ()  # the first is written, and the others are earlier releases'; none keeps it in memory


class Match(NamedTuple):
    sequence: Sequence | None = None  # the longest prefix that the prompt may go on from
    known: int = 0  # where the prompt leaves all earlier ones
    branch: Branch | None = None  # its way through the store, if that was reached

    @property
    def length(self) -> int:
        return self.sequence.length if self.sequence else 0


class Origin(NamedTuple):
    """What the cache has to know of the model."""

    settings: Settings
    name: str
    devices: Devices
    end_tokens: Collection[int]


class _Entry(NamedTuple):
    sequence: Sequence
    is_stop: bool
    unpaged: dict[int, int]


class PrefixCache:
    """A caller finds a `match`, may `load` a longer one, reads on, and gives `keep` and `save` what it has at `stops`.

    The owner counts bytes, and calls `drop_oldest`. Each change is one operation on a dict, so threads can share the
    cache and an interrupt leaves it whole.
    """

    def __init__(self, origin: Origin, files: PrefixFiles | None = None, max_bytes: int | None = None) -> None:
        self.settings, self.files, self._origin = origin.settings, files, origin
        self._checkpoints = checkpoint_count(self.settings, max_bytes)
        self._entries: dict[tuple[Hashable, bytes], _Entry] = {}  # least recently used first
        self._edition = object()  # a new one follows each change
        self._unpaged: tuple[object, dict[int, int], int] | None = None

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        return total_bytes([entry.sequence for entry in self._entries.copy().values()])

    def unpaged_bytes(self, also: Iterable[Sequence] = ()) -> int:
        """Of what is kept and of `also`, outside the pools."""
        if (counted := self._unpaged) is None or counted[0] is not self._edition:
            edition, parts = self._edition, dict[int, int]()
            for entry in self._entries.copy().values():
                parts |= entry.unpaged
            counted = self._unpaged = edition, parts, sum(parts.values())
        others = [size for part, size in unpaged_parts(also).items() if part not in counted[1]]
        return counted[2] + sum(others)

    def match(self, key: Key, tokens: Tokens, shortest: int = 1, also: Iterable[Sequence] = ()) -> Match:
        """In memory, or among `also`. `shortest` comes from `shortest_usable`."""
        start, found, source = encode_ids(tokens[:1]), None, None
        candidates = [x for x in (*self._under(key), *also) if x.ids.startswith(start)]
        # Of equal matches the shortest is best, since a crop loses the precise copy of the last tokens.
        matches = sorted(((_matched(x, tokens), x) for x in candidates), key=lambda x: (-x[0], x[1].length))
        for shared, whole in matches:
            if shared < shortest:
                break
            if (prefix := shareable_prefix(whole, shared)) and prefix.length >= shortest:
                found, source, shortest = prefix, whole, prefix.length + 1
        if source is not None and (entry := self._entries.pop((key.memory, source.ids), None)):
            self._entries[key.memory, source.ids], self._edition = entry, object()
        return Match(found, matches[0][0] if matches else 0)

    def may_load(self, key: Key, tokens: Tokens, shortest: int, match: Match) -> bool:
        return (
            self.files is not None and bool(key.stored) and self._worth_loading(shortest, match.length) <= len(tokens)
        )

    def load(self, key: Key, tokens: Tokens, shortest: int, reused: int) -> Match:
        """What the store has, if it is worth more than `reused` tokens. It raises `OutOfPages` if there is no room."""
        if (files := self.files) is None or not key.stored:
            return Match()
        branches, found = [files.branch(name, tokens) for name in key.stored], None
        with files.or_warn("read"):
            for branch in branches:
                least = self._worth_loading(shortest, found.length if found else reused)
                found = load_prefix(branch, tokens, self.settings, self._origin.devices, least) or found
            return Match(found, branches[0].length, branches[0])
        return Match(found)

    def stops(self, tokens: Tokens, boundaries: Collection[int], shortest: int, match: Match) -> set[int]:
        """Where the reading of `tokens` should stop. Under a policy these are the ends of documents, and else
        checkpoints. With no `boundaries`, they are found in the tokens."""
        settings, length = self.settings, len(tokens)
        if settings.compressed:
            if not can_extend(settings):
                return {max(boundaries, default=length)}
            # What two prompts share is a document. Compressed on its own, it serves every later question.
            return documents(boundaries or [match.known * (match.known >= shortest), length], match.length)
        if not needs_state(settings):  # any prefix can be cut out later
            return set()
        messages = boundaries or (np.flatnonzero(np.isin(tokens, list(self._origin.end_tokens))) + 1).tolist()
        return checkpoints(length, messages, match.length, match.known, shortest, self._checkpoints)

    def keep(self, key: Key, sequence: Sequence, is_stop: bool = False) -> Sequence | None:
        """Offers it to later prompts, if the rules let them use it, and returns it as it is kept.

        It replaces those that a crop of it gives, unless they were stops.
        """
        settings, name = self.settings, (key.memory, sequence.ids)
        if not sequence.ids or sequence.pending or not (is_stop or can_extend(settings)):
            return None
        if sequence.recurrent:
            sequence = sequence._replace(recurrent=sequence.recurrent.alone())
        if former := self._entries.pop(name, None):
            is_stop |= former.is_stop
        self._entries[name] = _Entry(sequence, is_stop, unpaged_parts([sequence]))
        shorter = {
            len(ids) // TOKEN_BYTES: entry
            for (other, ids), entry in self._entries.copy().items()
            if other == key.memory and len(ids) < len(sequence.ids) and sequence.ids.startswith(ids)
        }
        if not needs_state(settings):
            needless = {x for x, entry in shorter.items() if not entry.is_stop and sequence.can_resume_at(x)}
        else:
            needless = shorter.keys() - thinned([*shorter, sequence.length], self._checkpoints)
        for length in needless:
            self._entries.pop((key.memory, shorter[length].sequence.ids), None)
        self._edition = object()
        while len(self) > _MOST_ENTRIES:
            self.drop_oldest()
        return sequence

    def save(
        self,
        key: Key,
        sequence: Sequence,
        earlier: Iterable[Sequence] = (),
        names: Collection[str] = (),
        branch: Branch | None = None,
    ) -> None:
        """Writes it to the store, with its `earlier` stops and the `names` of its documents."""
        if self.files is None or not key.stored:
            return
        marks = [x.mark for x in sequence.recurrent.regular if x.mark < sequence.length] if sequence.recurrent else []
        points = [*earlier, *filter(None, (shareable_prefix(sequence, mark) for mark in marks))]
        branch = branch or self.files.branch(key.stored[0], sequence.token_ids, names)
        branch.shorten(sequence.length)
        self.files.write(branch, self._origin.name, sequence, points)

    def drop_oldest(self) -> Sequence | None:
        """Its pages go with the last reference to what this returns."""
        entry = self._entries.pop(next(iter(self._entries.copy()), (None, b"")), None)
        self._edition = object()
        return entry and entry.sequence

    def clear(self) -> None:
        self._entries, self._edition = {}, object()

    def _worth_loading(self, shortest: int, reused: int) -> int:
        """Sharing the pages that are in memory is worth computing a few tokens."""
        return max(shortest, reused + (1 if self.settings.compressed else PAGE_TOKENS) if reused else 1)

    def _under(self, key: Key) -> list[Sequence]:
        return [entry.sequence for (other, _), entry in self._entries.copy().items() if other == key.memory]


def _matched(sequence: Sequence, tokens: Tokens) -> int:
    shared = shared_tokens(sequence.token_ids, tokens)
    is_unknown = tokens[:shared] == UNKNOWN
    return int(is_unknown.argmax()) if is_unknown.any() else shared
