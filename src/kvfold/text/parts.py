"""What an answer consists of."""

from typing import Any, Literal, NamedTuple, Protocol


class Text(NamedTuple):
    kind: Literal["reasoning", "answer"]
    text: str


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


Part = Text | ToolCall


class Parser(Protocol):
    """Reads one answer as it arrives. A call that is cut short, malformed or ambiguous comes out as text."""

    @property
    def is_reasoning(self) -> bool: ...

    def feed(self, text: str, token_id: int | None = None) -> list[Part]: ...

    def finish(self, is_whole: bool = True) -> list[Part]: ...
