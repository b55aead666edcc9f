"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kvfold.errors import InvalidInput
from kvfold.server import bodies
from kvfold.server.bodies import Body, Count, Function, Many, Nested
from kvfold.server.chats import Chat, Message
from kvfold.server.exchange import ChatExchange, Exchange, Json, ServedModel, arguments_text, new_id
from kvfold.serving.requests import Delta, Event
from kvfold.text.replies import Part, Text

# Some agents begin the system prompt with a line that changes with every request, which would spoil all reuse.
_BILLING_HEADER = "x-anthropic-billing-header"


class _Text(Nested):
    type: Literal["text"]
    text: str


class _Source(Nested):
    type: str
    data: str = ""


class _Image(Nested):
    type: Literal["image"]
    source: _Source


class _Thinking(Nested):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Nested):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Nested):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[_Text | _Image, Field(discriminator="type")]] = ""
    is_error: bool = False


def _content(blocks: str | list[Any]) -> list[str | bytes]:
    if isinstance(blocks, str):
        return [blocks]
    return [
        x.text if isinstance(x, _Text) else bodies.image(f"data:;{x.source.type},{x.source.data}")
        for x in blocks
        if isinstance(x, _Text | _Image)
    ]


class _Message(Nested):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]]

    def translated(self) -> Iterator[Message]:
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if isinstance(block, _ToolResult)]
        for result in results:
            content = [*["Error:"] * result.is_error, *_content(result.content)]
            yield bodies.message("tool", content) | {"tool_call_id": result.tool_use_id}
        more = {
            "reasoning_content": "\n".join(x.thinking for x in blocks if isinstance(x, _Thinking)),
            "tool_calls": [bodies.tool_call(x.id, x.name, x.input) for x in blocks if isinstance(x, _ToolUse)],
        }
        if (content := _content(self.content)) or not results:
            yield bodies.message(self.role, content) | {name: value for name, value in more.items() if value}


class _Tool(Function):
    type: Literal["custom"] = "custom"
    parameters: dict[str, Any] = Field(alias="input_schema")


class _ToolChoice(Nested):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Switch(Nested):
    type: str


class _Format(Nested):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class _Output(Nested):
    format: _Format | None = None


class _CountBody(Body):
    IGNORED: ClassVar[set[str]] = {
        "cache_control",
        "context_management",
        "diagnostics",
        "inference_geo",
        "speed",
        "user_profile_id",
        "workspace_id",
    }

    messages: bodies.Messages[_Message]
    system: str | Many[_Text] = []
    tools: bodies.Tools[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Switch | None = None
    output_config: _Output = _Output()
    output_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self) -> Chat:
        system = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        if system and system[0].startswith(_BILLING_HEADER):
            system[0] = system[0].partition("\n")[2]
        messages = [bodies.message("system", filter(None, system))] * any(system)
        messages += [each for message in self.messages for each in message.translated()]
        choice, format, last = self.tool_choice, self.output_config.format or self.output_format, messages[-1]
        if last.get("tool_calls"):
            raise InvalidInput("The last message calls a tool. Follow it with the tool's result.")
        if last["role"] == "assistant" and not last["content"] and len(messages) > 1:
            messages.pop()
        return Chat(
            bodies.with_one_system_message(messages),
            [tool.as_tool() for tool in self.tools],
            "required" if choice.type == "any" or choice.type == "tool" else choice.type,
            choice.name if choice.type == "tool" else None,
            format.schema_ if format else None,
            self.thinking.type != "disabled" if self.thinking else None,
            last["role"] == "assistant" and bool(last["content"]),
            self.chat_template_kwargs,
            self.cache_salt,
        )


class _Body(_CountBody):
    max_tokens: Count
    stop_sequences: bodies.Stops = []


class TokenCount(Exchange):
    BODY = _CountBody

    def __init__(self, body: _CountBody, served: ServedModel) -> None:
        super().__init__(body, served)
        body.stream = False
        self._count = len(served.chats.prompt(body.chat()).token_ids)

    def closing(self) -> list[Json]:
        return []

    def whole(self) -> Json:
        return {"input_tokens": self._count}


class AnthropicMessage(ChatExchange):
    BODY = _Body
    NAMES_EVENTS = True

    def __init__(self, body: _Body, served: ServedModel) -> None:
        super().__init__(body, served)
        many_calls = not body.tool_choice.disable_parallel_tool_use
        self.ask(body.chat(), many_calls, max_new_tokens=body.max_tokens, stop=body.stop_sequences)
        self._id = new_id("msg_")
        self._blocks: list[Json] = []

    def opening(self) -> list[Json]:
        nothing_yet: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": self.whole() | nothing_yet}]

    def heartbeat(self) -> Json:
        return {"type": "ping"}

    def translate(self, index: int, event: Event) -> Iterator[Json]:
        for part in self.parts(event) if isinstance(event, Delta) else ():
            yield from self._add(part)

    def closing(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [*self._stop_block(), ending, {"type": "message_stop"}]

    def whole(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.served.name}
        return head | {"content": self._blocks, "usage": self._usage()} | self._ending()

    def _add(self, part: Part) -> Iterator[Json]:
        if isinstance(part, Text):
            kind = "text" if part.kind == "answer" else "thinking"
            if not self._blocks or self._blocks[-1]["type"] != kind:
                yield from self._start_block({"type": kind, kind: ""} | ({} if kind == "text" else {"signature": ""}))
            self._blocks[-1][kind] += part.text
            change = {"type": f"{kind}_delta", kind: part.text}
        else:
            yield from self._start_block({"type": "tool_use", "id": new_id("toolu_"), "name": part.name, "input": {}})
            self._blocks[-1]["input"] = part.arguments
            change = {"type": "input_json_delta", "partial_json": arguments_text(part)}
        yield {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": change}

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._stop_block()
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        self._blocks.append(dict(block))

    def _stop_block(self) -> list[Json]:
        return [{"type": "content_block_stop", "index": len(self._blocks) - 1}] if self._blocks else []

    def _ending(self) -> Json:
        reply = self.replies[0]
        sequence = reply.last.stop_string if reply.last else None
        if reply.is_cut_short:
            reason = "max_tokens" if self.usage.new_tokens >= self.body.max_tokens else "model_context_window_exceeded"
        else:
            reason = "stop_sequence" if sequence else "tool_use" if reply.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """In this protocol, reused tokens are not among the input tokens."""
        usage = self.usage
        return {
            "input_tokens": len(self.requests[0].prompt) - usage.reused_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.reused_tokens,
            "output_tokens": usage.new_tokens,
        }
