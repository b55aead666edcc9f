"""What a chat template can show, found out by rendering small conversations with it."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from kvfold.errors import InvalidInput
from kvfold.text.calls import CHANNELS, FORMS, CallForm, Offer
from kvfold.text.conversation import EFFORTS, Message
from kvfold.text.parts import ToolCall
from kvfold.text.tokens import render_chat

QUESTION: Message = {"role": "user", "content": "27182818"}
PROBED_CALL = ToolCall("probed_tool", {"text": 'it\'s "a"\n\\n.', "count": 16180339})
_FIELDS = {"text": {"type": "string", "description": "a"}, "count": {"type": "integer", "description": "b"}}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": ["text"], "$defs": {"A": {"title": "probed_type"}}}
PROBED_OFFER = Offer({PROBED_CALL.name: _SCHEMA})
PROBED_TOOLS = [{"type": "function", "function": {"name": "probed_tool", "description": "c", "parameters": _SCHEMA}}]
_ROLES = {"s": "system", "u": "user", "t": "tool"}


class CallStyle(NamedTuple):
    """How a template wants to be given earlier calls."""

    arguments_as_text: bool = False
    short_ids: bool = False

    def applied(self, message: Message) -> Message:
        def styled(call: dict[str, Any]) -> dict[str, Any]:
            function = dict(call["function"])
            if self.arguments_as_text:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            return {"id": self._id(call.get("id", "")), "type": "function", "function": function}

        if message["role"] == "tool":
            return message | {"tool_call_id": self._id(message.get("tool_call_id", ""))}
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": list(map(styled, calls))}
        return message

    def _id(self, given: str) -> str:
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9] if self.short_ids else given


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.source = tokenizer, str(tokenizer.chat_template)
        self._shown: dict[str, bool] = {}

    def rendered(self, messages: Sequence[Message], tools: Any = None, **keywords: Any) -> str:
        """Empty if the template refuses."""
        keywords = {"add_generation_prompt": messages[-1]["role"] != "assistant"} | keywords
        try:
            return render_chat(self._tokenizer, messages, tools, **keywords)
        except InvalidInput:
            return ""

    def after_question(self, messages: Sequence[Message], tools: Any = None, **keywords: Any) -> str:
        return self.rendered([QUESTION, *messages], tools, **keywords).partition(QUESTION["content"])[2]

    @cached_property
    def tool_prompt(self) -> str:
        """Empty if the template lists no tools."""
        return text if PROBED_CALL.name in (text := self.rendered([QUESTION], PROBED_TOOLS)) else ""

    @property
    def shows_definitions(self) -> bool:
        """Some templates rewrite a schema, and leave out what its references point to."""
        return "probed_type" in self.tool_prompt

    @cached_property
    def call_style(self) -> CallStyle | None:
        """None if it does not write calls."""
        styles = (CallStyle(*x) for x in product((False, True), repeat=2))
        return next((x for x in styles if self._shows("uct", x)), None)

    def written_call(self, with_result: bool = False, call: ToolCall = PROBED_CALL) -> str:
        """What follows the question if the answer is that call."""
        if (style := self.call_style) is None:
            return ""
        calls = [{"id": "a", "function": call._asdict()}]
        answer: Message = {"role": "assistant", "content": "", "tool_calls": calls}
        result = {"role": "tool", "content": "b", "tool_call_id": "a", "name": PROBED_CALL.name}
        return self.after_question(list(map(style.applied, [answer, result][: 1 + with_result])), PROBED_TOOLS)

    @cached_property
    def call_form(self) -> CallForm | None:
        """The one that it writes. DeepSeek V3's first template spells one, in a branch that no message can reach."""
        if self.call_style:
            return self.written_form
        tags = ((form, re.findall(r"<[^<>]+>|```\w*", form.call + "".join(form.around))) for form in FORMS)
        return next((form for form, each in tags if each and all(tag in self.source for tag in each)), None)

    @cached_property
    def written_form(self) -> CallForm | None:
        """The one that reads back what the template writes."""
        return self._form_of(PROBED_CALL) or self._form_of(ToolCall(PROBED_CALL.name, {"text": "a"}))

    def _form_of(self, call: ToolCall) -> CallForm | None:
        text = self.written_call(False, call) or self.written_call(True, call)
        if f"to=functions.{PROBED_CALL.name}" in text:
            return CHANNELS
        forms = [form for form in FORMS if call in form.read(text[text.find(form.opening) :], PROBED_OFFER, True)]
        exact = [form for form in forms if PROBED_CALL.name + form.pieces[1] in text]
        return next(iter(exact or [form for form in forms if not form.is_bare]), None)

    @cached_property
    def drops_images_of_results(self) -> bool:
        """Although it shows a user's."""
        text = {"type": "text", "text": QUESTION["content"]}
        parts, call = [text, {"type": "image"}, text], {"id": "a", "function": PROBED_CALL._asdict()}
        pieces = self.rendered([{"role": "user", "content": parts}]).split(QUESTION["content"])
        mark = pieces[1].strip() if len(pieces) == 3 else ""
        messages: list[Message] = [
            {"role": "user", "content": [text]},
            {"role": "assistant", "content": [], "tool_calls": [call]},
            {"role": "tool", "content": parts, "tool_call_id": "a", "name": PROBED_CALL.name},
        ]
        return mark not in self.rendered(list(map((self.call_style or CallStyle()).applied, messages)))

    def shows(self, *shapes: str) -> bool:
        """Whether every text of such conversations comes out, in order.

        A shape has a letter for each message: system, user, assistant, an empty one, tool, a call, two Calls, and
        x for text with a call.
        """
        for shape in shapes:
            if shape not in self._shown:
                self._shown[shape] = self._shows(shape, self.call_style or CallStyle())
        return all(self._shown[shape] for shape in shapes)

    def _shows(self, shape: str, style: CallStyle) -> bool:
        messages: list[Message] = []
        ordered, anywhere, unanswered = list[str](), list[str](), list[str]()
        for index, letter in enumerate(shape):
            content = "" if letter in "ecC" else f"314159{index:02}"
            message: Message = {"role": _ROLES.get(letter, "assistant"), "content": content}
            messages.append(message)
            ordered += [content] * bool(content)
            if letter == "t":
                message |= {"name": PROBED_CALL.name, "tool_call_id": unanswered.pop(0) if unanswered else "a"}
            for number in range({"c": 1, "x": 1, "C": 2}.get(letter, 0)):
                anywhere.append(value := f"141421{index:02}{number}")
                unanswered.append(identifier := f"call_of_any_length_{index}_{number}")
                function = {"name": PROBED_CALL.name, "arguments": {"text": value}}
                message.setdefault("tool_calls", []).append({"id": identifier, "function": function})
        text = self.rendered(list(map(style.applied, messages)), PROBED_TOOLS if anywhere else None)
        places = [text.find(x) for x in ordered]
        return -1 not in places and places == sorted(places) and all(x in text for x in anywhere)

    def effort(self, wanted: str | None, thinks: bool) -> str | None:
        """The nearest `reasoning_effort` that the template knows. None leaves it to the template."""
        known = self._efforts
        if "none" in known and (wanted is None or not thinks):  # then it is the switch too
            wanted = "high" if thinks else "none"
        if wanted is None or wanted in known:
            return wanted
        levels = [x for x in reversed(known) if x != "none"]
        return min(levels, key=lambda x: abs(EFFORTS.index(x) - EFFORTS.index(wanted)), default=None)

    @cached_property
    def _efforts(self) -> list[str]:
        if "reasoning_effort" not in self.source:
            return []
        named = [x for x in EFFORTS if f"'{x}'" in self.source or f'"{x}"' in self.source]
        levels = named if len(named) > 1 else ["low", "medium", "high"]  # it prints any, and models know these
        return [x for x in levels if self.rendered([QUESTION], reasoning_effort=x, enable_thinking=x != "none")]
