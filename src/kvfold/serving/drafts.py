"""Guesses an answer's next tokens from its own context: they are those that followed its last tokens before."""

from array import array
from bisect import bisect_right

from kvfold.cache.sequence import TOKEN_BYTES

STEP_TOKENS = 16  # up to here, the kernels give each token the same result as in a step of its own
MOST_DRAFTS = 7
_MOST_ROWS = 7  # with more, a step is bound by arithmetic, and a draft costs as much as a real token

# Matches are told apart by length. For each class: its shortest, and how often it is thought to be right at first.
_LENGTHS, _FIRST_CHANCES = (2, 3, 4, 6, 10), (0.2, 0.3, 0.45, 0.6, 0.85)
_LONGEST_MATCH = 32
_LEARNING_RATE = 0.15


def least_chance(rows: int) -> float:
    """That a draft needs in a step of so many rows, to be worth the time that it takes from all of them."""
    return rows / (rows + 2) if rows <= _MOST_ROWS else 1.0


class Drafter:
    """For one answer. It learns how often its guesses are right, also from those that it did not dare to offer."""

    def __init__(self) -> None:
        self._chances = list(_FIRST_CHANCES)
        self._guess: list[int] = []
        self._guessed_at = self._source = self._matched = 0  # in tokens

    def guess(self, ids: bytes, most: int, least_chance: float) -> list[int]:
        """Up to `most` tokens to follow `ids`, for as long as all of them are so likely to be right."""
        self._learn(ids)
        self._guessed_at, self._guess = len(ids) // TOKEN_BYTES, []
        self._source, self._matched = _longest_match(ids, self._source, self._matched)
        if not self._matched:
            return []
        following = array("i", ids[self._source * TOKEN_BYTES :][: MOST_DRAFTS * TOKEN_BYTES]).tolist()
        self._guess, chance = (following * MOST_DRAFTS)[:MOST_DRAFTS], 1.0  # a match near the end is a loop
        for count, token in enumerate(self._guess):
            chance *= self._chances[_class_of(self._matched + count)]
            if count >= most or chance < least_chance or token < 0:  # such an id stands for a part of an image
                return self._guess[:count]
        return self._guess

    def _learn(self, ids: bytes) -> None:
        """Also moves the match on, if it still holds."""
        new = array("i", ids[self._guessed_at * TOKEN_BYTES :][: (MOST_DRAFTS + 1) * TOKEN_BYTES])
        for count, (guessed, token) in enumerate(zip(self._guess, new, strict=False)):
            kind = _class_of(self._matched + count)
            self._chances[kind] += _LEARNING_RATE * ((guessed == token) - self._chances[kind])
            if guessed != token:
                break
        self._source, self._matched = self._source + len(new), min(self._matched + len(new), _LONGEST_MATCH)
        end = self._source * TOKEN_BYTES
        if not (self._guess and end < len(ids) and ids.endswith(ids[end - self._matched * TOKEN_BYTES : end])):
            self._matched = 0


def _class_of(matched: int) -> int:
    return bisect_right(_LENGTHS, matched) - 1


def _longest_match(ids: bytes, source: int, matched: int) -> tuple[int, int]:
    """Where the latest of the longest earlier copies of the last tokens ends, and its length; or the match given."""
    stop = len(ids) - TOKEN_BYTES
    while (size := max(matched + 1, _LENGTHS[0]) * TOKEN_BYTES) <= min(_LONGEST_MATCH * TOKEN_BYTES, stop):
        if (start := ids.rfind(ids[-size:], 0, stop)) < 0:
            break
        if start % TOKEN_BYTES:
            stop = start + size - 1
        else:
            stop, source, matched = start + size, (start + size) // TOKEN_BYTES, size // TOKEN_BYTES
    return source, matched
