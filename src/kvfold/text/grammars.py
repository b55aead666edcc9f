"""Grammars in llguidance's Lark syntax, for an answer in JSON and for calls that fit their schemas."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kvfold.errors import InvalidInput
from kvfold.text.calls import CallForm
from kvfold.text.notations import GEMMA_QUOTE, Json, Pairs, Tagged, bare_strings
from kvfold.text.reasoning import THINK, Tags
from kvfold.text.schemas import Node, Schema, is_unlimited

# With free white space, a weak model can write blanks until its tokens run out.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = "/(?s:.*)/"
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs"}


class Grammar:
    """Each method adds rules, and returns an expression that uses them."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers, self._rules = markers, dict[str, str]()
        names = sorted(markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def whole(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + definition for definition, name in self._rules.items())])

    def literal(self, text: str) -> str:
        """llguidance matches a marker by its id, never by its spelling."""
        pieces = enumerate(self._marker.split(text))
        return " ".join(f"<[{self._markers[x]}]>" if n % 2 else _string(x) for n, x in pieces if x)

    def json(self, schema: Node, prefill: str = "") -> str:
        style = _COMPACT
        if prefill:  # it has its own white space
            is_laid_out = bool(re.search(r"\n|[{\[] ", prefill))
            style = (
                {} if is_laid_out else {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
            )
        return self._rule("%json " + json.dumps({**schema, "x-guidance": style}))

    def reasoning(self, tags: Tags, is_open: bool) -> str:
        thought = f"{self._text_through(tags.closing)} {self.literal(tags.next_header)}"
        thought += r" /\n\n?/?" * (tags == THINK)
        return thought if is_open else f"({self.literal(tags.opening)} {thought})?"

    def calls(
        self, form: CallForm, schemas: Mapping[str, tuple[Schema, bool]], many: bool, after_text: bool = False
    ) -> str:
        """`schemas` says of each tool whether it is strict. With `after_text`, there may be text and no call."""
        start, middle, end = form.pieces
        named = (
            f"{_string(name)} {self.literal(middle)} {self._arguments(form, name, *schema)}"
            for name, schema in schemas.items()
        )
        rest = f"{self._rule(' | '.join(named))} {self.literal(end)}"
        more = f"({self.literal(form.between + start)} {rest})*" if many else ""
        first, ending = form.around[0] + start, f"{rest} {more} {self.literal(form.around[1])}"
        if not after_text:
            return f"{self.literal(first)} {ending}"
        if form.is_bare:
            text = self._rule(f'{_ANY} & ~/(?s:\\s*\\{{\\s*"name".*)/', "TEXT")
            return f"({text}? | {self.literal(first)} {ending})"
        trigger = found[0] if (found := self._marker.match(form.opening)) else form.opening
        through = f"{self._text_through(trigger)} {self.literal(first.removeprefix(trigger))}"
        return f"({self.text(trigger)}? | {through} {ending})"

    def text(self, without: str) -> str:
        if without not in self._markers:  # the lazy rule that ends in it takes over
            return self._rule(_ANY, "TEXT")
        return self._rule(f"{_ANY} & ~({_ANY} {_string(without)} {_ANY})", "TEXT")

    def _text_through(self, closing: str, padding: str = "") -> str:
        if closing in self._markers:
            return f"{self.text(closing)}? {self.literal(closing)}"
        return self._rule(f"{_ANY} {_string(padding + closing)}", options="[lazy]")

    def _arguments(self, form: CallForm, name: str, schema: Schema, is_strict: bool) -> str:
        objects = [_closed(x) for x in schema.branches(schema.root)] or [_closed({})]
        if isinstance(form.notation, Json):
            is_plain = len(objects) == 1 and not {"anyOf", "oneOf", "allOf"} & schema.root.keys()
            return self.json(
                schema.enforceable(objects[0] if is_plain else {"type": "object"} | schema.root, not is_strict)
            )
        is_intersection = len(objects) > 1 and ("allOf" in schema.root or "properties" in schema.root)
        if is_strict and (is_intersection or any(schema.enforceable(x).keys() - _OBJECT_KEYWORDS for x in objects)):
            raise InvalidInput(
                f"In this model's form of a call, the schema of {name!r:.80} cannot be enforced. "
                "Make its top level an object with properties, and move its other rules into one of them."
            )
        return f"({' | '.join(self._fields(form.notation, schema, x, is_strict) for x in objects)})"

    def _fields(self, notation: Tagged | Pairs, schema: Schema, node: Node, is_strict: bool) -> str:
        """In the schema's order, as llguidance writes JSON."""

        def field(key: str, inner: Any) -> str:
            value = self._value(notation, schema, inner, is_strict)
            if isinstance(notation, Pairs):
                return self._rule(f"{key} {_string(notation.equals)} {value}")
            before = (
                f"{self.literal(notation.before_key)} {key} {self.literal(notation.before_value + notation.padding)}"
            )
            return self._rule(f"{before} {value} {self.literal(notation.after)}")

        separator = _string(notation.separator) if isinstance(notation, Pairs) else ""
        required = [x for x in _listed(node.get("required")) if isinstance(x, str)]
        properties = node["properties"] if isinstance(node.get("properties"), dict) else {}
        others = node.get("additionalProperties")
        first = later = '""'
        if others and not properties and not required:
            entry = field(r"/[A-Za-z0-9_.-]+/", others)
            first = f"({entry} ({separator} {entry})*)?"
        for key, inner in reversed((properties | {x: others for x in required if x not in properties}).items()):
            entry, skipped = field(_string(key), inner), key not in required
            first, later = (
                self._rule(f"{entry} {later}" + f" | {first}" * skipped),
                self._rule(f"{separator} {entry} {later}" + f" | {later}" * skipped),
            )
        return first

    def _value(self, notation: Tagged | Pairs, schema: Schema, node: Any, is_strict: bool) -> str:
        """With its closing tag, if the notation has one."""
        bare, types = bare_strings(schema, node), schema.types(node)
        opening, padding, closing = "", "", ""
        if isinstance(notation, Tagged):
            padding, closing = notation.padding, notation.closing
        end = self.literal(padding + closing)
        if notation == Pairs(":", ",", GEMMA_QUOTE):
            opening = closing = GEMMA_QUOTE
        if bare and closing:
            choices = "" if bare is True else " | ".join(map(_string, bare))
            text = f"({choices}) {self.literal(padding + closing)}" if choices else self._text_through(closing, padding)
            ways = [f"{self.literal(opening)} {text}"]
            if "null" in types and (choices or opening):  # else any text includes it
                ways.append(f'("null" | "None") {end}')
        else:  # JSON, and what models that were trained on Python would write instead
            ways = [f"{self.json(schema.enforceable(node, not is_strict))} {end}"]
            ways += [r"/'([^'\\]|\\[\\'nt])*'/"] * (bare is True) + [f'"None" {end}'] * ("null" in types)
            if any(x.get("type") == "boolean" and is_unlimited(x) for x in schema.branches(node)):
                ways.append(f'("True" | "False") {end}')
        return f"({' | '.join(ways)})"

    def _rule(self, expression: str, prefix: str = "rule", options: str = "") -> str:
        return self._rules.setdefault(f"{options}: {expression}", f"{prefix}{len(self._rules)}")


def _closed(node: Node) -> Node:
    """A model invents no argument unless the schema invites it to."""
    return {"type": "object", **({} if "propertyNames" in node else {"additionalProperties": False}), **node}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
