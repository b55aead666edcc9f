"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kvfold.errors import InvalidInput
from kvfold.server import bodies
from kvfold.server.bodies import Body, Count, Function, Many, Nested, Piece
from kvfold.server.exchange import ChatExchange, Exchange, Json, ServedModel, arguments_text, new_id
from kvfold.server.safeguards import Review, Safeguard, without_skill
from kvfold.serving.requests import Delta, Event
from kvfold.text.attachments import as_document
from kvfold.text.conversation import Chat, Effort, Message, opening_of
from kvfold.text.replies import Part, Text

# Some agents begin the system prompt with a line that changes with every request, which would spoil all reuse.
_BILLING_HEADER = "x-anthropic-billing-header"
_TOKENS_LEFT = re.compile(r"\s{0,2}<total_tokens>[^<]{0,80}</total_tokens>")  # likewise, anywhere in it
_NOTES = ("<system-reminder>", "<total_tokens>", "Tool loaded.")


class _Text(Nested):
    type: Literal["text"]
    text: str


class _Source(Nested):
    type: str
    data: str = ""
    media_type: str = ""

    @property
    def url(self) -> str:
        return f"data:{self.media_type};{self.type},{self.data}"


class _Image(Nested):
    type: Literal["image"]
    source: _Source


class _DocumentSource(_Source):
    content: str | Many[Annotated[_Text | _Image, Field(discriminator="type")]] = ""


class _Document(Nested):
    type: Literal["document"]
    source: _DocumentSource
    title: str = "document"
    context: str = ""


class _SearchResult(Nested):
    type: Literal["search_result"]
    source: str
    title: str
    content: Many[_Text]


class _ToolReference(Nested):
    type: Literal["tool_reference"]
    tool_name: str


class _Changed(Nested):
    name: str = ""


class _ToolChange(Nested):
    type: Literal["tool_addition", "tool_removal"]
    tool: _Changed


class _Thinking(Nested):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Nested):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


_Shown = _Text | _Image | _Document | _SearchResult | _ToolReference


class _ToolResult(Nested):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[_Shown, Field(discriminator="type")]] = ""
    is_error: bool = False


def _content(blocks: str | list[Any], unseen: dict[str, Json]) -> Iterator[Piece]:
    """`unseen` has the deferred tools that no block has described yet."""
    for block in [_Text(type="text", text=blocks)] if isinstance(blocks, str) else blocks:
        if isinstance(block, _Text):
            yield block.text
        elif isinstance(block, _Image):
            yield bodies.image(block.source.url)
        elif isinstance(block, _SearchResult):
            yield as_document(f"{block.title} ({block.source})", "\n".join(x.text for x in block.content))
        elif isinstance(block, _Document):
            yield from [block.context] * bool(block.context)
            if (source := block.source).type == "content":
                yield from (f"Document: {block.title}", *_content(source.content, unseen))
            elif source.type == "text":
                yield as_document(block.title, source.data)
            else:
                yield bodies.file(source.url, block.title)
        elif isinstance(block, _ToolChange) and block.type == "tool_removal":
            yield f"You can no longer call the tool {block.tool.name}."
        elif isinstance(block, _ToolReference | _ToolChange):
            name = block.tool_name if isinstance(block, _ToolReference) else block.tool.name
            yield bodies.described([unseen.pop(name)]) if name in unseen else f"You can call the tool {name}."


_Block = Annotated[_Shown | _ToolChange | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Nested):
    role: Literal["user", "assistant", "system"]
    content: str | Many[_Block]

    def translated(self, unseen: dict[str, Json]) -> Iterator[Message]:
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if isinstance(block, _ToolResult)]
        own = list(_content(self.content, unseen))
        # An agent's notes on a result are no new question, after which templates would drop the earlier reasoning.
        are_notes = results and all(isinstance(x, str) and x.lstrip().startswith(_NOTES) for x in own)
        notes, own = (own, []) if are_notes else ([], own)
        for result in results:
            content = [
                *["Error:"] * result.is_error,
                *_content(result.content, unseen),
                *notes * (result is results[-1]),
            ]
            yield bodies.message("tool", content) | {"tool_call_id": result.tool_use_id}
        more = {
            "reasoning_content": "\n".join(x.thinking for x in blocks if isinstance(x, _Thinking)),
            "tool_calls": [bodies.tool_call(x.id, x.name, x.input) for x in blocks if isinstance(x, _ToolUse)],
        }
        if own or not (results or self.role == "system"):
            yield bodies.message(self.role, own) | {name: value for name, value in more.items() if value}


class _Tool(Function):
    type: Literal["custom"] = "custom"
    parameters: dict[str, Any] = Field(alias="input_schema")


class _HostedTool(Nested):
    """Anthropic's own servers would run it, so the model is not told about it."""

    type: Annotated[str, Field(pattern="^(web_search|web_fetch|code_execution|tool_search|advisor|mcp_toolset)")]


class _ToolChoice(Nested):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Switch(Nested):
    type: str
    budget_tokens: Count | None = None


class _Format(Nested):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class _Output(Nested):
    format: _Format | None = None
    effort: Effort | None = None


class _CountBody(Body):
    IGNORED: ClassVar[set[str]] = {
        "betas",
        "billing_policy",
        "cache_control",
        "context_management",
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",
        "inference_geo",
        "server_timeout_minutes",
        "speed",
        "user_profile_id",
        "workspace_id",
    }

    messages: bodies.Messages[_Message]
    system: str | Many[_Text] = []
    tools: bodies.Tools[_Tool | _HostedTool] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Switch | None = None
    output_config: _Output = _Output()
    output_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] = {}
    safeguards: Many[Safeguard] = []

    def chat(self) -> Chat:
        system = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        if system and system[0].startswith(_BILLING_HEADER):
            system[0] = system[0].partition("\n")[2]
        system = [_TOKENS_LEFT.sub("", text) for text in system]
        messages = [bodies.message("system", filter(None, system))] * any(system)
        tools = [tool for tool in self.tools if isinstance(tool, _Tool)]
        can_find = not any(tool.type.startswith("tool_search") for tool in self.tools)  # a hosted search cannot run
        deferred = {tool.name: tool.as_tool() for tool in tools if tool.defer_loading and can_find}
        unseen = dict(deferred)
        messages += [each for message in self.messages for each in message.translated(unseen)]
        if not messages:
            raise InvalidInput("The messages are all empty. Send one with content.")
        choice, format, last = self.tool_choice, self.output_config.format or self.output_format, messages[-1]
        if last.get("tool_calls"):
            raise InvalidInput("The last message calls a tool. Follow it with the tool's result.")
        if last["role"] == "assistant" and not last["content"] and len(messages) > 1:
            messages.pop()
        return Chat(
            messages,
            [tool.as_tool() for tool in tools],
            "required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools={choice.name} if choice.type == "tool" else None,
            strict_tools={tool.name for tool in tools if tool.strict},
            deferred_tools=deferred.keys(),
            many_calls=not choice.disable_parallel_tool_use,
            json_schema=format.schema_ if format else None,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            effort=self.output_config.effort,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            continues=last["role"] == "assistant" and bool(last["content"]),
            keywords=self.chat_template_kwargs,
            cache_salt=self.cache_salt,
        )

    def users_texts(self) -> Iterator[str]:
        skills: set[str] = set()  # the ids of such calls
        for message in self.messages:
            blocks = [_Text(type="text", text=message.content)] if isinstance(message.content, str) else message.content
            skills.update(x.id for x in blocks if isinstance(x, _ToolUse) and x.name == "Skill")
            texts = [x.text for x in blocks if isinstance(x, _Text) and message.role == "user"]
            has_skill = any(isinstance(x, _ToolResult) and x.tool_use_id in skills for x in blocks)
            yield from without_skill(texts) if has_skill else texts

    def affinity(self) -> str:
        return bodies.affinity_of(opening_of(self.chat()))


class _Body(_CountBody):
    max_tokens: Count
    stop_sequences: bodies.Stops = []


class TokenCount(Exchange):
    BODY = _CountBody

    def __init__(self, body: _CountBody, served: ServedModel) -> None:
        super().__init__(body, served)
        body.stream = False
        self._count = len(served.chats.prompt(replace(body.chat(), may_store=False)).token_ids)

    def whole(self) -> Json:
        return {"input_tokens": self._count}


class AnthropicMessage(ChatExchange):
    BODY = _Body
    NAMES_EVENTS = True

    def __init__(self, body: _Body, served: ServedModel) -> None:
        super().__init__(body, served)
        self.ask(body.chat(), max_new_tokens=body.max_tokens, stop=body.stop_sequences)
        self._id = new_id("msg_")
        self._blocks: list[Json] = []
        if body.safeguards:
            self.review = Review(body.safeguards, body.users_texts(), served, body.cache_salt)

    def opening(self) -> list[Json]:
        nothing_yet: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": self._message() | nothing_yet}]

    def heartbeat(self) -> Json:
        return {"type": "ping"}

    def translate(self, index: int, event: Event) -> Iterator[Json]:
        for part in self.parts(event) if isinstance(event, Delta) else ():
            yield from self._add(part)

    def closing(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [*self._stop_block(), ending, {"type": "message_stop"}]

    def whole(self) -> Json:
        return self._message() | self._ending()

    def _message(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.served.name}
        return head | {"content": self._blocks, "usage": self._usage()}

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
            if self.review:
                self.review.calls[self._blocks[-1]["id"]] = part
            change = {"type": "input_json_delta", "partial_json": arguments_text(part)}
        yield {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": change}

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._stop_block()
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        self._blocks.append(dict(block))

    def _stop_block(self) -> list[Json]:
        if not self._blocks:
            return []
        block, place, events = self._blocks[-1], {"index": len(self._blocks) - 1}, list[Json]()
        if block["type"] == "thinking":  # clients send back only a block that is signed; nothing checks the signature
            block["signature"] = hashlib.sha256(block["thinking"].encode()).hexdigest()
            change = {"type": "signature_delta", "signature": block["signature"]}
            events.append({"type": "content_block_delta", **place, "delta": change})
        return [*events, {"type": "content_block_stop", **place}]

    def _ending(self) -> Json:
        reply = self.replies[0]
        sequence = reply.last.stop_string if reply.last else None
        if reply.is_cut_short:
            reason = "max_tokens" if self.usage.new_tokens >= self.body.max_tokens else "model_context_window_exceeded"
        else:
            reason = "stop_sequence" if sequence else "tool_use" if reply.calls else "end_turn"
        verdicts = {"safeguard_results": self.review.results()} if self.review else {}
        return {"stop_reason": reason, "stop_sequence": sequence, **verdicts}

    def _usage(self) -> Json:
        """In this protocol, reused tokens are not among the input tokens."""
        usage = self.usage
        return {
            "input_tokens": len(self.requests[0].prompt) - usage.reused_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.reused_tokens,
            "output_tokens": usage.new_tokens,
        }
