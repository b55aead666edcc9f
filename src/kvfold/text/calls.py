"""The forms in which models write tool calls. A new family is one more entry of `FORMS`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvfold.errors import InvalidInput
from kvfold.text.notations import GEMMA_QUOTE, Json, Notation, Pairs, Place, Tagged, flexible
from kvfold.text.parts import Part, Text, ToolCall
from kvfold.text.schemas import Schema
from kvfold.text.tokens import with_markers

_NAME = r"""\s*+([^\s<>(){}\[\]"']++)"""
_UNREADABLE = (ValueError, RecursionError, InvalidInput)


@dataclass(frozen=True)
class Offer:
    """The tools that an answer may call."""

    schemas: Mapping[str, Mapping[str, Any]]  # by name
    is_enforced: bool = False  # by a grammar
    only_at_start: bool = False  # any other answer is JSON, whose strings may spell a call


@dataclass(frozen=True)
class CallForm:
    opening: str  # the first thing that the calls of an answer write
    call: str  # with NAME and ARGUMENTS in it
    notation: Notation = Json()  # noqa: RUF009
    between: str = "\n"
    around: tuple[str, str] = ("", "")  # all the calls of an answer
    before_id: str = ""  # an id may follow the name

    @cached_property
    def pieces(self) -> list[str]:
        """What stands before the name, before the arguments, and after them."""
        return re.split("NAME|ARGUMENTS", self.call)

    @property
    def is_bare(self) -> bool:
        """No tag sets its calls apart from an answer in JSON."""
        return self.opening.startswith("{")

    def write(self, calls: Sequence[ToolCall]) -> str:
        """For a message's content."""
        start, middle, end, between, first, last = map(with_markers, [*self.pieces, self.between, *self.around])
        return (
            first + between.join(start + x.name + middle + self.notation.write(x.arguments) + end for x in calls) + last
        )

    def read(self, text: str, offer: Offer, is_whole: bool) -> list[Part]:
        """The calls in the end of an answer, and the text around them."""
        parts: list[Part] = []
        done = position = 0
        while (start := text.find(self.opening, position)) >= 0:
            position = start + 1
            if (self.is_bare or offer.only_at_start) and not parts and text[:start].strip():
                break  # it is within an answer in JSON
            try:
                calls, end = self._calls(text, start, offer, is_whole, bool(parts))
            except _UNREADABLE:
                if self.notation.is_raw:  # then the calls before it may be cut at text that looked like their end
                    return [Text("answer", text)]
                if not is_whole or not isinstance(self.notation, Json):  # what follows may be within its arguments
                    break
                continue
            if calls:
                before = text[done:start]
                parts += [*_text(before.strip("\n") if parts else before.rstrip("\n")), *calls]
                done = position = end
        return parts + _text(text[done:].lstrip("\n")) if parts else [Text("answer", text)]

    def _calls(self, text: str, start: int, offer: Offer, is_whole: bool, is_later: bool) -> tuple[list[ToolCall], int]:
        """None where the text only mentions the opening."""
        calls: list[ToolCall] = []
        head = self._first.match(text, start)
        while head:
            call, start = self._call(head, offer, is_whole)
            if call.name not in offer.schemas and (self.is_bare or (self.notation.is_raw and (calls or is_later))):
                raise ValueError
            json.dumps(call.arguments, allow_nan=False)  # Python reads NaN, which no client does
            calls.append(call)
            head = self._next.match(text, start) if any(self.around) else None
        if not calls:
            return [], start
        last = self._last.match(text, start)
        if not last or (self.notation.is_raw and not self._is_settled(text, last.end(), offer, is_whole)):
            raise ValueError
        return calls, last.end()

    def _call(self, head: re.Match[str], offer: Offer, is_whole: bool) -> tuple[ToolCall, int]:
        def ends_call(position: int) -> bool:
            if not (tail := self._tail.match(text, position)):
                return False
            if any(self.around):
                return bool(self._next.match(text, tail.end()) or self._last.match(text, tail.end()))
            return self._is_settled(text, tail.end(), offer, is_whole)

        text, name = head.string, head[1]
        schema = Schema(offer.schemas.get(name, {}))
        arguments, end = self.notation.read(Place(text, head.end(), schema, ends_call, offer.is_enforced))
        if not (tail := self._tail.match(text, end)):
            raise ValueError
        if not is_whole and self.notation.is_raw and self.opening in text[head.end() : end]:
            raise ValueError
        return ToolCall(name, arguments), tail.end()

    def _is_settled(self, text: str, end: int, offer: Offer, is_whole: bool) -> bool:
        """Whether nothing after a call's end suggests that an argument only spelled it."""
        following = text.find(self.opening, end)
        while following >= 0 and not self._first.match(text, following):
            following = text.find(self.opening, following + 1)
        rest = text[end : following if following >= 0 else None]
        closings = [(self.around[1] or self.pieces[2]).split()[-1]]
        closings += [self.notation.closing] if isinstance(self.notation, Tagged) else []
        return offer.is_enforced or (not any(x in rest for x in closings) and (is_whole or not rest.strip()))

    def _head(self) -> str:
        identifier = rf"(?:{re.escape(self.before_id)}\w*)?" if self.before_id else ""
        head = flexible(self.pieces[0]) + _NAME + identifier + flexible(self.pieces[1])
        if isinstance(self.notation, Tagged):
            head += f"(?={flexible(self.notation.before_key)}|{self._tail.pattern})"
        return head

    @cached_property
    def _first(self) -> re.Pattern[str]:
        return re.compile(flexible(self.around[0]) + self._head())

    @cached_property
    def _next(self) -> re.Pattern[str]:
        return re.compile(flexible(self.between) + self._head())

    @cached_property
    def _tail(self) -> re.Pattern[str]:
        return re.compile(flexible(self.pieces[2]))

    @cached_property
    def _last(self) -> re.Pattern[str]:
        return re.compile(flexible(self.around[1]))


class _ObjectForm(CallForm):
    """The name is in the JSON too, so the two keys may come in either order."""

    def _head(self) -> str:
        return flexible(self.call.partition("{")[0]) + r"\s*+(?=\{)"

    def _call(self, head: re.Match[str], offer: Offer, is_whole: bool) -> tuple[ToolCall, int]:
        text = head.string
        found, end = self.notation.read(Place(text, head.end(), Schema({}), bool, False))
        name, arguments = found.get("name"), found.get("arguments", found.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError
        if found.keys() - {"name", "type", "id"} and not found.keys() & {"arguments", "parameters"}:
            raise ValueError  # its arguments are somewhere else
        if tail := re.compile(flexible(self.call.rpartition("}")[2])).match(text, end):
            return ToolCall(name, arguments), tail.end()
        if not is_whole or text[end:].strip():
            raise ValueError
        return ToolCall(name, arguments), len(text)


def _text(text: str) -> list[Part]:
    return [Text("answer", text)] if text.strip() else []


def _deepseek(call: str, between: str) -> CallForm:
    def tag(words: str) -> str:
        return "<\uff5ctool\u2581" + words.replace(" ", "\u2581") + "\uff5c>"

    call = tag("call begin") + call.replace("|", tag("sep")) + tag("call end")
    return CallForm(tag("calls begin"), call, Json(), between, (tag("calls begin"), tag("calls end")))


def _lfm(quote: str) -> CallForm:
    around = "<|tool_call_start|>[", "]<|tool_call_end|>"
    return CallForm("<|tool_call_start|>", "NAME(ARGUMENTS)", Pairs("=", ", ", quote), ", ", around)


def _glm(gap: str) -> CallForm:
    notation = Tagged("<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>", gap)
    return CallForm("<tool_call>", f"<tool_call>NAME{gap}ARGUMENTS</tool_call>", notation, gap)


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
# Qwen2.5, Qwen3 and SmolLM3. It is also what a model is asked for if its template has no form.
COMMON = _ObjectForm("<tool_call>", f"<tool_call>\n{_OBJECT}\n</tool_call>")
LFM = _lfm("")
# gpt-oss. Its headers come in several orders, which `ChannelSplitter` turns into this one.
CHANNELS = CallForm(
    "<|channel|>commentary to=", "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS"
)
FORMS = (
    COMMON,
    CallForm(  # Qwen3-Coder and Qwen3.5
        "<tool_call>",
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        Tagged("<parameter=", ">", "</parameter>", "\n", "\n"),
    ),
    _glm("\n"),
    _glm(""),
    CallForm("<|tool_call>", "<|tool_call>call:NAME{ARGUMENTS}<tool_call|>", Pairs(":", ",", GEMMA_QUOTE), ""),
    CallForm("[TOOL_CALLS]", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", between="", before_id="[CALL_ID]"),
    _ObjectForm("[TOOL_CALLS]", _OBJECT, between=", ", around=("[TOOL_CALLS] [", "]")),  # older Mistrals
    _deepseek("function|NAME\n```json\nARGUMENTS\n```", "\n"),
    _deepseek("NAME|ARGUMENTS", ""),
    LFM,
    _lfm("'"),
    _lfm('"'),
    CallForm("<function_calls>", "NAME(ARGUMENTS)", Pairs("=", ", "), around=("<function_calls>", "</function_calls>")),
    CHANNELS,
    _ObjectForm("{", '{"name": "NAME", "parameters": ARGUMENTS}'),  # Llama 3
)
