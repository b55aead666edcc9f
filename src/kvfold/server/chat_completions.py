"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kvfold.errors import InvalidInput
from kvfold.server import bodies
from kvfold.server.bodies import Body, Count, Function, Many, Nested
from kvfold.server.exchange import (
    ChatExchange,
    Json,
    Reply,
    ServedModel,
    arguments_text,
    finite,
    new_id,
    openai_usage,
)
from kvfold.serving.requests import MAX_LOGPROBS, Delta, Event, Logprob
from kvfold.text.conversation import Chat, Effort, Message, opening_of
from kvfold.text.replies import Text


class _Text(Nested):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""

    def piece(self) -> bodies.Piece:
        return self.text or self.refusal


class _Url(Nested):
    url: str


class _Image(Nested):
    type: Literal["image_url"]
    image_url: _Url

    def piece(self) -> bodies.Piece:
        return bodies.image(self.image_url.url)


class _FileData(Nested):
    file_data: str = ""
    filename: str = ""


class _File(Nested):
    type: Literal["file"]
    file: _FileData

    def piece(self) -> bodies.Piece:
        return bodies.file(self.file.file_data, self.file.filename)


class _Called(Nested):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(Nested):
    id: str = ""
    function: _Called


class ChatMessage(Nested):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Annotated[_Text | _Image | _File | bodies.Audio, Field(discriminator="type")]] = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: Any = ""  # another name for it
    tool_calls: Many[_Call] = []
    tool_call_id: str = ""

    def translated(self) -> Message:
        content = [self.content] if isinstance(self.content, str) else [part.piece() for part in self.content]
        more = {name: getattr(self, name) for name in ("name", "reasoning_content", "tool_call_id")}
        more["reasoning_content"] = self.reasoning_content or (isinstance(self.reasoning, str) and self.reasoning)
        more["tool_calls"] = [bodies.tool_call(x.id, x.function.name, x.function.arguments) for x in self.tool_calls]
        return bodies.message(self.role, content) | {name: value for name, value in more.items() if value}


class _Tool(Nested):
    type: Literal["function"]
    function: Function


class _AllowedTools(Nested):
    mode: Literal["auto", "required"]
    tools: bodies.Tools[_Tool]


class _Allowed(Nested):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _Schema(Nested):
    schema_: dict[str, Any] = Field({}, alias="schema")


class _Format(Nested):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidInput("response_format lacks its json_schema.")
        return self.json_schema.schema_


class ChatBody(Body):
    IGNORED: ClassVar[set[str]] = {"prediction", "web_search_options"}  # a hosted search is never called

    messages: bodies.Messages[ChatMessage]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: bodies.Choices = 1
    stop: str | bodies.Stops = []
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    stream_options: bodies.StreamOptions = bodies.StreamOptions()
    tools: bodies.Tools[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool | _Allowed = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format = _Format(type="text")
    reasoning_effort: Effort | None = None
    thinking_token_budget: Count | None = None  # as vLLM has it
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    modalities: Many[Literal["text"]] = []

    def chat(self) -> Chat:
        choice, allowed = self.tool_choice, None
        if isinstance(choice, _Allowed):
            allowed, choice = {tool.function.name for tool in choice.allowed_tools.tools}, choice.allowed_tools.mode
        elif isinstance(choice, _Tool):
            allowed, choice = {choice.function.name}, "required"
        return Chat(
            [message.translated() for message in self.messages],
            [tool.function.as_tool() for tool in self.tools],
            choice,
            allowed_tools=allowed,
            strict_tools={tool.function.name for tool in self.tools if tool.function.strict},
            many_calls=self.parallel_tool_calls,
            json_schema=self.response_format.wanted_schema(),
            thinking=None if self.reasoning_effort is None else self.reasoning_effort != "none",
            effort=self.reasoning_effort,
            thinking_budget=self.thinking_token_budget,
            continues=self.continue_final_message,
            opens_answer=self.add_generation_prompt,
            keywords=self.chat_template_kwargs,
            cache_salt=self.cache_salt,
        )

    def affinity(self) -> str:
        return bodies.affinity_of(opening_of(self.chat()))


class ChatCompletion(ChatExchange):
    BODY = ChatBody

    def __init__(self, body: ChatBody, served: ServedModel) -> None:
        super().__init__(body, served)
        if body.top_logprobs and not body.logprobs:
            raise InvalidInput("top_logprobs needs logprobs to be true.")
        self._id = new_id("chatcmpl-")
        self.ask(
            body.chat(),
            max_new_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            n=body.n,
            stop=[body.stop] if isinstance(body.stop, str) else body.stop,
            logprobs=body.top_logprobs if body.logprobs else None,
        )

    def opening(self) -> list[Json]:
        return [self._chunk(index, {"role": "assistant", "content": ""}) for index in range(len(self.replies))]

    def heartbeat(self) -> Json:
        going = (index for index, reply in enumerate(self.replies) if not (reply.last and reply.last.finish_reason))
        return self._chunk(next(going, 0), {"content": ""})

    def translate(self, index: int, event: Event) -> Iterator[Json]:
        if not isinstance(event, Delta):
            return
        reply = self.replies[event.choice]
        change: Json = {}
        calls_before = len(reply.calls)
        for part in self.parts(event):
            if isinstance(part, Text):
                name = "content" if part.kind == "answer" else "reasoning_content"
                change[name] = change.get(name, "") + part.text
        if not self.body.stream:
            return
        if calls := self._calls(reply, calls_before):
            change["tool_calls"] = [{"index": number} | call for number, call in enumerate(calls, calls_before)]
        if change or event.logprob:
            yield self._chunk(event.choice, change, logprobs=self._logprobs([event.logprob] if event.logprob else []))
        if event.finish_reason:
            yield self._chunk(event.choice, {}, finish_reason=_finish_reason(reply))

    def closing(self) -> list[Json]:
        return [self._envelope(".chunk", []) | {"usage": self._usage()}] * self.body.stream_options.include_usage

    def whole(self) -> Json:
        choices = []
        for index, reply in enumerate(self.replies):
            answer, reasoning = "".join(reply.texts["answer"]), "".join(reply.texts["reasoning"])
            message: Json = {"role": "assistant", "content": answer if answer or not reply.calls else None}
            message |= {"reasoning_content": reasoning} if reasoning else {}
            message |= {"tool_calls": self._calls(reply)} if reply.calls else {}
            ending = {"logprobs": self._logprobs(reply.logprobs), "finish_reason": _finish_reason(reply)}
            choices.append({"index": index, "message": message} | ending)
        return self._envelope("", choices) | {"usage": self._usage()}

    def _envelope(self, suffix: str, choices: list[Json]) -> Json:
        kind = f"chat.completion{suffix}"
        return {"id": self._id, "object": kind, "created": self.created, "model": self.served.name, "choices": choices}

    def _chunk(self, index: int, change: Json, **more: Any) -> Json:
        return self._envelope(".chunk", [{"index": index, "delta": change, "finish_reason": None} | more])

    def _usage(self) -> Json:
        details = {"reasoning_tokens": sum(reply.reasoning_tokens for reply in self.replies)}
        return openai_usage(self.usage) | {"completion_tokens_details": details}

    def _calls(self, reply: Reply, start: int = 0) -> list[Json]:
        return [
            {"id": new_id("call_"), "type": "function", "function": {"name": x.name, "arguments": arguments_text(x)}}
            for x in reply.calls[start:]
        ]

    def _logprobs(self, logprobs: list[Logprob]) -> Json | None:
        def entry(token_id: int, logprob: float) -> Json:
            data = list(self.served.token_bytes(token_id))
            return {"token": self.served.token_text(token_id), "logprob": finite(logprob), "bytes": data}

        entries = [entry(x.token_id, x.logprob or 0.0) | {"top_logprobs": [entry(*y) for y in x.top]} for x in logprobs]
        return {"content": entries} if self.body.logprobs else None


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.is_cut_short else "tool_calls" if reply.calls else "stop"
