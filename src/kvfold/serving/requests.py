"""What goes into the engine and what comes out. Every protocol translates to and from these.

`submit` checks the request and raises at once: `QueueFull`, `ContextExceeded`, `TooLarge`, `EngineClosed`, or a plain
`InvalidInput`. It compiles a schema in the caller's thread. `on_event` runs in the engine's thread, so it must be
quick, like `loop.call_soon_threadsafe`. If it raises, its job is cancelled.

A job's events are `Started`, any number of `Progress`, `PromptScores` if it asked for `echo`, the `Delta`s of its
choices, and `Finished`. `Failed` may come at any point instead of the rest, even first. Nothing follows those two.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kvfold.errors import InvalidInput, KVFoldError, OutOfPages
from kvfold.runtime.sampling import GREEDY_BELOW as GREEDY_BELOW
from kvfold.runtime.sampling import Logprob as Logprob
from kvfold.runtime.sampling import Sampling as Sampling

if TYPE_CHECKING:
    from kvfold.hf.caching.stats import CacheStats
    from kvfold.text.stream import Reasoning

MAX_CHOICES = 16
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256


class QueueFull(KVFoldError):
    """Too many requests are waiting. Try again later."""


class ContextExceeded(InvalidInput):
    """The prompt is longer than the model's context. An answer that reaches the context's end just stops there."""


class TooLarge(OutOfPages):
    """The prompt does not fit in memory even when it runs alone. It may also come later, in `Failed`."""

    @classmethod
    def for_limit(cls, limit: int) -> "TooLarge":
        return cls(
            f"The prompt does not fit in memory even alone, and max_bytes is {limit:,}. "
            "Raise it, shorten the prompt, or use a smaller format."
        )


class EngineClosed(KVFoldError):
    """The engine takes no more requests."""


class Cancelled(KVFoldError):
    """The job was cancelled, by its owner or because the engine was closing."""


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int | None = None  # None goes on to the end of the context; 0 only reads the prompt
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1  # choices, which share the prompt's pages
    stop: Sequence[str] = ()  # an answer's text ends before the first of these
    stop_token_ids: Sequence[int] = ()  # besides the model's own end tokens
    ignore_eos: bool = False  # the model's own end tokens do not end the answer
    min_new_tokens: int = 0  # no end token is chosen before so many
    skip_special_tokens: bool = True  # in the text; the token that ends an answer is always left out of it
    logprobs: int | None = None  # reports each token's log probability, and so many of the likeliest tokens'
    echo: bool = False  # reports them for the prompt's tokens too
    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = None  # in llguidance's Lark syntax, for what a schema cannot say
    cache_salt: str | None = None  # only requests with the same salt share prefixes, in memory and on disk
    # Lengths of the prompt that other prompts are expected to share, such as a document's end. State is kept there for
    # models that cannot go back. With a policy that evicts, the prompt is compressed up to the last of them.
    boundaries: Sequence[int] = ()
    share_all: bool = True  # False neither reuses nor keeps anything past the last boundary
    model_inputs: Mapping[str, Any] | None = None  # `pixel_values` and the like, as the processor gave them
    store: bool = True  # False reuses and keeps prefixes in memory only
    documents: Sequence[str] = ()  # the paths of the files that the prompt holds, by which the store lists it
    reasoning: "Reasoning | None" = None  # stop strings spare it, and it may have a budget
    grammar_start: Sequence[int] = ()  # the prompt's last tokens, with which the schema or grammar begins
    cache_stats: bool = False  # asks for `Finished.cache`


class Usage(NamedTuple):
    prompt_tokens: int
    reused_tokens: int  # those of the prompt that came from memory or the store
    new_tokens: int = 0  # of all choices, with the tokens that ended them


class Started(NamedTuple):
    usage: Usage


class Progress(NamedTuple):
    """Comes after each chunk of a long prompt."""

    read_tokens: int


class PromptScores(NamedTuple):
    logprobs: list[Logprob]  # one for each token of the prompt


FinishReason = Literal["stop", "length"]  # "length": cut short by `max_new_tokens`, the context or `max_bytes`


class Delta(NamedTuple):
    """One new token. Its text is empty while a character is incomplete or a stop string may be beginning."""

    choice: int
    token_id: int | None  # None if `max_new_tokens` is 0, or there was no memory for another
    text: str
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None  # set in a choice's last delta
    stop_string: str | None = None  # the one that ended it


class Finished(NamedTuple):
    usage: Usage
    cache: "CacheStats | None" = None  # of the choice that ended last


class Failed(NamedTuple):
    error: Exception  # a KVFoldError, unless the model or kvfold is at fault


Event = Started | Progress | PromptScores | Delta | Finished | Failed


@dataclass
class Choice:
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_string: str | None = None


class Result(NamedTuple):
    choices: list[Choice]
    usage: Usage
    prompt_logprobs: list[Logprob] | None = None


@dataclass
class EngineStats:
    running: int = 0  # requests
    waiting: int = 0
    used_bytes: int = 0  # of running requests and idle prefixes
    max_bytes: int = 0
    prefixes: int = 0  # idle, in memory
    # The rest only grow.
    finished: int = 0
    failed: int = 0
    cancelled: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    new_tokens: int = 0
    preemptions: int = 0
    steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
