"""What `ask` needs from a model, whether it runs in this process or behind a server."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from kvfold.documents.sources import Image, Source

Show = Callable[[str], object]


class Documents(NamedTuple):
    sources: list[Source]
    images: list[Image]
    paths: list[str]  # by which a store lists them

    @property
    def file_count(self) -> int:
        return len(self.sources) + len(self.images)

    def followed_by(self, more: "Documents") -> "Documents":
        """Without those that it has already."""
        known = {*self.sources, *self.images}
        sources, images = [x for x in more.sources if x not in known], [x for x in more.images if x not in known]
        return Documents(self.sources + sources, self.images + images, self.paths + more.paths)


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
    is_cut_short: bool
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token; None if there was no other
    cache: dict[str, Any]  # its figures, for --json
    cache_remark: str  # the chief one, in words
    tokens_used: int  # of the context, by the prompt and the answer
    files: list[str] | None = None  # those that an answer in parts drew on


class Respondent(Protocol):
    context: int | None  # known once it has read

    def read(self, documents: Documents) -> None:
        """Later questions are about these. If it fails, they are about those that it had."""

    def ask(self, turns: Sequence[str], show: Show, show_reasoning: Show) -> Reply:
        """`turns` alternate between questions and answers, and end with a question."""
