"""Replies whose form is enforced token by token: JSON that fits a schema, or a tool call that must be made."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kvfold.text.replies import Part, ReplyParser, Text, ToolCall

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
# With free white space, a weak model can write blanks until its tokens run out.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def reply_grammar(
    tokenizer: Any,
    answer_schema: Mapping[str, Any] | None,
    tools: Sequence[Mapping[str, Any]],
    reasoning_tags: tuple[str, str] | None,
    reasoning_is_open: bool,
) -> str:
    """In llguidance's Lark syntax: any reasoning, and then the answer or one call."""
    added = tokenizer.get_added_vocab()

    def tag(text: str) -> str:
        """llguidance matches an added token in angle brackets by its id, never by its spelling."""
        name = text.rstrip()
        return f"<[{added[name]}]>" if name in added else json.dumps(text)

    def fitting(schema: Mapping[str, Any]) -> str:
        return "%json " + json.dumps({**schema, "x-guidance": _COMPACT})

    endings = [] if answer_schema is None else [fitting(answer_schema)]
    for function in (tool["function"] for tool in tools):
        start = json.dumps(f'\n{{"name": {json.dumps(function["name"])}, "arguments": ')
        arguments = fitting({"type": "object", "additionalProperties": False} | function.get("parameters", {}))
        endings.append(f'{tag(_OPEN)} {start} {arguments} "}}\\n" {tag(_CLOSE)}')
    rules = [f"ending{number}: {ending}" for number, ending in enumerate(endings)]
    ending = " | ".join(f"ending{number}" for number in range(len(endings)))
    if reasoning_tags is None:
        return "\n".join([f"start: {ending}", *rules])
    opening, closing = map(tag, reasoning_tags)
    thought = f"thought: THOUGHT {closing}" if closing.startswith("<[") else f"thought[lazy]: THOUGHT {closing}"
    start = f'start: {"" if reasoning_is_open else opening} thought "\\n\\n"? ({ending})'
    return "\n".join([start, thought, r"THOUGHT: /(.|\n)*/", *rules])


class ConstrainedParser:
    """Looks for no tags after the reasoning, since a JSON string may spell any of them."""

    def __init__(self, reasoning: ReplyParser | None) -> None:
        self._reasoning = reasoning
        self._has_reasoned = self.is_reasoning
        self._call: str | None = None
        self._is_answering = False

    @property
    def is_reasoning(self) -> bool:
        return self._reasoning is not None and self._reasoning.is_reasoning

    def feed(self, text: str, token_id: int | None = None) -> list[Part]:
        if self._reasoning is None:
            return self._after_reasoning(text)
        parts = self._reasoning.feed(text, token_id)
        self._has_reasoned = self._has_reasoned or self.is_reasoning or bool(parts)
        if not self._has_reasoned or self.is_reasoning:
            return parts
        texts = [part for part in parts + self._reasoning.finish() if isinstance(part, Text)]
        self._reasoning = None
        rest = "".join(part.text for part in texts if part.kind == "answer")
        return [*(part for part in texts if part.kind == "reasoning"), *self._after_reasoning(rest)]

    def finish(self, is_whole: bool = True) -> list[Part]:
        if self._reasoning is not None:
            return self._reasoning.finish(is_whole)
        if self._call is None:
            return []
        try:
            call = json.loads(self._call.removeprefix(_OPEN).removesuffix(_CLOSE))
        except ValueError:
            return [Text("answer", self._call)]
        return [ToolCall(call["name"], call["arguments"])]

    def _after_reasoning(self, text: str) -> list[Part]:
        if self._call is not None:
            self._call += text
            return []
        if not self._is_answering and (text := text.lstrip()).startswith(_OPEN[0]):
            self._call = text
            return []
        self._is_answering = self._is_answering or bool(text)
        return [Text("answer", text)] if text else []
