"""Turns a chat into a prompt and a way to read the reply. Every chat protocol translates to a `Chat`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from xxhash import xxh3_64_hexdigest

from kvfold.cache.sharing import shared_tokens
from kvfold.documents.conversion import Memo
from kvfold.errors import InvalidInput
from kvfold.hf.images.chat import encode_image_chat
from kvfold.server.constrained import ConstrainedParser, reply_grammar
from kvfold.text.replies import ReplyForm, ReplyParser, ToolCall
from kvfold.text.tokens import encode_chat

Message = dict[str, Any]

_OUR_KEYWORDS = {"tokenizer", "messages", "tools", "add_generation_prompt", "continue_final_message", "context", "date"}
CHARACTERS_THAT_NAME_A_CHAT = 1024
_SHORTEST_BOUNDARY = 16
_QUESTION: Message = {"role": "user", "content": "a"}
_TOOL_INSTRUCTIONS = (
    "You can call these tools:\n{}\n\n"
    'To call one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call> and wait for its result.'
)


@dataclass(frozen=True)
class Chat:
    """Messages and tools are in transformers' form. A message's content is a string, unless it has images."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None  # the one that a required call must go to
    json_schema: Mapping[str, Any] | None = None
    thinking: bool | None = None  # None leaves it to the server
    continues: bool = False  # the reply goes on from the last message
    keywords: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    cache_salt: str | None = None


class Prompt(NamedTuple):
    token_ids: list[int]
    options: dict[str, Any]  # fields of the engine's request
    new_parser: Callable[[], ReplyParser | ConstrainedParser]


class ChatFormat:
    """One model's chat template, with what it can show and what its replies look like."""

    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        context: int | None,
        thinking: bool = False,
        memory: Memo | None = None,
        processor: Any = None,
    ) -> None:
        self._processor = processor  # for images
        self._tokenizer, self._context, self._thinking, self._memory = tokenizer, context, thinking, memory
        self._form = ReplyForm(tokenizer, config, tokenizer.decode(self._sample([_QUESTION])))
        self._knows_tools = self._shows_tools_readably()
        self._prints_date = "strftime_now" in str(tokenizer.chat_template)

    def prompt(self, chat: Chat) -> Prompt:
        if not self._tokenizer.chat_template:
            raise InvalidInput("The model has no chat template. Use /v1/completions, or serve an instruction model.")
        if taken := sorted(_OUR_KEYWORDS & chat.keywords.keys()):
            raise InvalidInput(f"{taken[0]} is not a keyword of the chat template. Leave it out.")
        thinks = bool(chat.keywords.get("enable_thinking", self._thinking if chat.thinking is None else chat.thinking))
        keywords = {"enable_thinking": thinks, "thinking": thinks, "date": self._date(chat), **chat.keywords}
        if not self._knows_tools:
            messages, tools = _with_tools_as_text(chat), None
        else:
            messages, tools = list(chat.messages), list(chat.tools) or None

        def encode(messages: Sequence[Message], **more: Any) -> list[int]:
            return encode_chat(self._tokenizer, messages, tools, context=self._context, **keywords, **more)

        ending = {"add_generation_prompt": False, "continue_final_message": True} if chat.continues else {}
        options: dict[str, Any] = {"cache_salt": chat.cache_salt, "skip_special_tokens": self._form.skips_special}
        if all(isinstance(message["content"], str) for message in messages):
            ids = encode(messages, **ending)
        elif self._processor is None:
            raise InvalidInput("This model does not read images. Leave them out, or serve a vision model.")
        else:
            ids, options["model_inputs"] = encode_image_chat(
                self._processor, messages, tools, context=self._context, **keywords, **ending
            )
        options["boundaries"] = self._boundaries(ids, messages, encode)
        offered = [] if chat.tool_choice == "none" else _offered(chat)
        if chat.json_schema is None and chat.tool_choice != "required":
            return Prompt(ids, options, lambda: self._form.parser(ids, offered, not self._knows_tools))
        is_open, tags = self._form.parser(ids, ()).is_reasoning, self._form.reasoning_tags
        reasoning = tags if tags and (is_open or thinks) else None
        answer = None if chat.tool_choice == "required" else chat.json_schema
        if reasoning or offered:
            grammar = reply_grammar(self._tokenizer, answer, offered, reasoning, is_open)
            options |= {"grammar": grammar, "skip_special_tokens": False}
        else:
            options["json_schema"] = answer
        return Prompt(ids, options, lambda: ConstrainedParser(self._form.parser(ids, ()) if reasoning else None))

    def _boundaries(self, ids: list[int], messages: Sequence[Message], encode: Callable[..., list[int]]) -> list[int]:
        """Where other conversations part from this one, and where its next turn may: a template can rewrite a reply."""
        opening = [message for message in messages[:1] if message["role"] == "system"]
        document, _, question = _text_of(messages[-1]).rpartition("\n\n")
        try:
            asked = encode([*opening, _QUESTION])
            if messages[-1]["role"] == "user" and len(document) > CHARACTERS_THAT_NAME_A_CHAT > len(question):
                ending = encode([{"role": "user", "content": f"a\n\n{question}"}])  # other questions may take its place
            else:
                ending = asked[shared_tokens(asked, encode([*opening, _QUESTION], add_generation_prompt=False)) :]
        except InvalidInput:
            return []
        ends = {shared_tokens(ids, asked), len(ids) - shared_tokens(ids[::-1], ending[::-1])}
        return sorted(end for end in ends if _SHORTEST_BOUNDARY <= end < len(ids))

    def _date(self, chat: Chat) -> datetime | None:
        """A conversation keeps the date on which it began, or its first tokens would change at midnight."""
        if not self._prints_date or self._memory is None:
            return None
        key = "began", opening_of(chat)
        is_new = all(message["role"] != "assistant" for message in chat.messages)
        if is_new or not (began := self._memory.get(*key)):
            self._memory.put(began := datetime.now().astimezone().isoformat(), *key)
        return datetime.fromisoformat(began)

    def _sample(self, messages: Sequence[Message], tools: Any = None, **options: Any) -> list[int]:
        try:
            return encode_chat(self._tokenizer, messages, tools, **options)
        except InvalidInput:
            return []

    def _shows_tools_readably(self) -> bool:
        """Whether the template lists tools, and writes a call in a form that the parser reads back."""
        schema = {"type": "object", "properties": {"b": {"type": "string", "description": "b"}}, "required": ["b"]}
        tools = [{"type": "function", "function": {"name": "probed_tool", "description": "c", "parameters": schema}}]
        call = {"id": "call12345", "type": "function", "function": {"name": "probed_tool", "arguments": {"b": "c"}}}
        asked = self._sample([_QUESTION], tools)
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        answered = self._sample([_QUESTION, reply], tools, add_generation_prompt=False)
        shared = shared_tokens(asked, answered)
        if "probed_tool" not in self._tokenizer.decode(asked):
            return False
        parser = self._form.parser(answered[:shared], tools)
        if parser.is_reasoning:  # an earlier turn may be written with no reasoning
            parser.feed((self._form.reasoning_tags or ("", ""))[1])
        parts = parser.feed(self._tokenizer.decode(answered[shared:])) + parser.finish()
        return ToolCall("probed_tool", {"b": "c"}) in parts


def opening_of(chat: Chat) -> str:
    """What all the turns of a conversation have in common, and so do questions that follow one long document."""
    first = next((index for index, message in enumerate(chat.messages) if message["role"] == "user"), 0)
    texts = [_text_of(message)[:CHARACTERS_THAT_NAME_A_CHAT] for message in chat.messages[: first + 1]]
    return json.dumps([chat.cache_salt, texts])


def _text_of(message: Message) -> str:
    """An image counts as its checksum."""
    if isinstance(content := message["content"], str):
        return content
    return "".join(part["text"] if "text" in part else xxh3_64_hexdigest(part["image"]) for part in content)


def _chained(*contents: str | list[Any]) -> str | list[Any]:
    if all(isinstance(content, str) for content in contents):
        return "".join(map(str, contents))
    return [part for x in contents for part in ([{"type": "text", "text": x}] if isinstance(x, str) else x)]


def _offered(chat: Chat) -> list[Mapping[str, Any]]:
    tools = [tool for tool in chat.tools if chat.only_tool in (None, tool["function"]["name"])]
    if chat.tool_choice == "required" and not tools:
        raise InvalidInput("tool_choice asks for a tool that is not in tools. Add it there.")
    return tools


def _with_tools_as_text(chat: Chat) -> list[Message]:
    """For a template that would drop tools, or whose calls cannot be read."""
    messages: list[Message] = []
    for before, message in zip([{}, *chat.messages], chat.messages, strict=False):
        if message["role"] == "tool":
            earlier = [messages.pop()["content"], "\n"] if before.get("role") == "tool" else []
            result = _chained(*earlier, "<tool_response>\n", message["content"], "\n</tool_response>")
            messages.append({"role": "user", "content": result})
        elif message["role"] == "assistant" and (calls := message.get("tool_calls")):
            lines = [f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>" for call in calls]
            messages.append({"role": "assistant", "content": "\n".join(filter(None, [message["content"], *lines]))})
        else:
            messages.append(message)
    if chat.tools and chat.tool_choice != "none":
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
        system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
        messages.insert(0, {"role": "system", "content": system + _TOOL_INSTRUCTIONS.format(listed)})
    return messages
