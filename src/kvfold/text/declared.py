"""Reads answers with transformers' parser, for a tokenizer that describes a form which kvfold does not know."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from kvfold.text.calls import Offer
from kvfold.text.parts import Parser, Part, Text, ToolCall

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_COMMON_CALLS = {
    "open_pattern": r"\s*<tool_call>",
    "close": "</tool_call>",
    "repeats": True,
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}


class DeclaredForm:
    def __init__(self, description: Mapping[str, Any]) -> None:
        self._description = dict(description)
        self.spelling = json.dumps(description["fields"], ensure_ascii=False).replace("\\", "")
        self.has_reasoning = any(name in description["fields"] for name in _REASONING_FIELDS)
        self.reads_calls = "tool_calls" in description["fields"]  # if not, they are expected in the common form

    def is_for(self, prompt: str) -> bool:
        """A fine-tuned model may keep the description and have quite another template."""
        return bool(load_response_template(self._description).start_anchor_re.search(prompt))

    def parser(self, prompt: str, offer: Offer | None, hidden: Mapping[int, str]) -> Parser:
        given = self._description["fields"]
        fields = {name: _only_at_start(field) for name, field in given.items() if name != "tool_calls"}
        if offer:
            fields["tool_calls"] = given["tool_calls"] if self.reads_calls else _COMMON_CALLS
        tools = [{"name": name, "parameters": x} for name, x in offer.schemas.items()] if offer else []
        return _Parser(self._description | {"fields": fields}, prompt, tools, hidden)


class _Parser:
    def __init__(self, template: dict[str, Any], prompt: str, tools: Sequence[Any], hidden: Mapping[int, str]) -> None:
        self._template, self._tools, self._hidden = template, list(tools), hidden
        self._parser = ResponseParser(template, prompt, tools=self._tools)
        edges = [event for event in self._parser.initial_events if event["type"] != "region_chunk"]
        self.is_reasoning = bool(edges) and edges[-1]["type"] == "region_open" and _is_reasoning(edges[-1])
        self._unreported = ""
        self._at_edge = self.is_reasoning  # white space around reasoning and calls only sets them apart
        self._space = ""

    def feed(self, text: str, token_id: int | None = None) -> list[Part]:
        if token_id is not None and token_id in self._hidden:
            text = text.replace(self._hidden[token_id], "")
        self._unreported += text
        try:
            return self._parts(self._parser.feed(text))
        except (ValueError, KeyError, TypeError, RecursionError):
            return self._give_up()

    def finish(self, is_whole: bool = True) -> list[Part]:
        try:
            events = self._parser.finalize()[1]
            if not is_whole and any(event["field"] == "tool_calls" for event in events):
                return self._give_up()
            return self._parts(events)
        except (ValueError, KeyError, TypeError, RecursionError):
            return self._give_up()

    def _give_up(self) -> list[Part]:
        text, self._unreported = self._unreported, ""
        self._parser = ResponseParser(self._template, "", tools=self._tools)
        self._at_edge = self.is_reasoning = False
        return [Text("answer", text)] if text else []

    def _parts(self, events: list[dict[str, Any]]) -> list[Part]:
        parts: list[Part] = []
        unreported = self._unreported
        for event in events:
            reasons = _is_reasoning(event)
            if event["type"] == "region_chunk" and (reasons or event["field"] == "content"):
                unreported = unreported.partition(event["text"])[2]
                parts += self._text(event["text"], reasons)
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                parts += map(_call, event["value"] if isinstance(event["value"], list) else [event["value"]])
                unreported, self._at_edge = _after_close(unreported, self._template["fields"]["tool_calls"]), True
            elif reasons:
                self.is_reasoning, self._at_edge, self._space = event["type"] == "region_open", True, ""
                if not self.is_reasoning:
                    unreported = _after_close(unreported, self._template["fields"][event["field"]])
        self._unreported = unreported
        return parts

    def _text(self, text: str, reasons: bool) -> list[Part]:
        text = text.lstrip() if self._at_edge else self._space + text
        self._at_edge = self._at_edge and not text
        shown = text.rstrip() if reasons else text
        self._space = text[len(shown) :]
        return [Text("reasoning" if reasons else "answer", shown)] if shown else []


def _only_at_start(field: dict[str, Any]) -> dict[str, Any]:
    """An answer that mentions the tag must not vanish into the reasoning."""
    if field.get("open") != "<think>":
        return field
    return {name: value for name, value in field.items() if name != "open"} | {"open_pattern": r"\A\s*<think>"}


def _is_reasoning(event: dict[str, Any]) -> bool:
    return event["field"] in _REASONING_FIELDS


def _call(value: Any) -> ToolCall:
    function = value["function"]
    name = function["name"]
    arguments = function.get("arguments", function.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError
    json.dumps(arguments, allow_nan=False)  # Python reads NaN, which no client does
    return ToolCall(name, arguments)


def _after_close(text: str, field: Mapping[str, Any]) -> str:
    return text.partition(field["close"])[2] if isinstance(field.get("close"), str) else ""
