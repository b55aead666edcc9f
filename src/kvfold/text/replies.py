"""Splits a model's reply into reasoning, answer and tool calls as it arrives, with transformers' parser."""

import json
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

# The forms that most open models write. Few tokenizers describe their own yet.
_COMMON_FIELDS: dict[str, Any] = {
    "reasoning_content": {"open": "<think>", "close": "</think>"},
    "tool_calls": {
        "open_pattern": r"\s*<tool_call>",
        "close": "</tool_call>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    "content": {},
}
_OPEN_REASONING = re.compile(r"<think>\s*\Z")


class Text(NamedTuple):
    kind: Literal["reasoning", "answer"]
    text: str


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


Part = Text | ToolCall


def sampling_defaults(model: Any) -> dict[str, Any]:
    """The sampling controls that the checkpoint's authors chose."""
    chosen = model.generation_config.to_diff_dict()
    return {name: chosen[name] for name in _SAMPLING_FIELDS if chosen.get(name) is not None}


class ReplyForm:
    """How one model marks the parts of a reply."""

    def __init__(self, tokenizer: Any, config: Any, sample_prompt: str) -> None:
        own = getattr(tokenizer, "response_template", None)
        if own is None and re.search("tool|think", str(tokenizer.chat_template)):
            from transformers.cli.serving.utils import get_response_template  # knows some families; slow to import

            own = get_response_template(tokenizer, config)
        # A fine-tuned model may keep its family's config and have quite another chat format.
        self._own = own if own and _has_anchor(own, sample_prompt) else None
        fields = dict(self._own["fields"] if self._own else _COMMON_FIELDS)
        added = tokenizer.added_tokens_decoder
        if not self._own and "</think>" not in str(tokenizer.chat_template) + str(list(map(str, added.values()))):
            del fields["reasoning_content"]
        self._fields, self._tokenizer = fields, tokenizer
        spelled = json.dumps(fields, ensure_ascii=False).replace("\\", "")
        special = {number: token.content for number, token in added.items() if token.special}
        self._hidden = {number: text for number, text in special.items() if text not in spelled}
        self.skips_special = len(self._hidden) == len(special)  # no special token sets a part apart

    @property
    def reasoning_tags(self) -> tuple[str, str] | None:
        field: Any = next((self._fields[name] for name in _REASONING_FIELDS if name in self._fields), {})
        opening, closing = field.get("open"), field.get("close")
        return (opening, closing) if isinstance(opening, str) and isinstance(closing, str) else None

    def request_fields(self, prompt: Sequence[int]) -> dict[str, Any]:
        """Those that an engine's request needs, for its answer to end with the turn and to be readable."""
        end = self._tokenizer.eos_token_id
        return {"skip_special_tokens": self.skips_special, "stop_token_ids": [] if end is None else [end]}

    def parser(self, prompt: Sequence[int], tools: Sequence[Any] = (), common_calls: bool = False) -> "ReplyParser":
        """With `common_calls`, calls are expected as `<tool_call>` and JSON, whatever the model's own form is."""
        fields = {name: _only_at_start(field) for name, field in self._fields.items() if name != "tool_calls"}
        if calls := tools and (_COMMON_FIELDS if common_calls else self._fields).get("tool_calls"):
            fields["tool_calls"] = calls
        if self._own:
            return ReplyParser(self._own | {"fields": fields}, self._tokenizer.decode(prompt), tools, self._hidden)
        opened = "reasoning_content" in fields and _OPEN_REASONING.search(self._tokenizer.decode(prompt[-16:]))
        template = {"start_anchor_pattern": r"\A", "fields": fields}
        return ReplyParser(template, "<think>\n" if opened else "", tools, self._hidden)


def reply_form(tokenizer: Any) -> ReplyForm:
    return ReplyForm(tokenizer, SimpleNamespace(model_type=""), "")


class ReplyParser:
    """A tool call that is cut short or malformed comes out as the text that it is."""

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


def _has_anchor(template: Mapping[str, Any], prompt: str) -> bool:
    return bool(load_response_template(dict(template)).start_anchor_re.search(prompt))
