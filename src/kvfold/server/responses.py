"""OpenAI's /v1/responses. The server keeps no response, so each request brings its whole conversation."""

import copy
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from kvfold.errors import InvalidInput
from kvfold.server import bodies
from kvfold.server.bodies import Body, Count, Function, Many, Nested
from kvfold.server.chats import Chat, Message
from kvfold.server.exchange import ChatExchange, Json, ServedModel, arguments_text, new_id
from kvfold.server.problems import Problem
from kvfold.serving.requests import Delta, Event
from kvfold.text.replies import Part, Text


class _Text(Nested):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Image(Nested):
    type: Literal["input_image"]
    image_url: str = ""


_Content = str | Many[Annotated[_Text | _Image, Field(discriminator="type")]]


class _Message(Nested):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(Nested):
    type: Literal["reasoning"]
    content: Many[_Text] = []


class _Call(Nested):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Output(Nested):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


_Item = Annotated[
    _Message | _Reasoning | _Call | _Output,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if type(item) is dict else item),
]


class _Tool(Function):
    type: Literal["function"]


class _Format(Nested):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] = Field(default={}, alias="schema")


class _TextOptions(Nested):
    format: _Format = _Format()


class _ReasoningOptions(Nested):
    effort: bodies.Effort | None = None


class _Body(Body):
    IGNORED: ClassVar[set[str]] = {"client_metadata", "stream_options"}

    input: str | bodies.Messages[_Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: bodies.Tools[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = {}
    include: Many[Literal["reasoning.encrypted_content"]] = []
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    previous_response_id: Any = None
    conversation: Any = None

    def chat(self) -> Chat:
        if self.previous_response_id is not None or self.conversation is not None:
            raise InvalidInput(
                "The server keeps no responses, so previous_response_id and conversation are not supported. "
                "Send the whole conversation as input: what was read before is reused."
            )
        messages = [bodies.message("system", [self.instructions])] if self.instructions else []
        messages += [bodies.message("user", [self.input])] if isinstance(self.input, str) else _messages(self.input)
        format, effort = self.text.format, self.reasoning.effort
        return Chat(
            bodies.with_one_system_message(messages),
            [tool.as_tool() for tool in self.tools],
            "required" if isinstance(self.tool_choice, _Tool) else self.tool_choice,
            self.tool_choice.name if isinstance(self.tool_choice, _Tool) else None,
            {"text": None, "json_object": {"type": "object"}, "json_schema": format.schema_}[format.type],
            None if effort is None else effort != "none",
            keywords=self.chat_template_kwargs,
            cache_salt=self.cache_salt,
        )


def _content(content: str | list[Any]) -> list[str | bytes]:
    if isinstance(content, str):
        return [content]
    return [part.text if isinstance(part, _Text) else bodies.image(part.image_url) for part in content]


def _messages(items: list[Any]) -> list[Message]:
    """One turn of the assistant comes as several items."""
    messages: list[Message] = []
    for item in items:
        if isinstance(item, _Output):
            messages.append(bodies.message("tool", _content(item.output)) | {"tool_call_id": item.call_id})
        elif isinstance(item, _Message) and item.role != "assistant":
            messages.append(bodies.message(item.role, _content(item.content)))
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(bodies.message("assistant", []))
            turn = messages[-1]
            if isinstance(item, _Call):
                turn.setdefault("tool_calls", []).append(bodies.tool_call(item.call_id, item.name, item.arguments))
            elif isinstance(item, _Reasoning):
                turn["reasoning_content"] = "\n".join(part.text for part in item.content)
            else:
                turn |= bodies.message("assistant", filter(None, [turn["content"], *_content(item.content)]))
    return messages


class Response(ChatExchange):
    BODY = _Body
    NAMES_EVENTS = True

    def __init__(self, body: _Body, served: ServedModel) -> None:
        super().__init__(body, served)
        self.ask(body.chat(), body.parallel_tool_calls, max_new_tokens=body.max_output_tokens)
        self._id, self._numbers = new_id("resp_"), count()
        self._items: list[Json] = []

    def opening(self) -> list[Json]:
        return [self._event("created", response=self._response("in_progress")), self.heartbeat()]

    def heartbeat(self) -> Json:
        return self._event("in_progress", response=self._response("in_progress"))

    def translate(self, index: int, event: Event) -> Iterator[Json]:
        for part in self.parts(event) if isinstance(event, Delta) else ():
            yield from self._add(part)

    def closing(self) -> list[Json]:
        status = "incomplete" if self.replies[0].is_cut_short else "completed"
        return [*self._end_item(status), self._event(status, response=self.whole())]

    def failure(self, problem: Problem, path: str) -> Json:
        error = {"code": "server_error" if problem.status >= 500 else "invalid_prompt", "message": problem.message}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def whole(self) -> Json:
        usage, reply = self.usage, self.replies[0]
        return self._response("incomplete" if reply.is_cut_short else "completed") | {
            "output": self._items,
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut_short else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.reused_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.new_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.new_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        echoed = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
        head = {"id": self._id, "object": "response", "created_at": self.created, "model": self.served.name}
        body: Json = self.body.model_dump(include=echoed)
        return head | body | {"status": status, "output": [], "error": None, "store": False}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about_item(self, kind: str, **fields: Any) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        place |= {"content_index": 0} if "content" in self._items[-1] else {}
        return self._event(kind, **place, **fields, **({"logprobs": []} if kind.startswith("output_text") else {}))

    def _add(self, part: Part) -> Iterator[Json]:
        if not isinstance(part, Text):
            call = {"call_id": new_id("call_"), "name": part.name, "arguments": ""}
            yield from self._start_item({"type": "function_call", "id": new_id("fc_")} | call)
            self._items[-1]["arguments"] = arguments_text(part)
            yield self._about_item("function_call_arguments.delta", delta=arguments_text(part))
            yield from self._end_item()
            return
        item: Json = {"type": "message", "role": "assistant"}
        piece: Json = {"type": "output_text", "text": "", "annotations": []}
        if part.kind == "reasoning":
            item, piece = {"type": "reasoning", "summary": []}, {"type": "reasoning_text", "text": ""}
        if not self._items or self._items[-1]["type"] != item["type"]:
            yield from self._start_item(
                item | {"id": new_id("msg_" if part.kind == "answer" else "rs_"), "content": []}
            )
            yield self._about_item("content_part.added", part=dict(piece))
            self._items[-1]["content"].append(piece)
        self._items[-1]["content"][0]["text"] += part.text
        yield self._about_item(f"{piece['type']}.delta", delta=part.text)

    def _start_item(self, item: Json) -> Iterator[Json]:
        yield from self._end_item()
        item["status"] = "in_progress"
        yield self._event("output_item.added", output_index=len(self._items), item=copy.deepcopy(item))
        self._items.append(item)

    def _end_item(self, status: str = "completed") -> Iterator[Json]:
        if not self._items or (item := self._items[-1])["status"] != "in_progress":
            return
        item["status"] = status
        if item["type"] == "function_call":
            yield self._about_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            piece = item["content"][0]
            yield self._about_item(f"{piece['type']}.done", text=piece["text"])
            yield self._about_item("content_part.done", part=piece)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)
