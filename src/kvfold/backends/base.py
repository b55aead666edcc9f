"""What a backend has to provide.

A stream is one KV head of one batch row: stream `row * heads + head`. Tensors are
[rows, heads, tokens, channels], with each row's real tokens first.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.delta_call import DeltaCall
from kvfold.backends.memory import Memory
from kvfold.backends.operations import Interpreter
from kvfold.formats import Layout

Ids = NDArray[np.int32]
Counts = NDArray[np.int64]
LinearKernel = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]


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


class ClusterSpan(NamedTuple):
    """Whole bundles, as many in each stream, that every query sees beside its spans. It reads only some of them."""

    pages: Span
    summaries: Span
    threshold: float
    skipped: NDArray[np.float32]  # [streams]: attention writes how many keys a query did not read, on average


class AttentionJob(NamedTuple):
    """Queries over the spans' tokens and then the fresh ones. The queries are the last of those tokens."""

    queries: Tensor
    output: Tensor  # written for real queries only
    spans: Sequence[Span]
    query_counts: Counts | None = None  # [rows]
    keys: Tensor | None = None
    values: Tensor | None = None
    counts: Counts | None = None  # [rows], of the fresh tokens
    clusters: ClusterSpan | None = None  # only the torch backend takes them here, and not just in a plan


class Softmax(NamedTuple):
    """How logits are formed. A soft cap or a window of 0 is none."""

    heads: int
    latent: bool  # a key is the value followed by the stored key
    scale: float
    softcap: float = 0.0
    window: int = 0
    sinks: Tensor | None = None  # [query heads] float32


class Slots(NamedTuple):
    """Room for the tokens `start` to `stop` of a row's step, after the `stored` of each stream of `table`.

    A negative count of stored tokens skips that many: they would be freed before anything read them.
    """

    memory: Memory
    table: Ids
    stored: Counts
    start: int
    stop: int
    channels: Ids | None = None  # [streams, width]: the key channels to keep
    centres: NDArray[np.float32] | None = None  # as in Write. A layer's may be set until it runs.
    fp8_scales: NDArray[np.float32] | None = None  # [streams, 2]


class RowPlan(NamedTuple):
    """What one row reads and writes in some layers. Here a stream is `place among the layers * heads + head`."""

    row: int
    layers: tuple[int, ...]
    spans: list[Span]
    slots: list[Slots]
    # If given, each token sees only itself exactly. These are the spans of the second token and of those after it,
    # which hold the earlier ones as they were just stored. Only the cpu backend takes them.
    later: tuple[list[Span], ...] = ()
    clusters: ClusterSpan | None = None


class Plan(NamedTuple):
    """A step, for all rows and layers. Its tensors are [batch, heads, tokens, width], and hold the rows' tokens one
    after another: either each row is an entry of the batch, or there is one entry."""

    counts: list[int]  # each row's new tokens
    rows: list[RowPlan]


class Asking(NamedTuple):
    queries: Tensor
    output: Tensor  # [batch, tokens, heads, width]
    counts: list[int] | None  # each row's queries, if only its last tokens have any
    softmax: Softmax


class PreparedStep(Protocol):
    def run(self, layer: int, keys: Tensor, values: Tensor, append: bool, asking: Asking | None = None) -> None:
        """Attends over each row's spans and new tokens, and writes those to its slots."""

    def clipped(self) -> Sequence[int]:
        """How many values each row's appends have clipped."""


class Backend(Protocol):
    name: str
    runs_ahead: bool  # its steps never wait for the device, so they can be traced
    has_sparse: bool  # it reads clusters

    @property
    def interpreter(self) -> Interpreter | None:
        """What runs a model's program, if it has that."""

    def new_memory(self, layout: Layout) -> Memory: ...

    def append(self, memory: Memory, table: Ids, stored: Counts, write: Write) -> int:
        """Encodes tokens after the `stored` of each stream. Returns how many values were clipped."""

    def attend(self, jobs: Sequence[AttentionJob], softmax: Softmax) -> None: ...

    def weigh(self, job: AttentionJob, softmax: Softmax, by_maximum: bool) -> None:
        """Fills `job.output`, float32 zeros [rows, heads, 1, tokens], with each token's attention weights,
        summed or maximised over the real queries and their group."""

    def cluster(self, memory: Memory, summary_memory: Memory, pages: Tensor, summaries: Tensor, latent: bool) -> None:
        """As `formats.clusters.cluster`, on copies of pages of those memories."""

    def uncluster(self, memory: Memory, summary_memory: Memory, pages: Tensor, summaries: Tensor) -> None: ...

    def prepare(self, plan: Plan) -> PreparedStep: ...

    def linear_kernel(self, rows: int) -> LinearKernel | None:
        """A faster `torch.nn.functional.linear` for inputs of so many rows. That gives None where it cannot run."""

    def delta_rule(self, call: DeltaCall, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output in v's dtype and a new float32 state, both contiguous. The call has rows and tokens."""


def tokens_of(x: Tensor, first: int, count: int, rows: int = 1) -> Tensor:
    """[rows, heads, count, width]: a view of some rows of a step's tensor, from its token `first`."""
    if len(x) > 1:
        return x[first // count : first // count + rows]
    return torch.unflatten(x[0, :, first : first + rows * count], 1, (rows, count)).transpose(0, 1)


def stack_tables(tables: Sequence[Ids]) -> Ids:
    """Their streams, one after another."""
    width = max(table.shape[1] for table in tables)
    padded = (
        np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=-1) if x.shape[1] < width else x for x in tables
    )
    return np.concatenate(list(padded))
