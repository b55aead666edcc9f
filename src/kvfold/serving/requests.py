"""What goes into the engine and what comes out. Every protocol translates to and from these.

The engine is `kvfold.serving.engine.Engine`:

    engine = Engine(
        model,                  # attached for you if it is not yet
        tokenizer=None,         # without one there is no text, so no stop strings and no schemas
        setting="int8",         # a string such as "int4+kvzip:0.75", or a `Setting`
        store=None,             # a location or a `PrefixStore`
        max_bytes=None,         # a size such as "2GB"; None is a quarter of the device's memory
        max_running=64,         # choices that share a step
        max_waiting=1024,       # requests in the queue, past which `submit` raises QueueFull
    )
    job = engine.submit(request, on_event=None)   # from any thread
    job.cancel()                # from any thread, at any time; the engine drops the work before its next step
    for event in job: ...       # these three are for a job without `on_event`
    async for event in job: ... # leaving either loop early cancels the job
    job.result()                # waits, and returns a `Result` or raises the error of `Failed`
    engine.generate(request)    # submit(request).result()
    engine.stats()              # an `EngineStats`; never waits for the model
    engine.context_length       # None if the model states none
    engine.close(timeout=None)  # refuses new requests, drains, cancels what outlasts the timeout, and saves

`submit` checks the request and raises at once: `QueueFull`, `ContextExceeded`, `TooLarge`, `EngineClosed`, or a plain
`InvalidInput`. It compiles a schema in the caller's thread. `on_event` runs in the engine's thread, so it must be
quick, like `loop.call_soon_threadsafe`. If it raises, its job is cancelled.

A job's events are `Started`, any number of `Progress`, `PromptScores` if it asked for `echo`, the `Delta`s of its
choices, and `Finished`. `Failed` may come at any point instead of the rest, even first. Nothing follows those two.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvfold.errors import InvalidInput, KVFoldError, OutOfPages

MAX_CHOICES = 16
GREEDY_BELOW = 1e-5  # a temperature: dividing the logits by less could overflow
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_GRAMMAR_BYTES = 64 << 10


class QueueFull(KVFoldError):
    """Too many requests are waiting. Try again later."""


class ContextExceeded(InvalidInput):
    """The prompt is longer than the model's context. An answer that reaches the context's end just stops there."""


class TooLarge(OutOfPages):
    """The request does not fit in `max_bytes` even when it runs alone. It may also come later, in `Failed`."""


class EngineClosed(KVFoldError):
    """The engine takes no more requests."""


class Cancelled(KVFoldError):
    """The job was cancelled, by its owner or because the engine was closing."""


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. The defaults give what `generate(do_sample=False)` gives."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float | None = None  # as in transformers; None is the checkpoint's
    presence_penalty: float = 0.0  # these two as in OpenAI's API, over the answer
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int | None = None  # None goes on to the end of the context; 0 only reads the prompt
    sampling: Sampling = Sampling()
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


class Usage(NamedTuple):
    prompt_tokens: int
    reused_tokens: int  # those of the prompt that came from memory or the store
    new_tokens: int = 0  # of all choices, with the tokens that ended them


class Logprob(NamedTuple):
    """From the model's own distribution, before any sampling control."""

    token_id: int
    logprob: float | None  # None for a prompt's first token
    top: tuple[tuple[int, float], ...] = ()  # token ids and their log probabilities, likeliest first


class Started(NamedTuple):
    usage: Usage


class Progress(NamedTuple):
    """Comes after each chunk of a long prompt."""

    read_tokens: int


class PromptScores(NamedTuple):
    logprobs: list[Logprob]  # one for each token of the prompt


FinishReason = Literal["stop", "length"]


class Delta(NamedTuple):
    """One new token. Its text is empty while a character is incomplete or a stop string may be beginning."""

    choice: int
    token_id: int | None  # None only if `max_new_tokens` is 0
    text: str
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None  # set in a choice's last delta
    stop_string: str | None = None  # the one that ended it


class Finished(NamedTuple):
    usage: Usage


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
