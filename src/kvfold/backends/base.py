"""What a backend has to provide.

A stream is one KV head of one batch row: stream `row * heads + head`. Tensors are
[rows, heads, tokens, channels], with each row's real tokens first.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.delta_call import DeltaCall
from kvfold.backends.memory import Memory
from kvfold.formats import Layout

Ids = NDArray[np.int32]
Counts = NDArray[np.int64]


class Write(NamedTuple):
    """Tokens to encode: for each stream, `counts` of them from `firsts` on."""

    keys: Tensor
    values: Tensor
    firsts: Counts | None = None  # None is 0
    counts: Counts | None = None  # None is all the rest
    fp8_scales: NDArray[np.float32] | None = None  # [2, heads]; None is a scale for each token
    centres: NDArray[np.float32] | None = None  # [streams, key width], rotated; None predicts them


class Span(NamedTuple):
    """For each stream, the slots from `starts` to `stops` of the pages in its row of `table`."""

    memory: Memory
    table: Ids
    starts: Counts | None
    stops: Counts
    channels: Ids | None = None  # [streams, key width]: the query channels that narrow keys match


class Job(NamedTuple):
    """Queries over the spans' tokens and then the fresh ones. The queries are the last of those tokens."""

    queries: Tensor
    output: Tensor  # written for real queries only
    spans: Sequence[Span]
    query_counts: Counts | None = None  # [rows]
    keys: Tensor | None = None
    values: Tensor | None = None
    counts: Counts | None = None  # [rows], of the fresh tokens


class Softmax(NamedTuple):
    """How logits are formed. A soft cap or a window of 0 is none."""

    heads: int
    latent: bool  # a key is the value followed by the stored key
    scale: float
    softcap: float = 0.0
    window: int = 0
    sinks: Tensor | None = None  # [query heads] float32


class Backend(Protocol):
    name: str

    def new_memory(self, layout: Layout) -> Memory: ...

    def append(self, memory: Memory, table: Ids, stored: Counts, write: Write) -> int:
        """Encodes tokens after the `stored` of each stream. Returns how many values were clipped."""

    def attend(self, jobs: Sequence[Job], softmax: Softmax) -> None: ...

    def weigh(self, job: Job, softmax: Softmax, by_maximum: bool) -> None:
        """Fills `job.output`, float32 zeros [rows, heads, 1, tokens], with each token's attention weights,
        summed or maximised over the real queries and their group."""

    def delta_rule(self, call: DeltaCall, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output in v's dtype and a new float32 state, both contiguous. The call has rows and tokens."""
