"""JSON schemas as pydantic and zod write them: their references, their types, and what a grammar can enforce."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from kvfold.errors import InvalidInput

Node = dict[str, Any]

_UNIONS = ("anyOf", "oneOf", "allOf")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties")
_HOLDERS = (*_UNIONS, "items", "prefixItems", "additionalItems", "additionalProperties")
_LIMITS = {
    *("type", "enum", "const", "required", "pattern", "format", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minProperties", "maxProperties"),
}
# They stay in, so that the grammar's compiler refuses them by name.
_UNENFORCEABLE = {"not", "if", "contains", "dependentRequired", "dependentSchemas", "dependencies", "propertyNames"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_UUID4 = "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_PLAIN_EMAIL = r"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_VISITS = 200_000  # references can make a small schema stand for a huge one


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


class Schema:
    """A client's schema, which may be malformed anywhere. A node is any schema within it."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self.root, self._visits = dict(root), 0

    def branches(self, node: Any) -> list[Node]:
        """The alternatives that a node stands for, through references and unions."""
        return list(self._branches(node, set()))

    def types(self, node: Any) -> set[str]:
        """Empty if the node names none."""
        found: set[str] = set()
        for branch in self.branches(node):
            named = branch.get("type")
            found.update(map(str, named if isinstance(named, list) else [named] if named else []))
            found.update(map(type_of, choices_of(branch) or ()))
            found.update(["null"] if branch.get("nullable") else [])
        return found

    def field(self, name: str, node: Any = None) -> Node | None:
        """The schema of an object's field; None if the object names its fields and this is not among them."""
        objects = self.branches(self.root if node is None else node)
        if named := [x["properties"][name] for x in objects if name in _mapping(x.get("properties"))]:
            return {"anyOf": named}
        others = [x.get("additionalProperties", not x.get("properties")) or x.get("patternProperties") for x in objects]
        return {"anyOf": list(filter(None, others))} if any(others) or not objects else None

    def enforceable(self, node: Any, leniently: bool = False) -> Node:
        """The node as a schema of its own, in the keywords that llguidance knows."""
        names: dict[str, str] = {}
        waiting: list[str] = []
        known = _LIMITS.union(_MAPS_OF_SCHEMAS, _HOLDERS, () if leniently else _UNENFORCEABLE)

        def rewritten(node: Any) -> Any:
            if not isinstance(node, dict):
                return node
            self._visit()
            if keys := self.branches(node.get("propertyNames")):  # an enum of keys is behind a reference
                node = node | {"propertyNames": keys[0]}
            new = _mapped({key: x for key, x in _narrowed(node, leniently).items() if key in known}, rewritten)
            if isinstance(reference := node.get("$ref"), str):
                waiting.extend([] if reference in names else [reference])
                new["$ref"] = "#/$defs/" + names.setdefault(reference, f"d{len(names)}")
            return {"anyOf": [new, {"type": "null"}]} if node.get("nullable") is True else new

        result, definitions = rewritten(node if isinstance(node, dict) else {}), {}
        for reference in waiting:  # it grows meanwhile
            if (target := self._target(reference)) is None:
                raise InvalidInput(f"The schema refers to {reference!r:.80}, which it does not hold. Put that in it.")
            definitions[names[reference]] = rewritten(target)
        return {**result, "$defs": definitions} if definitions else dict(result)

    def inlined(self) -> Node:
        """For a template that follows no reference. A recursive one stops at its type."""

        def copy(node: Any, within: tuple[str, ...]) -> Any:
            if not isinstance(node, dict):
                return node
            self._visit()
            if not isinstance(reference := node.get("$ref"), str):
                return _mapped(node, lambda inner: copy(inner, within))
            target = _mapping(self._target(reference))
            if reference in within:
                return {"type": target.get("type", "object")}
            return copy(target | {key: x for key, x in node.items() if key != "$ref"}, (*within, reference))

        return {key: x for key, x in copy(self.root, ()).items() if key not in ("$defs", "definitions")}

    def without_repeats(self, value: Any, node: Any = None) -> Any:
        """No grammar can keep a set's items apart. Raises ValueError if too few are left."""
        node = self.root if node is None else node
        if isinstance(value, dict):
            return {key: self.without_repeats(x, self.field(key, node) or {}) for key, x in value.items()}
        arrays = [x for x in self.branches(node) if "array" in self.types(x)] if isinstance(value, list) else []
        if not arrays:
            return value
        items = [self.without_repeats(x, {"anyOf": [array.get("items") for array in arrays]}) for x in value]
        if all(array.get("uniqueItems") for array in arrays):
            items = list({json.dumps(x, sort_keys=True): x for x in items}.values())
            if all(isinstance(least := x.get("minItems"), int) and len(items) < least for x in arrays):
                raise ValueError
        return items

    def _branches(self, node: Any, seen: set[str]) -> Iterator[Node]:
        if not isinstance(node, dict):
            return
        self._visit()
        inner = [x for key in _UNIONS if isinstance(node.get(key), list) for x in node[key]]
        if isinstance(reference := node.get("$ref"), str) and reference not in seen:
            seen.add(reference)
            inner.append(self._target(reference))
        if "properties" in node or not (inner or reference):
            yield node
        for each in inner:
            yield from self._branches(each, seen)

    def _target(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        node: Any = self.root if start == "#" else None
        for step in steps:
            entries = {str(n): x for n, x in enumerate(node)} if isinstance(node, list) else _mapping(node)
            node = entries.get(step.replace("~1", "/").replace("~0", "~"))
        return node

    def _visit(self) -> None:
        self._visits += 1
        if self._visits > _MOST_VISITS:
            raise InvalidInput(f"The schema has over {_MOST_VISITS:,} parts with its references. Simplify it.")


def choices_of(node: Node) -> list[Any] | None:
    return [node["const"]] if "const" in node else node["enum"] if isinstance(node.get("enum"), list) else None


def is_unlimited(node: Node) -> bool:
    """Whether any value of its type fits."""
    return not (_LIMITS - {"type", "format"}) & node.keys() and str(node.get("format")) not in {*_FORMATS, "uuid4"}


def _mapping(value: Any) -> Node:
    return value if isinstance(value, dict) else {}


def _mapped(node: Node, change: Callable[[Any], Any]) -> Node:
    """With each schema directly within it changed."""
    new = dict(node)
    for key, inner in node.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(inner, dict):
            new[key] = {name: change(x) for name, x in inner.items()}
        elif key in _HOLDERS:
            new[key] = list(map(change, inner)) if isinstance(inner, list) else change(inner)
    return new


def _looks_around(node: Any) -> bool:
    return bool(_LOOKAROUND.search(str(_mapping(node).get("pattern"))))


def _narrowed(node: Node, leniently: bool) -> Node:
    """Says in other words what llguidance cannot read. It may allow less than before."""
    node = dict(node)
    if "oneOf" in node and "anyOf" not in node:  # generators write it for tagged unions, whose members exclude others
        node["anyOf"] = node.pop("oneOf")
    if isinstance(union := node.get("anyOf"), list):  # such as a decimal, which may also be a number
        node["anyOf"] = [x for x in union if not _looks_around(x) or "format" in x] or union
    format = str(node.pop("format", None))
    if _looks_around(node) and (leniently or format in _FORMATS):
        del node["pattern"]
        node |= {"pattern": _PLAIN_EMAIL} if format == "email" else {}
    if "pattern" not in node:
        node |= {"format": format} if format in _FORMATS else {"pattern": _UUID4} if format == "uuid4" else {}
    names, values = _mapping(node.get("propertyNames")), node.get("additionalProperties", True)
    if is_unlimited(names):
        node.pop("propertyNames", None)
    elif "properties" not in node and (choices := choices_of(names)):
        node |= {"properties": dict.fromkeys(map(str, choices), values), "additionalProperties": False}
        del node["propertyNames"]
    elif "properties" not in node and "patternProperties" not in node:
        lengths = f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        pattern = names.get("pattern", _UUID4 if str(names.get("format")).startswith("uuid") else lengths)
        node |= {"patternProperties": {str(pattern): values}, "additionalProperties": False}
        del node["propertyNames"]
    return node
