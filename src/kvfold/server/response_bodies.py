"""The request of OpenAI's /v1/responses: its items, its kinds of tool, and the chat that they make."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from kvfold.errors import InvalidInput
from kvfold.server import bodies
from kvfold.server.bodies import Body, Count, Function, Many, Nested, Piece
from kvfold.text.conversation import Chat, Effort, Message, joined, opening_of

_SEARCH = "tool_search"


class _Function(Function):
    type: Literal["function"]


class _Custom(Nested):
    """It takes free text, which a model writes as the one argument of a function."""

    type: Literal["custom"]
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    format: dict[str, Any] = {"type": "text"}
    defer_loading: bool = False

    def function(self) -> Function:
        about = "The whole input, as plain text."
        if definition := self.format.get("definition"):
            about += f" It must fit this {self.format.get('syntax')} definition:\n{definition}"
        fields = {"input": {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": fields, "required": ["input"]}
        return Function(parameters=parameters, **self.model_dump(include={"name", "description", "defer_loading"}))


class _Namespace(Nested):
    type: Literal["namespace"]
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    tools: bodies.Tools[Annotated[_Function | _Custom, Field(discriminator="type")]]


class _Search(Nested):
    type: Literal["tool_search"]
    execution: str = "server"
    description: str = ""
    parameters: dict[str, Any] = {}


class _Hosted(Nested):
    """OpenAI's own servers would run it, so the model is not told about it."""

    model_config = ConfigDict(extra="allow")
    type: Literal[
        "code_interpreter",
        "file_search",
        "image_generation",
        "mcp",
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
    ]


_Tools = bodies.Tools[Annotated[_Function | _Custom | _Namespace | _Search | _Hosted, Field(discriminator="type")]]


class _Text(Nested):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""

    def piece(self) -> Piece:
        return self.text or self.refusal


class _Image(Nested):
    type: Literal["input_image"]
    image_url: str = ""

    def piece(self) -> Piece:
        return bodies.image(self.image_url)


class _File(Nested):
    type: Literal["input_file"]
    file_data: str = ""
    filename: str = ""

    def piece(self) -> Piece:
        return bodies.file(self.file_data, self.filename)


_Content = str | Many[Annotated[_Text | _Image | _File | bodies.Audio, Field(discriminator="type")]]


class _Message(Nested):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(Nested):
    type: Literal["reasoning"]
    content: Many[_Text] = []
    summary: Many[_Text] = []


class _Call(Nested):
    type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    call_id: str = ""
    name: str = _SEARCH
    namespace: str = ""
    arguments: str | dict[str, Any] = ""
    input: str = ""


class _Output(Nested):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Content


class _NewTools(Nested):
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = ""
    tools: _Tools


class Reference(Nested):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if type(item) is not dict or item.get("type"):
        return item
    return item | {"type": "message" if "role" in item else "item_reference"}


_Item = Annotated[
    _Message | _Reasoning | _Call | _Output | _NewTools | Reference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
ITEMS: TypeAdapter[list[Any]] = TypeAdapter(list[_Item])


class _Named(Nested):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class _Allowed(Nested):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: bodies.Tools[dict[str, Any]]


class _Format(Nested):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] = Field(default={}, alias="schema")


class _TextOptions(Nested):
    format: _Format = _Format()


class _ReasoningOptions(Nested):
    effort: Effort | None = None


class ResponseBody(Body):
    IGNORED: ClassVar[set[str]] = {"client_metadata", "context_management", "max_tool_calls", "stream_options"}

    input: str | bodies.Messages[_Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: _Tools = []
    tool_choice: Literal["auto", "none", "required"] | _Named | _Allowed = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    thinking_token_budget: Count | None = None
    chat_template_kwargs: dict[str, Any] = {}
    include: Many[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"  # a prompt that is too long is refused either way
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    previous_response_id: str | None = None

    def items(self) -> list[Any]:
        return (
            [_Message(type="message", role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    def affinity(self) -> str:
        if found := re.match("resp_([0-9a-f]{16})", self.previous_response_id or ""):
            return found[1]
        messages = self._messages([item for item in self.items() if isinstance(item, _Message)])
        return bodies.affinity_of(opening_of(Chat(messages, cache_salt=self.cache_salt)))

    def chat(self, items: Sequence[Any]) -> Chat:
        """`items` are the whole conversation."""
        tools, format, effort = callable_tools(self.tools, items), self.text.format, self.reasoning.effort
        choice, allowed = self.tool_choice, None
        if isinstance(choice, _Allowed):
            names = [str(x.get("name", x.get("type"))) for x in choice.tools]
            choice, allowed = choice.mode, {name for name, x in tools.items() if {x.own_name, x.namespace} & {*names}}
        elif isinstance(choice, _Named):
            allowed, choice = {_full_name(choice.namespace, choice.name)}, "required"
        return Chat(
            self._messages(items),
            [tool.function.as_tool() for tool in tools.values()],
            choice,
            allowed_tools=allowed,
            strict_tools={name for name, tool in tools.items() if tool.function.strict},
            deferred_tools={name for name, tool in tools.items() if tool.function.defer_loading},
            many_calls=self.parallel_tool_calls,
            json_schema={"text": None, "json_object": {"type": "object"}, "json_schema": format.schema_}[format.type],
            thinking=None if effort is None else effort != "none",
            effort=effort,
            thinking_budget=self.thinking_token_budget,
            keywords=self.chat_template_kwargs,
            cache_salt=self.cache_salt,
        )

    def _messages(self, items: Sequence[Any]) -> list[Message]:
        """One turn of the assistant comes as several items."""
        messages = [bodies.message("system", [self.instructions])] if self.instructions else []
        for item in items:
            if isinstance(item, _Output):
                messages.append(bodies.message("tool", _pieces(item.output)) | {"tool_call_id": item.call_id})
            elif isinstance(item, _NewTools):
                text = bodies.described(tool.function.as_tool() for tool in _flattened(item.tools, True))
                result = bodies.message("tool", [text or "No tool was found."]) | {"tool_call_id": item.call_id}
                messages.append(bodies.message("system", [text]) if item.type == "additional_tools" else result)
            elif isinstance(item, _Message) and item.role != "assistant":
                messages.append(bodies.message(item.role, _pieces(item.content)))
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append(bodies.message("assistant", []))
                _add_to_turn(messages[-1], item)
        return messages


class CallableTool(NamedTuple):
    """A tool as the function that the model sees, and what the client calls it."""

    function: Function
    kind: str
    own_name: str
    namespace: str = ""


def callable_tools(tools: Sequence[Any], items: Sequence[Any]) -> dict[str, CallableTool]:
    """By the name that the model sees. Those that an item brings are described where it stands."""
    can_find = any(isinstance(tool, _Search) and tool.execution == "client" for tool in tools)
    later = (x for item in items if isinstance(item, _NewTools) for x in _flattened(item.tools, True))
    found: dict[str, CallableTool] = {}
    for number, tool in enumerate(x for each in (_flattened(tools, None if can_find else False), later) for x in each):
        found.setdefault(tool.function.name, tool)
        if len(found) > bodies.MAX_TOOLS or number > 8 * bodies.MAX_TOOLS:
            raise InvalidInput(f"The request has more than {bodies.MAX_TOOLS} tools with its namespaces. Send fewer.")
    return found


def _flattened(tools: Sequence[Any], is_deferred: bool | None, namespace: str = "") -> Iterator[CallableTool]:
    """None leaves it to each tool whether it is deferred."""
    for tool in tools:
        if isinstance(tool, _Namespace):
            yield from _flattened(tool.tools, is_deferred, tool.name)
        elif isinstance(tool, _Search) and tool.execution == "client":
            function = Function(name=_SEARCH, description=tool.description, parameters=tool.parameters)
            yield CallableTool(function, tool.type, _SEARCH)
        elif isinstance(tool, _Function | _Custom):
            deferred = tool.defer_loading if is_deferred is None else is_deferred
            changes = {"name": _full_name(namespace, tool.name), "defer_loading": deferred}
            function = tool.function() if isinstance(tool, _Custom) else tool
            yield CallableTool(function.model_copy(update=changes), tool.type, tool.name, namespace)


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _pieces(content: str | list[Any]) -> list[Piece]:
    return [content] if isinstance(content, str) else [part.piece() for part in content]


def _add_to_turn(turn: Message, item: _Call | _Reasoning | _Message) -> None:
    if isinstance(item, _Call):
        arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
        call = bodies.tool_call(item.call_id, _full_name(item.namespace, item.name), arguments)
        turn.setdefault("tool_calls", []).append(call)
    elif isinstance(item, _Reasoning):
        texts = [turn.get("reasoning_content", ""), *(part.text for part in item.content or item.summary)]
        turn |= {"reasoning_content": text} if (text := joined(texts, "\n")) else {}
    else:
        turn["content"] = joined([turn["content"], bodies.message("assistant", _pieces(item.content))["content"]], "\n")
