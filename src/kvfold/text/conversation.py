"""A conversation as every chat protocol translates to it."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from xxhash import xxh3_64_hexdigest

Message = dict[str, Any]
Content = str | list[dict[str, Any]]
Tool = Mapping[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

EFFORTS: tuple[str, ...] = get_args(Effort)
CHARACTERS_THAT_NAME_A_CHAT = 1024


class File(NamedTuple):
    data: bytes
    name: str
    media_type: str | None = None


@dataclass(frozen=True)
class Chat:
    """Messages and tools are in transformers' form.

    A content is a string, or parts: text, image, file, and a fault, which says why one of the last two is missing.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Collection[str] | None = None  # the names that a call may go to, if not all
    strict_tools: Collection[str] = ()  # the names whose arguments must fit their schema
    deferred_tools: Collection[str] = ()  # the names that are not listed, since a message describes them when needed
    many_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    thinking: bool | None = None  # None leaves it to the server
    effort: Effort | None = None
    thinking_budget: int | None = None  # tokens
    continues: bool = False  # the answer goes on from the last message
    opens_answer: bool = True  # False ends the prompt after the last message
    keywords: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    cache_salt: str | None = None
    may_store: bool = True


def text_of(message: Message) -> str:
    """An image or a file counts as its checksum."""
    if isinstance(content := message["content"], str):
        return content
    data = (x["file"].data if "file" in x else x.get("image", x.get("text", "")) for x in content)
    return "".join(x if isinstance(x, str) else xxh3_64_hexdigest(x) for x in data)


def opening_of(chat: Chat) -> str:
    """What all the turns of a conversation have in common, and so do questions that follow one long document."""
    first = next((index for index, message in enumerate(chat.messages) if message["role"] == "user"), 0)
    texts = [text_of(message)[:CHARACTERS_THAT_NAME_A_CHAT] for message in chat.messages[: first + 1]]
    return json.dumps([chat.cache_salt, texts])


def joined(contents: Sequence[Content], separator: str = "") -> Content:
    """Empty ones are left out."""
    contents = [x for content in contents if content for x in (separator, content)][1:]
    if all(isinstance(content, str) for content in contents):
        return "".join(map(str, contents))
    return [part for x in contents if x for part in ([{"type": "text", "text": x}] if isinstance(x, str) else x)]
