"""Turns a chat into a prompt, and a way to read the answer."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from kvfold.cache.sharing import shared_tokens
from kvfold.documents.conversion import Memo
from kvfold.errors import InvalidInput
from kvfold.text.attachments import Attachments, ImageFaults
from kvfold.text.calls import CHANNELS, Offer
from kvfold.text.conversation import CHARACTERS_THAT_NAME_A_CHAT, Chat, Message, Tool, text_of
from kvfold.text.folding import SOURCE, folded
from kvfold.text.grammars import Grammar
from kvfold.text.parts import Parser
from kvfold.text.prompts import END_OF_DOCUMENTS
from kvfold.text.recent import Recent
from kvfold.text.replies import reply_form
from kvfold.text.schemas import Schema
from kvfold.text.template import QUESTION
from kvfold.text.tokens import TooLong, encode_chat, encode_text, message_starts

MAX_VALUES = 100_000  # of JSON, in a chat's tools, arguments, schema and keywords together
_KEPT_BYTES = 64 << 20
_OUR_KEYWORDS = {"tokenizer", "messages", "tools", "add_generation_prompt", "continue_final_message", "context", "date"}
_OUR_KEYWORDS |= {"ids", "processor"}
_SHORTEST_BOUNDARY = 16


class Prompt(NamedTuple):
    token_ids: list[int]
    options: dict[str, Any]  # fields of the engine's request
    new_parser: Callable[[], Parser]
    message_starts: list[int]  # empty where they cannot be told


class ChatFormat:
    """One model's way to be spoken to."""

    def __init__(
        self,
        tokenizer: Any,
        context: int | None,
        thinking: bool = False,
        memory: Memo | None = None,
        encode_images: Callable[..., tuple[list[int], dict[str, Any]]] | None = None,
        image_faults: ImageFaults | None = None,
    ) -> None:
        self._tokenizer, self._context, self._thinking, self._memory = tokenizer, context, thinking, memory
        self._encode_images = encode_images
        self._form = reply_form(tokenizer)
        self._template = self._form.template
        self._recent = Recent(_KEPT_BYTES)  # files' texts and conversations' dates
        self._attachments = Attachments(self._recent, image_faults)

    def prompt(self, chat: Chat) -> Prompt:
        if not self._tokenizer.chat_template:
            raise InvalidInput("The model has no chat template. Use /v1/completions, or serve an instruction model.")
        if taken := sorted(_OUR_KEYWORDS & chat.keywords.keys()):
            raise InvalidInput(f"{taken[0]} is not a keyword of the chat template. Leave it out.")
        _check_size(chat)
        thinks = bool(chat.keywords.get("enable_thinking", self._thinking if chat.thinking is None else chat.thinking))
        keywords: dict[str, Any] = {"enable_thinking": thinks, "thinking": thinks, "date": self._date(chat)}
        if effort := self._template.effort(chat.effort, thinks):
            keywords["reasoning_effort"] = effort
        keywords |= chat.keywords
        ending: dict[str, Any] = {"add_generation_prompt": chat.opens_answer and not chat.continues}
        ending |= {"continue_final_message": True} if chat.continues else {}
        messages, tools = self._fitted(chat)
        options: dict[str, Any] = {"cache_salt": chat.cache_salt}
        starts: list[int] = []
        if all(isinstance(message["content"], str) for message in messages):
            ids = encode_chat(self._tokenizer, messages, tools, context=self._context, **keywords, **ending)
            with suppress(InvalidInput):
                starts = message_starts(self._tokenizer, ids, messages, tools, **keywords, **ending)
        elif self._encode_images is None:
            raise InvalidInput("This model does not read images. Leave them out, or serve a vision model.")
        else:
            encoded = self._encode_images(messages, tools, context=self._context, **keywords, **ending)
            ids, options["model_inputs"] = encoded
        options["boundaries"] = self._boundaries(ids, starts, messages, tools, keywords)
        prefill = text_of(chat.messages[-1]) if chat.continues else ""
        offer = _offer(chat)
        options |= self._form.request_fields(ids, chat.thinking_budget, prefill, offer is not None)
        options |= self._constraint(chat, offer, ids, thinks, prefill)
        new_parser = partial(self._form.parser, ids, offer, prefill, chat.json_schema)
        return Prompt(ids, options, new_parser, _starts_of_given(chat, messages, starts))

    def _fitted(self, chat: Chat) -> tuple[list[Message], list[Tool] | None]:
        """The messages and the tools for the template. It tells the model about the tools wherever it can."""
        template, form = self._template, self._form
        messages = self._attachments.read(chat.messages, chat.cache_salt)
        tools = [tool for tool in chat.tools if tool["function"]["name"] not in chat.deferred_tools]
        is_native = form.reads_own_calls
        if tools and template.tool_prompt and (is_native or template.call_style is None):
            listed = tools if template.shows_definitions else list(map(_inlined, tools))
            if template.rendered([QUESTION], listed):  # some fail on a schema that they did not expect
                return folded(messages, template, form.calls, is_native, listed, True), listed
        described = () if chat.tool_choice == "none" else tools
        return folded(messages, template, form.calls, is_native, described, False), None

    def _constraint(
        self, chat: Chat, offer: Offer | None, ids: list[int], thinks: bool, prefill: str
    ) -> dict[str, Any]:
        """The request's fields that hold the answer to its schema, and calls to theirs."""
        form, must_call = self._form, chat.tool_choice == "required"
        schema = None if must_call or chat.json_schema is None else Schema(chat.json_schema)
        if schema is None and not (offer and offer.is_enforced):
            return {}
        grammar, tags, state = Grammar(form.markers), form.tags, form.state(ids, prefill)
        if schema and prefill and state == "answer":
            start = encode_text(self._tokenizer, prefill.lstrip())
            return {
                "grammar": grammar.whole('" "? ' + grammar.json(schema.enforceable(schema.root), prefill)),
                "grammar_start": start,
            }
        has_headers = bool(tags and tags.next_header)
        may_reason = tags and (state == "reasoning" or (state == "start" and (thinks or has_headers)))
        if schema and not (may_reason or offer):
            return {"json_schema": schema.enforceable(schema.root)}
        lead = grammar.literal(tags.answer_opening) if tags and state != "answer" else ""
        answers = [f"{lead} {grammar.json(schema.enforceable(schema.root))}"] if schema else []
        is_free = not (schema or must_call)
        if offer:
            strict = chat.strict_tools
            schemas = {
                name: (Schema(x), (must_call and not strict) or name in strict) for name, x in offer.schemas.items()
            }
            if form.calls is CHANNELS:
                between = grammar.literal(f"{tags.closing}{tags.next_header}") if tags and state == "answer" else ""
                answers.append(f"{between} {grammar.calls(form.calls, schemas, False)}")
                answers += [f"{lead} {grammar.text('<|channel|>')}?"] * is_free
            else:
                answers.append(f"{lead} {grammar.calls(form.calls, schemas, is_free and chat.many_calls, is_free)}")
        thought = grammar.reasoning(tags, state == "reasoning") if tags and may_reason else ""
        return {"grammar": grammar.whole(f"{thought} ({' | '.join(answers)})")}

    def _boundaries(
        self, ids: list[int], starts: list[int], messages: Sequence[Message], tools: Any, keywords: dict[str, Any]
    ) -> list[int]:
        """Where other prompts may part from this one: at each message, and at the answer, which may be rewritten."""

        def encode(messages: Sequence[Message], tools: Any = None, **more: Any) -> list[int]:
            return encode_chat(self._tokenizer, messages, tools, context=self._context, **keywords, **more)

        last = messages[-1]
        document, _, question = text_of(last).rpartition("\n\n") if last["role"] == "user" else ("", "", "")
        if document.endswith(END_OF_DOCUMENTS.rstrip()):
            question = END_OF_DOCUMENTS + question
        try:
            ends = set(starts[messages[0]["role"] == "system" :])
            if not starts:
                ends.add(shared_tokens(ids, encode([*messages[: messages[0]["role"] == "system"], QUESTION], tools)))
            if len(document) > CHARACTERS_THAT_NAME_A_CHAT > len(question):  # other questions may take its place
                ending = encode([{"role": "user", "content": f"a\n\n{question}"}])
            else:
                asked = encode([QUESTION])
                ending = asked[shared_tokens(asked, encode([QUESTION], add_generation_prompt=False)) :]
        except InvalidInput:
            return []
        ends.add(min(len(ids) - shared_tokens(ids[::-1], ending[::-1]), len(ids) - 1))
        return sorted(end for end in ends if _SHORTEST_BOUNDARY <= end < len(ids))

    def _date(self, chat: Chat) -> datetime | None:
        """A conversation keeps the date on which it began, or its first tokens would change at midnight.

        It goes on from an earlier request only if it holds all of that. Made-up examples never came as one.
        """
        if "strftime_now" not in self._template.source:
            return None
        end = len(chat.messages) - chat.continues
        answers = [index for index, message in enumerate(chat.messages[:end]) if message["role"] == "assistant"]
        began = None
        if answers:
            key = _key_of(chat, answers[-1])
            began = (self._memory and self._memory.get("began", key)) or self._recent.get(chat.cache_salt, key)
        began, key = began or datetime.now().astimezone().isoformat(), _key_of(chat, end)
        self._recent.put(chat.cache_salt, key, began)
        if self._memory and chat.may_store:
            self._memory.put(began, "began", key)
        return datetime.fromisoformat(began)


def check_fits(ids: Sequence[int], context: int | None) -> None:
    if context is not None and len(ids) > context:
        message = f"The prompt has {len(ids):,} tokens, and the model's context is {context:,}. Shorten it."
        raise TooLong(message, len(ids), context)


def _key_of(chat: Chat, end: int) -> str:
    texts = [text_of(message) for message in chat.messages[:end] if message["role"] in ("user", "tool")]
    return hashlib.sha256(json.dumps([chat.cache_salt, texts]).encode()).hexdigest()


def _offer(chat: Chat) -> Offer | None:
    functions = [] if chat.tool_choice == "none" else [tool["function"] for tool in chat.tools]
    allowed = chat.allowed_tools
    schemas = {x["name"]: x.get("parameters", {}) for x in functions if allowed is None or x["name"] in allowed}
    if chat.tool_choice == "required" and not schemas:
        raise InvalidInput("tool_choice asks for a tool that is not in tools, or is hosted. Add it there.")
    only_at_start = chat.tool_choice == "required" or chat.json_schema is not None
    is_enforced = only_at_start or allowed is not None or any(name in schemas for name in chat.strict_tools)
    return Offer(schemas, is_enforced, only_at_start) if schemas else None


def _inlined(tool: Tool) -> Tool:
    function = tool["function"]
    return {**tool, "function": {**function, "parameters": Schema(function.get("parameters", {})).inlined()}}


def _starts_of_given(chat: Chat, messages: Sequence[Message], starts: list[int]) -> list[int]:
    """A message that was folded into another begins where that does."""
    known = {message[SOURCE]: start for message, start in reversed(list(zip(messages, starts, strict=False)))}
    return list(accumulate((known.get(index, 0) for index in range(len(chat.messages))), max)) if starts else []


def _check_size(chat: Chat) -> None:
    """Every value is visited each time that the template runs."""
    values: list[Any] = [*chat.tools, chat.json_schema, chat.keywords, *(x.get("tool_calls") for x in chat.messages)]
    for value in values:  # it grows meanwhile
        values += value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
        if len(values) > MAX_VALUES:
            raise InvalidInput(
                f"The tools, calls, schema and chat_template_kwargs hold over {MAX_VALUES:,} values. Send fewer."
            )
