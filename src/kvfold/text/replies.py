"""Reads a model's answer back into reasoning, text and calls, in the form that its chat template writes."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from kvfold.text.calls import COMMON, LFM, CallForm, Offer
from kvfold.text.declared import DeclaredForm
from kvfold.text.markers import markers_of
from kvfold.text.parts import Parser, Part, Text, ToolCall
from kvfold.text.reasoning import KNOWN_TAGS, THINK, ChannelSplitter, Splitter, State, Tags
from kvfold.text.schemas import Schema
from kvfold.text.stream import Reasoning, start_of_partial
from kvfold.text.template import PROBED_CALL, PROBED_OFFER, PROBED_TOOLS, QUESTION, Template
from kvfold.text.tokens import encode_text

__all__ = ["Parser", "Part", "ReplyForm", "Text", "ToolCall", "reply_form", "sampling_defaults"]

_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_TOKENS_THAT_OPEN_A_REPLY = 32
_THOUGHT = "69314718"
_ANSWER = {"role": "assistant", "content": "57721566"}


def sampling_defaults(model: Any) -> dict[str, Any]:
    """The sampling controls that the checkpoint's authors chose."""
    chosen = model.generation_config.to_diff_dict()
    return {name: chosen[name] for name in _SAMPLING_FIELDS if chosen.get(name) is not None}


class ReplyForm:
    """How one model marks the parts of an answer, and its end. Get it from `reply_form`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.template = tokenizer, Template(tokenizer)
        self.markers = markers_of(tokenizer).ids
        self.tags = self._tags()
        # The first LFM2 templates write no call.
        usual = LFM if LFM.opening in self.markers or "<|tool_list_start|>" in self.markers else COMMON
        self.calls: CallForm = self.template.call_form or usual
        self._declared = self._declared_form()
        spelled = f"{self.tags} {self.calls} {self._declared and self._declared.spelling}"
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = {number: text for number, text in special.items() if text not in spelled}
        self._skips_special = len(self._hidden) == len(special)  # no special token sets a part apart

    @property
    def reads_own_calls(self) -> bool:
        return self.template.written_form is not None or bool(self._declared and self._declared.reads_calls)

    @cached_property
    def end_tokens(self) -> list[int]:
        """The tokenizer's end token, and the markers that the template writes right after an answer or a call."""
        template = self.template
        endings = [
            template.after_question(x).partition(_ANSWER["content"])[2] for x in ([_ANSWER], [_ANSWER, QUESTION])
        ]
        if template.written_form:
            written = template.written_call(with_result=True).partition(str(PROBED_CALL.arguments["count"]))[2]
            closing = (self.calls.around[1] or self.calls.pieces[2] or "}").split()[-1]
            endings.append(written.partition(closing)[2].lstrip("}"))
        firsts = (max(filter(x.lstrip().startswith, self.markers), key=len, default="") for x in endings)
        reasoned = template.after_question([_ANSWER | {"reasoning_content": _THOUGHT}], enable_thinking=True)
        within = f"{self.tags} {self.calls} " + reasoned.partition(_THOUGHT)[2].partition(_ANSWER["content"])[0]
        ids = {self.markers[x] for x in firsts if x and x not in within}
        return sorted(ids | {self._tokenizer.eos_token_id} - {None})

    def request_fields(
        self, prompt: Sequence[int], budget: int | None = None, prefill: str = "", may_call: bool = False
    ) -> dict[str, Any]:
        """What an engine's request needs, so that its answer ends with the turn and can be read."""
        fields = {"skip_special_tokens": self._skips_special, "stop_token_ids": self.end_tokens}
        if not (tags := self.tags) or (state := self.state(prompt, prefill)) == "answer":
            return fields
        closing = self._end_of_thought if tags == THINK else tags.closing
        closing += tags.next_header + ("" if may_call else tags.answer_opening)
        reasoning = Reasoning(
            "" if state == "reasoning" else tags.opening.lstrip(),
            tags.closing,
            tags.answer_opening,
            budget,
            () if budget is None else tuple(self._encoded(closing)),
        )
        return fields | {"reasoning": reasoning}

    def state(self, prompt: Sequence[int], prefill: str = "") -> State:
        """Where in its answer the prompt leaves the model. `prefill` is what of the answer it holds."""
        tags = self.tags
        if prefill:
            is_open = tags and prefill.lstrip().startswith(tags.opening) and tags.closing not in prefill
            return "reasoning" if is_open else "answer"
        return "reasoning" if tags and self._ending(prompt).rstrip().endswith(tags.opening) else "start"

    def parser(
        self,
        prompt: Sequence[int],
        offer: Offer | None = None,
        prefill: str = "",
        answer_schema: Mapping[str, Any] | None = None,
    ) -> Parser:
        if self._declared and answer_schema is None and not (offer and offer.is_enforced):
            return self._declared.parser(self._tokenizer.decode(prompt), offer, self._hidden)
        kind = ChannelSplitter if self.tags and self.tags.next_header else Splitter
        splitter = kind(self.tags, self.state(prompt, prefill), self._lead(self._ending(prompt)))
        has_sets = answer_schema and not prefill and '"uniqueItems"' in json.dumps(answer_schema)
        return _Parser(splitter, self.calls, offer, self._hidden, Schema(answer_schema or {}) if has_sets else None)

    def _ending(self, prompt: Sequence[int]) -> str:
        return str(self._tokenizer.decode([int(x) for x in prompt[-_TOKENS_THAT_OPEN_A_REPLY:]]))

    def _lead(self, ending: str) -> str:
        """The white space that belongs between a prompt with that ending and its answer."""
        before = self._before_answer
        if ending != ending.rstrip():
            return ""
        if (stem := before.rstrip()) != before and ending.endswith(stem[-8:]):
            return before[len(stem) :]
        return " " if self._marks_first_word else ""

    @cached_property
    def _end_of_thought(self) -> str:
        """With the line breaks that the template writes around the tag. Without them, a model may not answer."""
        reasoned = self.template.after_question([_ANSWER | {"reasoning_content": _THOUGHT}], enable_thinking=True)
        skipped = self.template.after_question([], enable_thinking=False)
        found = re.search(rf"\n?{THINK.closing}\n{{0,2}}", reasoned + skipped)
        return found[0] if found else THINK.closing

    @cached_property
    def _before_answer(self) -> str:
        return self.template.after_question([_ANSWER]).partition(_ANSWER["content"])[0]

    @cached_property
    def _marks_first_word(self) -> bool:
        """SentencePiece gives the first word of a text a space too."""
        ids = encode_text(self._tokenizer, "a")
        return bool(ids) and " " in self._tokenizer.decode(ids + ids) and " " not in self._tokenizer.decode(ids)

    def _encoded(self, text: str) -> list[int]:
        """As it would follow other text."""
        lead = encode_text(self._tokenizer, "0")
        ids = list(self._tokenizer.encode("0" + text, add_special_tokens=False))
        return ids[len(lead) :] if ids[: len(lead)] == lead else ids

    def _tags(self) -> Tags | None:
        """Those that the template spells, or else those that the vocabulary has."""
        for text in (self.template.source, " ".join(self.markers)):
            for tags in KNOWN_TAGS:
                if tags.next_header:
                    is_used = "<|message|>" in text and tags.closing in text
                else:
                    is_used = tags.opening in text or tags.closing in text
                if is_used:
                    return tags
        return None

    def _declared_form(self) -> DeclaredForm | None:
        """A tokenizer may describe its answers for transformers' parser. That serves forms that are not known here."""
        description, template = getattr(self._tokenizer, "response_template", None), self.template
        if not description or template.call_form:
            return None
        form = DeclaredForm(description)
        if not form.is_for(asked := template.rendered([QUESTION], PROBED_TOOLS)):
            return None
        parser = form.parser(asked, PROBED_OFFER, {})
        reply = template.written_call().removeprefix(asked.partition(QUESTION["content"])[2])
        form.reads_calls = PROBED_CALL in parser.feed(reply) + parser.finish()
        return form if form.reads_calls or (form.has_reasoning and not self.tags) else None


def reply_form(tokenizer: Any) -> ReplyForm:
    return _reply_form(tokenizer, markers_of(tokenizer).basis)


@lru_cache(4)
def _reply_form(tokenizer: Any, basis: object) -> ReplyForm:
    return ReplyForm(tokenizer)


class _Parser:
    """From the opening of a call on, all is held until the answer ends, since later text can change its reading."""

    def __init__(
        self,
        splitter: Splitter,
        form: CallForm,
        offer: Offer | None,
        hidden: Mapping[int, str],
        with_sets: Schema | None,
    ) -> None:
        self._splitter, self._form, self._offer, self._hidden = splitter, form, offer, hidden
        self._with_sets = with_sets  # the answer's schema, if it has to be whole before repeats can be dropped
        self._held: list[str] = []
        self._is_holding, self._has_text = with_sets is not None, False

    @property
    def is_reasoning(self) -> bool:
        return self._splitter.state == "reasoning"

    def feed(self, text: str, token_id: int | None = None) -> list[Part]:
        if token_id is not None and token_id in self._hidden:
            text = text.replace(self._hidden[token_id], "")
        return self._parts(self._splitter.feed(text))

    def finish(self, is_whole: bool = True) -> list[Part]:
        parts = self._parts(self._splitter.feed("", is_last=True))
        text, offer, self._held = "".join(self._held), self._offer, []
        if offer and self._is_holding and (not self._with_sets or text.startswith(self._form.opening)):
            found = self._form.read(text, offer, is_whole)
            return parts + (_without_repeats(found, offer, text) if offer.is_enforced else found)
        if self._with_sets and is_whole:
            with suppress(ValueError, RecursionError):
                value = json.loads(text)
                distinct = self._with_sets.without_repeats(value)
                text = text if distinct == value else json.dumps(distinct, ensure_ascii=False)
        return parts + [Text("answer", text)] * bool(text)

    def _parts(self, texts: list[Text]) -> list[Part]:
        shown = (x if x.kind == "reasoning" else Text("answer", self._before_calls(x.text)) for x in texts)
        return [part for part in shown if part.text]

    def _before_calls(self, text: str) -> str:
        if self._is_holding:
            self._held.append(text)
            return ""
        offer, opening = self._offer, self._form.opening
        only_at_start = offer is not None and (offer.only_at_start or self._form.is_bare)
        if offer is None or (only_at_start and self._has_text):
            return text
        text = "".join(self._held) + text
        start = text.find(opening)
        self._is_holding = start >= 0
        shown = text[: start if self._is_holding else start_of_partial(text, [opening])].rstrip("\n")
        if not (self._has_text or shown.strip()):
            shown = ""
        elif only_at_start:
            shown, self._is_holding = text, False
        self._held, self._has_text = [text[len(shown) :]], self._has_text or bool(shown)
        return shown


def _without_repeats(parts: list[Part], offer: Offer, text: str) -> list[Part]:
    try:
        return [
            x._replace(arguments=Schema(offer.schemas.get(x.name, {})).without_repeats(x.arguments))
            if isinstance(x, ToolCall)
            else x
            for x in parts
        ]
    except ValueError:
        return [Text("answer", text)]
