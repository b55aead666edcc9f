"""The index of live prefixes: sequences kept in memory for later prompts to continue from."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from kvfold.cache.sequence import TOKEN_BYTES, UNKNOWN, Sequence, encode_ids, total_bytes, unpaged_parts
from kvfold.cache.sharing import Tokens, needs_state, shareable_prefix, shared_tokens

_MOST_ENTRIES = 1024  # a look-up compares the prompt with each


class _Entry(NamedTuple):
    sequence: Sequence
    is_boundary: bool
    unpaged: dict[int, int]


class LivePrefixes:
    """Only sequences under one `key` match each other, so it has to cover all but the tokens that decides them.

    Past `max_bytes`, the least recently used go. An owner that counts bytes itself calls `drop_oldest` instead.
    Each change is one operation on a dict, so threads can share the index and an interrupt leaves it whole.
    """

    def __init__(self, max_bytes: int | None = None) -> None:
        self.max_bytes = max_bytes
        self._entries: dict[tuple[Hashable, bytes], _Entry] = {}  # least recently used first

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        return total_bytes([entry.sequence for entry in self._entries.copy().values()])

    def unpaged_parts(self) -> dict[int, int]:
        parts: dict[int, int] = {}
        for entry in self._entries.copy().values():
            parts |= entry.unpaged
        return parts

    def find(self, key: Hashable, tokens: Tokens, shortest: int = 1, also: Iterable[Sequence] = ()) -> Sequence | None:
        """The longest prefix of `tokens` that may be continued, in the index or among `also`.

        `shortest` comes from `shortest_usable`.
        """
        start, found, source = encode_ids(tokens[:shortest]), None, None
        candidates = [x for x in (*self._under(key), *also) if x.ids.startswith(start)]
        # Of equal matches the shortest is best, since a crop loses the precise copy of the last tokens.
        matches = sorted(((_matched(x, tokens), x) for x in candidates), key=lambda x: (-x[0], x[1].length))
        for shared, whole in matches:
            if shared < shortest:
                break
            if (prefix := shareable_prefix(whole, shared)) and prefix.length >= shortest:
                found, source, shortest = prefix, whole, prefix.length + 1
        if source is not None and (entry := self._entries.pop((key, source.ids), None)):
            self._entries[key, source.ids] = entry
        return found

    def longest_match(self, key: Hashable, tokens: Tokens) -> int:
        """Where `tokens` leave every known sequence: a good place for a checkpoint, if `find` gave less."""
        return max((_matched(sequence, tokens) for sequence in self._under(key)), default=0)

    def add(self, key: Hashable, sequence: Sequence, is_boundary: bool = False) -> None:
        """The sequence has nothing pending. It replaces those that a crop of it gives, unless they are boundaries."""
        if not sequence.ids:
            return
        if sequence.recurrent:
            sequence = sequence._replace(recurrent=sequence.recurrent.alone())
        if former := self._entries.pop((key, sequence.ids), None):
            is_boundary |= former.is_boundary
        self._entries[key, sequence.ids] = _Entry(sequence, is_boundary, unpaged_parts([sequence]))
        if not needs_state(sequence.settings):
            for (other_key, ids), entry in self._entries.copy().items():
                is_shorter = len(ids) < len(sequence.ids) and other_key == key and sequence.ids.startswith(ids)
                if is_shorter and not entry.is_boundary and sequence.can_resume_at(len(ids) // TOKEN_BYTES):
                    self._entries.pop((key, ids), None)
        while len(self) > _MOST_ENTRIES or (self and self.max_bytes is not None and self.nbytes > self.max_bytes):
            self.drop_oldest()

    def drop_oldest(self) -> Sequence | None:
        """Its pages go with the last reference to what this returns."""
        entry = self._entries.pop(next(iter(self._entries.copy()), (None, b"")), None)
        return entry and entry.sequence

    def clear(self) -> None:
        self._entries = {}

    def _under(self, key: Hashable) -> list[Sequence]:
        return [entry.sequence for (other, _), entry in self._entries.copy().items() if other == key]


def _matched(sequence: Sequence, tokens: Tokens) -> int:
    shared = shared_tokens(sequence.token_ids, tokens)
    is_unknown = tokens[:shared] == UNKNOWN
    return int(is_unknown.argmax()) if is_unknown.any() else shared
