"""What the protocols' request bodies have in common, and their limits."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kvfold.errors import InvalidInput
from kvfold.serving.requests import MAX_CHOICES, MAX_STOP_STRINGS, Sampling
from kvfold.text.conversation import File, Message

MAX_BODY_BYTES = 16 << 20
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_PROMPTS = 256

_Item = TypeVar("_Item")
Many = Annotated[list[_Item], Field(fail_fast=True, max_length=MAX_MESSAGES)]
Messages = Annotated[list[_Item], Field(fail_fast=True, min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[_Item], Field(fail_fast=True, max_length=MAX_TOOLS)]
Stops = Annotated[list[str], Field(fail_fast=True, max_length=MAX_STOP_STRINGS)]
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Piece = str | bytes | File | InvalidInput  # of a message: text, an image's file, a document, or why one is missing


class Nested(BaseModel):
    """Clients send back what they received, with fields of their own, so those inside a request are let through."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return {name: value for name, value in fields.items() if value is not None} if type(fields) is dict else fields


class Body(BaseModel):
    """A field that is not known might change the answer, so it is refused unless it is listed as `IGNORED`."""

    model_config = ConfigDict(strict=True, extra="forbid")
    IGNORED: ClassVar[set[str]] = set()

    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[Annotated[int, Field(strict=False)], float], Field(max_length=1024)] | None = None
    seed: int | None = None
    ignore_eos: bool = False
    min_tokens: Count = 0
    stop_token_ids: Many[int] = []
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    store: bool | None = None
    metadata: Any = None

    @model_validator(mode="before")
    @classmethod
    def _meaningful(cls, fields: Any) -> Any:
        if type(fields) is not dict:
            raise ValueError("the body must be a JSON object")
        if len(fields) > 256:
            raise ValueError("the body has too many fields")
        ignored = cls.IGNORED | _ALWAYS_IGNORED
        ignored |= {name for name, value in fields.items() if name not in cls.model_fields and value == []}
        return {name: value for name, value in fields.items() if value is not None and name not in ignored}

    def affinity(self) -> str:
        """A name that the requests of one conversation share."""
        raise NotImplementedError

    def options(self, defaults: Mapping[str, Any], stores_always: bool = False) -> dict[str, Any]:
        """Fields of the engine's request."""
        given = {name: getattr(self, name) for name in Sampling.__dataclass_fields__}
        chosen = {"temperature": 1.0, **defaults} | {name: value for name, value in given.items() if value is not None}
        if chosen.get("top_k") == -1:  # vLLM's way to keep all
            chosen["top_k"] = 0
        return {
            "sampling": Sampling(**chosen),
            "ignore_eos": self.ignore_eos,
            "min_new_tokens": self.min_tokens,
            "stop_token_ids": self.stop_token_ids,
            "cache_salt": self.cache_salt,
            "store": stores_always or self.store is not False,
            "documents": self._documents(),
        }

    def _documents(self) -> list[str]:
        """`kvfold ask` names its files, so that the store can list them."""
        paths = self.metadata.get("kvfold_documents") if isinstance(self.metadata, dict) else None
        return [x[:4096] for x in paths[:1024] if isinstance(x, str)] if isinstance(paths, list) else []


_ALWAYS_IGNORED = {
    "access_programs",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "storage_routing",
    "user",
    "verbosity",
}


class Audio(Nested):
    type: Literal["input_audio"]

    def piece(self) -> Piece:
        return InvalidInput("The server does not read audio. Send a transcript.")


class StreamOptions(Nested):
    include_usage: bool = False


class Function(Nested):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    defer_loading: bool = False

    def as_tool(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


def tool_call(identifier: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """As a chat template takes it, with its arguments as an object."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"The arguments of the tool call {identifier!r:.80} are not JSON.") from error
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def described(tools: Iterable[Mapping[str, Any]]) -> str:
    """Tools that come up in a conversation are described there, since adding them at its start would spoil reuse."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return f"You can now call these tools too:\n{listed}" if listed else ""


def message(role: str, content: Iterable[Piece]) -> Message:
    role, pieces = "system" if role == "developer" else role, list(content)
    if all(isinstance(piece, str) for piece in pieces):
        return {"role": role, "content": "\n".join(map(str, pieces))}
    parts = list(map(_part, pieces))
    if any("image" in part for part in parts) and role not in ("user", "tool"):
        raise InvalidInput(f"A message of the role {role} cannot hold an image. Put it in a user's message.")
    return {"role": role, "content": parts}


def _part(piece: Piece) -> dict[str, Any]:
    if isinstance(piece, InvalidInput):
        return {"type": "fault", "fault": str(piece)}
    kind = "text" if isinstance(piece, str) else "file" if isinstance(piece, File) else "image"
    return {"type": kind, kind: piece}


def image(url: str) -> Piece:
    try:
        return _inline(url, "image")[0]
    except InvalidInput as error:
        return error


def file(data: str, name: str) -> Piece:
    """`data` is base64, alone or in a data URL."""
    try:
        content, media_type = _inline(data if ":" in data[:8] or not data else f"data:;base64,{data}", "file")
    except InvalidInput as error:
        return error
    return content if media_type.startswith("image/") else File(content, name[:256] or "file", media_type or None)


def _inline(url: str, what: str) -> tuple[bytes, str]:
    kind, comma, data = url.partition(",")
    if not (comma and kind.startswith("data:") and kind.endswith(";base64")):
        raise InvalidInput(f"The server fetches no URL and opens no file. Send the {what} inline, in base64.")
    try:
        return base64.b64decode("".join(data.split()), validate=True), kind[len("data:") :].partition(";")[0]
    except ValueError as error:
        raise InvalidInput(f"An inline {what} is not valid base64.") from error


def affinity_of(opening: str) -> str:
    return hashlib.sha256(opening.encode()).hexdigest()[:16]
