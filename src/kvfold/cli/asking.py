"""What `ask` needs from a model, whether it runs in this process or behind a server."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

Show = Callable[[str], object]


class Manner(NamedTuple):
    """How every question is to be answered."""

    system: str | None
    thinking: bool
    max_new_tokens: int
    sampling: Mapping[str, float]  # always a temperature, where 0 is greedy; the others only if they were given


class Reply(NamedTuple):
    answer: str
    reasoning: str
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token; None if there was no other
    cache: dict[str, Any]  # its figures, for --json
    cache_remark: str  # the chief one, in words


class Dialogue(Protocol):
    def ask(self, question: str, show: Show, show_reasoning: Show) -> Reply:
        """A question that fails or is interrupted leaves the dialogue as it was."""
