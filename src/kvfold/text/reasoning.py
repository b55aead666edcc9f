"""Tells an answer's reasoning from the rest, as the text arrives."""

import re
from typing import Literal, NamedTuple

from kvfold.text.calls import CHANNELS
from kvfold.text.parts import Text
from kvfold.text.stream import start_of_partial


class Tags(NamedTuple):
    """What a model writes around its reasoning."""

    opening: str
    closing: str
    # In a format of channels, each part of an answer is a message with a header.
    next_header: str = ""
    answer_opening: str = ""


THINK = Tags("<think>", "</think>")
KNOWN_TAGS = (
    Tags("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"),  # gpt-oss
    Tags(" to=self<|message|>", "<|eom|>", "<|start|>assistant", " to=user<|message|>"),
    THINK,
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<|channel>thought", "<channel|>"),  # Gemma 4
    Tags("<seed:think>", "</seed:think>"),
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),
)

State = Literal["start", "reasoning", "gap", "answer"]
_BODY = "<|message|>"
_LONGEST_HEADER = 400


class Splitter:
    """Reasoning counts only at the start, so that an answer which mentions the tag does not vanish into it."""

    def __init__(self, tags: Tags | None, state: State, lead: str = "") -> None:
        """`lead` is the white space that the template writes before an answer."""
        self.state, self._tags, self._lead = state, tags, lead
        self._held = ""
        self._has_reasoned = False

    def feed(self, text: str, is_last: bool = False) -> list[Text]:
        text, self._held = self._held + text, ""
        parts: list[Text] = []
        if self.state == "start":
            opening, begun = self._tags.opening if self._tags else "", text.lstrip()
            if opening and begun.startswith(opening):
                text, self.state = begun[len(opening) :], "reasoning"
            elif ((opening and opening.startswith(begun)) or self._lead.startswith(text)) and not is_last:
                text, self._held = "", text
            else:
                text, self.state = text.removeprefix(self._lead), "answer"
        if self.state == "reasoning" and self._tags:
            parts, text, is_closed = self._until(self._tags.closing, text, is_last)
            if is_closed:  # models follow this one tag with blank lines, whatever their template does
                self.state = "gap" if self._tags == THINK else "answer"
        if self.state == "gap" and (text := text.lstrip("\n")):
            self.state = "answer"
        return parts + [Text("answer", text)] * bool(text)

    def _until(self, closing: str, text: str, is_last: bool) -> tuple[list[Text], str, bool]:
        """What comes before the tag, what comes after it, and whether it came. Reasoning loses its outer space."""
        body, tag, rest = text.partition(closing)
        if not (tag or is_last):
            body = text[: start_of_partial(text, [closing])]
        shown = body.rstrip() if self.state == "reasoning" else body
        self._held = "" if tag else text[len(shown) :]
        if self.state != "reasoning":
            return [Text("answer", shown)] * bool(shown), rest, bool(tag)
        shown = shown if self._has_reasoned else shown.lstrip()
        self._has_reasoned = self._has_reasoned or bool(shown)
        return [Text("reasoning", shown)] * bool(shown), rest, bool(tag)


class ChannelSplitter(Splitter):
    """A message to a tool is passed on as part of the answer, with its header in one order."""

    def feed(self, text: str, is_last: bool = False) -> list[Text]:
        assert self._tags
        text, self._held = self._held + text, ""
        parts: list[Text] = []
        while text:
            if self.state in ("reasoning", "answer"):
                found, text, is_closed = self._until(self._tags.closing, text, is_last)
                parts, self.state = parts + found, "gap" if is_closed else self.state
                continue
            header, has_body, body = text.partition(_BODY)
            is_header = header.lstrip()[:1] in ("", "<") or " to=".startswith(header[:4])
            if not is_header or len(header) > _LONGEST_HEADER + len(_BODY) * (not has_body):
                self.state = "answer"
            elif not has_body:
                text, self._held = "", text
            elif tool := re.search(r"to=functions\.([^\s<]+)", header):
                text, self.state = CHANNELS.pieces[0] + tool[1] + CHANNELS.pieces[1] + body, "answer"
            else:
                text, self.state = body, "reasoning" if re.search(r"\|>analysis|to=self", header) else "answer"
        return parts
