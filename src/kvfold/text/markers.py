"""Tokenises text so that what it spells stays text.

A marker is a token that gives a prompt its structure, such as the start of a turn or of a tool call. A tokenizer finds
markers wherever they are spelled, so a document could forge a turn with one.
"""

import re
import secrets
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from kvfold.errors import InvalidInput

# Added tokens that are not flagged special are markers if they look like one: <|user|>, <tool_call>, <think>, [INST].
# The rest are words, runs of spaces or HTML tags, which the model expects in ordinary text.
_MARKER_SHAPE = re.compile(r"<.*([|\uff5c_:]|(?i:think|tool|turn|user|human|assistant|system)).*>|\[/?[A-Z_]+\]")


class Markers:
    """Those of one tokenizer. Get it from `markers_of`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._added = weakref.proxy(tokenizer), dict(tokenizer.added_tokens_decoder)
        self.basis = _basis(tokenizer)
        declared, template = getattr(tokenizer, "chat_control_tokens", None) or (), str(tokenizer.chat_template)
        self.ids: dict[str, int] = {
            token.content: number
            for number, token in self._added.items()
            if token.special
            or token.content in declared
            or _MARKER_SHAPE.fullmatch(token.content.strip())
            or (re.search(r"[^\w\s]", token.content) and token.content in template)
        }
        # The unknown token also stands for characters that the vocabulary lacks.
        self._certain = set(self.ids.values()) - (
            {tokenizer.unk_token_id} - {tokenizer.eos_token_id, tokenizer.bos_token_id}
        )
        # Digits pass through every filter of a template, and through every normaliser.
        self._guard, self._alias = (str(10**17 + secrets.randbelow(9 * 10**17)) for _ in range(2))
        self._spelled = re.compile(_any_of(self.ids))
        self._genuine = re.compile(f"{_any_of(self.ids)}(?!{self._guard})")  # a marker may be one character
        others = _any_of(name for name in self.ids if name[0] not in "<[")
        self._start = re.compile(rf"[<\[]|(?={others})(?s:.)")

    def are_spelled_in(self, text: str) -> bool:
        return bool(self._spelled.search(text))

    def guarded(self, text: str) -> str:
        """With a guard after each character that could start a marker, also one that other text completes."""
        return self._start.sub(rf"\g<0>{self._guard}", text)

    def unguarded(self, text: str) -> str:
        return text.replace(self._guard, "")

    def encode(self, guarded: str, usual: str | None = None) -> list[int]:
        """The markers that have no guard become tokens, and no others.

        If `usual`, the same text made with no guards, has just those markers, the result is the tokenizer's own for it.
        """
        plain = self.unguarded(guarded)
        wanted = [self.ids[name] for name in self._genuine.findall(guarded)]
        for text in dict.fromkeys([plain] if usual is None else [usual, plain]):
            ids = self._stock(text)
            if self._among(ids) == self._among(wanted) and len(self._spelled.findall(text)) == len(wanted):
                return ids
        aliased = self._genuine.sub(lambda found: self._alias_of(self.ids[found[0]]), guarded)
        return self._without_markers(self.unguarded(aliased))

    def encode_text(self, text: str) -> list[int]:
        if not self.are_spelled_in(text) and not self._among(ids := self._stock(text)):
            return ids
        return self._without_markers(text)

    def places(self, guarded: str, signs: re.Pattern[str], ids: Sequence[int]) -> dict[str, tuple[int, int]]:
        """For each sign in a text that is otherwise that of `ids`: the token where it stands, and the next marker."""
        marked = [place for place, number in enumerate(ids) if number in self._certain]
        ends = [found.end() for found in self._genuine.finditer(guarded) if self.ids[found[0]] in self._certain]
        places: dict[str, tuple[int, int]] = {}
        token = character = 0
        for sign in signs.finditer(guarded) if len(ends) == len(marked) else ():
            if (count := bisect_right(ends, sign.start())) and ends[count - 1] > character:
                token, character = marked[count - 1] + 1, ends[count - 1]
            gap = self.encode_text(self.unguarded(guarded[character : sign.start()]))
            pairs = enumerate(zip(gap, ids[token : token + len(gap)], strict=False))
            token = min(token + next((n for n, (one, other) in pairs if one != other), len(gap)), len(ids))
            places[sign[0]], character = (token, marked[count] if count < len(marked) else token), sign.end()
        return places

    def _stock(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _among(self, ids: list[int]) -> list[int]:
        return [number for number in ids if number in self._certain]

    def _alias_of(self, number: int) -> str:
        return f"\ue000{self._alias}{number}\ue001"

    def _without_markers(self, text: str) -> list[int]:
        twin, renumbered = self._twin
        ids: list[int] = []
        for number in twin.encode(text, add_special_tokens=False).ids:
            if number in renumbered:
                ids.append(renumbered[number])
            elif number in self._certain:  # some vocabularies also hold a marker as an ordinary piece
                ids += [piece.id for letter in self._added[number].content for piece in twin.model.tokenize(letter)]
            else:
                ids.append(number)
        return ids

    @cached_property
    def _twin(self) -> tuple[Any, dict[int | None, int]]:
        """A tokenizer that knows the markers only by their aliases, and the real id of each token added to it."""
        from tokenizers import AddedToken, Tokenizer

        if (original := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            raise InvalidInput(
                "The text spells one of the model's special tokens, and its tokenizer cannot keep that as text. "
                "Remove it, or use a model that has a tokenizer.json."
            )
        twin, tokens = Tokenizer(original.model), {}
        twin.normalizer, twin.pre_tokenizer = original.normalizer, original.pre_tokenizer
        for number, token in self._added.items():
            alias = AddedToken(self._alias_of(number), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            tokens[number] = alias if token.content in self.ids else token
        twin.add_tokens(list(tokens.values()))
        return twin, {twin.token_to_id(token.content): number for number, token in tokens.items()}


_KNOWN: "weakref.WeakKeyDictionary[Any, Markers]" = weakref.WeakKeyDictionary()


def markers_of(tokenizer: Any) -> Markers:
    if (markers := _KNOWN.get(tokenizer)) is None or markers.basis != _basis(tokenizer):
        markers = _KNOWN[tokenizer] = Markers(tokenizer)
    return markers


def _basis(tokenizer: Any) -> object:
    """What a program may change in a tokenizer after using it."""
    return len(tokenizer.added_tokens_decoder), str(tokenizer.chat_template)


def _any_of(names: Iterable[str]) -> str:
    """The longest wins, as in a tokenizer."""
    return f"(?:{'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})"
