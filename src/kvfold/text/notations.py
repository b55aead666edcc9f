"""The ways in which models write a call's arguments. Reading raises ValueError where it cannot be sure."""

import codecs
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from kvfold.text.schemas import Node, Schema, choices_of, is_unlimited, type_of
from kvfold.text.tokens import with_markers

Arguments = dict[str, Any]

GEMMA_QUOTE = '<|"|>'
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SCALAR = re.compile("|".join(_WORDS) + r"|-?\d+(\.\d+)?([eE][-+]?\d+)?")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_ESCAPE = re.compile(r"""(?:\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}))+""")
_BARE_KEY = re.compile(r"[^:,{}\[\]<]+")
_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder(strict=False)  # models write line breaks in strings


class Place(NamedTuple):
    """Where a call's arguments begin, and what is known about them."""

    text: str
    start: int
    schema: Schema
    ends_call: Callable[[int], bool]  # whether the call can end at that place of the text
    is_enforced: bool  # by a grammar


class Json:
    is_raw = False  # its strings are not escaped, so they can spell its syntax

    def write(self, arguments: Arguments) -> str:
        return _json(arguments)

    def read(self, place: Place) -> tuple[Arguments, int]:
        value, end = _JSON.raw_decode(place.text, _after_space(place.text, place.start))
        if not isinstance(value, dict):
            raise ValueError
        return value, end


@dataclass(frozen=True)
class Tagged:
    """Each value is bare text between tags, and only the schema tells its type."""

    before_key: str
    before_value: str
    closing: str
    after: str = ""
    padding: str = ""  # on both sides of a value
    is_raw = True

    def write(self, arguments: Arguments) -> str:
        middle, end = self.before_value + self.padding, self.padding + self.closing + self.after
        texts = {key: x if isinstance(x, str) else _json(x) for key, x in arguments.items()}
        return "".join(
            with_markers(self.before_key) + key + with_markers(middle) + x + with_markers(end)
            for key, x in texts.items()
        )

    def read(self, place: Place) -> tuple[Arguments, int]:
        text, position, arguments = place.text, place.start, Arguments()
        while key := self.key.match(text, position):
            padding = self.padding if text.startswith(self.padding, key.end()) else ""
            end = self._end(place, key.end(), padding) or self._end(place, key.end(), padding := "")
            if end is None:
                raise ValueError
            node = _field(place.schema, key[1], arguments)
            value = text[key.end() : end].removeprefix(self.padding).removesuffix(padding)
            arguments[key[1]], position = _typed(value, node, place), end + len(self.closing)
        return arguments, position

    @cached_property
    def key(self) -> re.Pattern[str]:
        return re.compile(flexible(self.before_key) + r"([^<>\n]+)" + flexible(self.before_value))

    def _end(self, place: Place, start: int, padding: str) -> int | None:
        """A closing tag ends a value only where another argument or the end of the call follows."""
        text, position = place.text, start
        while (end := text.find(padding + self.closing, position)) >= 0:
            end += len(padding)
            position = end + len(self.closing)
            if self.key.match(text, position) or place.ends_call(position):
                if not place.is_enforced and self._unclosed(text[start:end]) > 0 > self._unclosed(text[position:]):
                    raise ValueError  # the value may quote a call, and go on
                return end
        return None

    def _unclosed(self, text: str) -> int:
        return text.count(self.before_key) - text.count(self.closing)


@dataclass(frozen=True)
class Pairs:
    """Keys and literals, as in Python or in Gemma 4's dialect of JSON."""

    equals: str
    separator: str
    quote: str = ""  # if there is one, a string is bare text between two of it

    @property
    def is_raw(self) -> bool:
        return bool(self.quote)

    def write(self, arguments: Arguments) -> str:
        quote = with_markers(self.quote)
        texts = {
            key: quote + x + quote if self.quote and isinstance(x, str) else _json(x) for key, x in arguments.items()
        }
        return self.separator.join(key + self.equals + x for key, x in texts.items())

    def read(self, place: Place) -> tuple[Arguments, int]:
        text, position, arguments = place.text, place.start, Arguments()
        while key := self._key.match(text, position):
            if bool(key[1]) != bool(arguments):
                break
            if self.is_raw:
                _field(place.schema, key[2], arguments)
            if self.quote in ("'", '"') and text.startswith(self.quote, key.end()) and not place.is_enforced:
                position = key.end() + 1
                while not self._ends_string(place, position := text.index(self.quote, position) + 1):
                    pass
                arguments[key[2]] = text[key.end() + 1 : position - 1]
            else:
                arguments[key[2]], position = _literal(text, key.end())
        return arguments, position

    @cached_property
    def _key(self) -> re.Pattern[str]:
        return re.compile(rf"""\s*+(,?)\s*+([^,:=(){{}}\[\]<'"\n]+){self.equals}\s*""")

    def _ends_string(self, place: Place, position: int) -> bool:
        return bool((key := self._key.match(place.text, position)) and key[1]) or place.ends_call(position)


Notation = Json | Tagged | Pairs


def flexible(text: str) -> str:
    """A pattern for the text with any white space before its words."""
    return "".join(r"\s*+" + re.escape(word) for word in text.split())


def bare_strings(schema: Schema, node: Any) -> list[str] | bool:
    """Whether a grammar lets a value be any bare text, or which ones. Otherwise it has to be JSON."""
    strings = [x for x in schema.branches(node) if "string" in schema.types(x)]
    if not strings or schema.types(node) - {"string", "null"}:
        return False
    if all(choices_of(x) for x in strings):
        return [choice for x in strings for choice in choices_of(x) or () if isinstance(choice, str)]
    return any(map(is_unlimited, strings))


def _field(schema: Schema, key: str, earlier: Arguments) -> Node:
    """A key that is repeated or unknown may be text of the value before it."""
    node = schema.field(key)
    if key in earlier or (node is None and earlier):
        raise ValueError
    return node or {}


def _typed(text: str, node: Node, place: Place) -> Any:
    types = place.schema.types(node)
    with suppress(ValueError):
        value, end = _literal(text, 0)
        kind, is_all = type_of(value), not text[end:].strip()
        if is_all and place.is_enforced and not bare_strings(place.schema, node):
            return value
        if is_all and types and "string" not in types:
            return value
        # Text that could be a string is something else only if a template would write that just so.
        fits = not types or kind in types or (kind == "integer" and "number" in types)
        if fits and kind != "string" and text in (_json(value), str(value), json.dumps(value, separators=(",", ":"))):
            return value
    return text


def _literal(text: str, position: int) -> tuple[Any, int]:
    """JSON, with Python's and Gemma's words, quotes and keys."""
    position = _after_space(text, position)
    if text.startswith(GEMMA_QUOTE, position):
        end = text.index(GEMMA_QUOTE, start := position + len(GEMMA_QUOTE))
        return text[start:end], end + len(GEMMA_QUOTE)
    if found := _QUOTED.match(text, position):
        with suppress(ValueError):
            return _JSON.decode(found[0]), found.end()
        return _ESCAPE.sub(lambda x: codecs.decode(x[0], "unicode_escape"), found[0][1:-1]), found.end()
    if found := _SCALAR.match(text, position):
        return _WORDS[found[0]] if found[0] in _WORDS else json.loads(found[0]), found.end()
    if (closing := {"[": "]", "{": "}"}.get(text[position : position + 1])) is None:
        raise ValueError
    items: dict[Any, Any] = {}
    position += 1
    while not text.startswith(closing, position := _after_space(text, position)):
        if items:
            position = _after(",", text, position)
        key, position = (len(items), position) if closing == "]" else _key(text, position)
        if key in items:
            raise ValueError
        items[key], position = _literal(text, position)
    return list(items.values()) if closing == "]" else items, position + 1


def _key(text: str, position: int) -> tuple[Any, int]:
    position = _after_space(text, position)
    bare = not text.startswith(("'", '"'), position) and _BARE_KEY.match(text, position)
    key, position = (bare[0], bare.end()) if bare else _literal(text, position)
    if not isinstance(key, str):
        raise ValueError
    return key, _after(":", text, position)


def _after(sign: str, text: str, position: int) -> int:
    if not text.startswith(sign, position := _after_space(text, position)):
        raise ValueError
    return position + len(sign)


def _after_space(text: str, position: int) -> int:
    return found.end() if (found := _SPACE.match(text, position)) else position


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
