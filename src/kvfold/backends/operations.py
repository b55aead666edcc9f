"""The operations that a model is made of, as a backend that can run them is told of them.

Each reads values and writes a new one, `to`. Activations are float32, and weights are the model's own tensors.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.matrices import Matrix

# `capped` is `limit * tanh(x / limit)`. `clamped` is gpt-oss's: `x * sigmoid(alpha * x) * (value + 1)`, within `limit`.
IDENTITY, SILU, GELU_TANH, SIGMOID, SOFTPLUS, CAPPED, CLAMPED = range(7)
# The channels that RoPE turns together. The last also moves each pair's two channels into separate halves.
HALVES, NEIGHBOURS, NEIGHBOURS_INTO_HALVES = range(3)


class Value(NamedTuple):
    """Some channels of an operation's result, for every token."""

    number: int
    offset: int
    width: int

    def split(self, *widths: int) -> list["Value"]:
        if sum(widths) != self.width:
            raise ValueError(f"{self.width} channels cannot be split into {widths}")
        return [Value(self.number, self.offset + sum(widths[:n]), width) for n, width in enumerate(widths)]

    def chunks(self, count: int) -> list["Value"]:
        return self.split(*[self.width // count] * count)


class Gating(NamedTuple):
    activation: int
    alpha: float = 1.0
    limit: float = 1.0


class Embed(NamedTuple):
    to: Value
    matrix: Matrix
    scale: float


class Normalise(NamedTuple):
    """Each run of `width` channels by the root of its mean square, times `offset + weight`."""

    to: Value
    x: Value
    width: int
    weight: Tensor | None
    epsilon: float
    offset: float


class Product(NamedTuple):
    to: Value
    x: Value
    matrix: Matrix


class Turn(NamedTuple):
    """RoPE, on as many of each head's channels from `start` as the table has."""

    to: Value
    x: Value
    table: int
    head_width: int
    start: int
    pairing: int


class Gate(NamedTuple):
    """The activation of `gates`, times any `values`. One gate may serve all of them."""

    to: Value
    gates: Value
    values: Value | None
    gating: Gating


class Add(NamedTuple):
    """`(x_share * x + y_share * y) * weight`, where the weight is one number."""

    to: Value
    x: Value
    y: Value | None
    x_share: float
    y_share: float
    weight: Tensor | None


class Join(NamedTuple):
    to: Value
    parts: tuple[Value, ...]


class Attend(NamedTuple):
    """Over a layer's history and the step's own tokens. A layer that shares another's keys does not append them."""

    to: Value
    queries: Value
    keys: Value
    values: Value
    layer: int
    heads: int
    kv_heads: int
    scale: float
    softcap: float = 0.0
    window: int = 0
    sinks: Tensor | None = None
    is_latent: bool = False
    appends: bool = True


class Absorb(NamedTuple):
    """Each head times `count` rows from `start` of its own part of `weight` [heads, rows, latent].

    Inward, the head's first `count` channels become a latent, and the others follow it. Outward is the transpose.
    """

    to: Value
    x: Value
    weight: Tensor
    heads: int
    rows: int
    latent: int
    start: int
    count: int  # type: ignore[assignment]
    is_inward: bool


class Convolve(NamedTuple):
    """Each channel over its last `taps` tokens. `state` counts the program's recurrent layers."""

    to: Value
    x: Value
    state: int
    taps: int
    weight: Tensor
    bias: Tensor | None
    activation: int


class Decay(NamedTuple):
    """The delta rule's log decay: `-exp(log_rates) * softplus(x + bias)`, with a rate for each head."""

    to: Value
    x: Value
    heads: int
    log_rates: Tensor
    bias: Tensor


class Delta(NamedTuple):
    """The gated delta rule, which normalises queries and keys. Each head, or each key channel, has a decay."""

    to: Value
    queries: Value
    keys: Value
    values: Value
    decays: Value
    betas: Value
    state: int
    key_heads: int


class Route(NamedTuple):
    """From a router's logits, the numbers of the chosen experts and then their shares.

    Scores are a softmax or sigmoids. The `bias` counts only in the choice, which is made within the best groups.
    """

    to: Value
    x: Value
    is_sigmoid: bool = False
    normalises: bool = True
    scale: float = 1.0
    bias: Tensor | None = None
    groups: int = 1
    chosen_groups: int = 1
    expert_scales: Tensor | None = None


class Experts(NamedTuple):
    """The sum of the chosen experts' gated MLPs. Each has a gate, an up and a down matrix."""

    to: Value
    x: Value
    routes: Value
    middle: int
    gating: Gating
    matrices: tuple[tuple[Matrix, Matrix, Matrix], ...]


class ColumnExperts(NamedTuple):
    """The same for floats that lie as [experts, inputs, outputs], with gates and values taking turns."""

    to: Value
    x: Value
    routes: Value
    middle: int
    gating: Gating
    experts: int
    inward: Tensor
    inward_bias: Tensor
    outward: Tensor
    outward_bias: Tensor


class Call(NamedTuple):
    """Whatever the program does not know. The backend stops here, and its caller writes `to`."""

    to: Value
    inputs: tuple[Value, ...]
    target: int


class Mark(NamedTuple):
    """A place where `x` can be read and written."""

    x: Value


class Narrow(NamedTuple):
    """From here on, these values have only the tokens whose results are wanted."""

    values: tuple[Value, ...]


class Emit(NamedTuple):
    x: Value


Operation = Any
# These see all of a step's tokens at once. The others between them run together, on a tile of tokens at a time.
STEP_OPERATIONS = (Embed, Attend, Absorb, Convolve, Delta, Experts, ColumnExperts, Call, Mark, Narrow)


def values_in(operation: Operation) -> Iterator[Value]:
    for field in operation:
        if isinstance(field, Value):
            yield field
        elif type(field) is tuple and field and isinstance(field[0], Value):
            yield from field


class Buffer(NamedTuple):
    width: int
    is_local: bool  # its values live only between two of the STEP_OPERATIONS, so it holds only a tile


class Inputs(NamedTuple):
    """What a step brings to a program. Tensors are contiguous, and hold the rows' tokens one after another."""

    tokens: int
    counts: list[int]  # of each row
    ids: Tensor | None
    tables: list[tuple[Tensor, Tensor]]  # RoPE's cosines and sines, [tokens, turned channels]; they repeat if shorter
    step: Any  # a `PreparedStep`, unless the caller runs every `Attend`
    key_gains: Mapping[int, NDArray[np.float32]]
    states: list[list[Tensor]]  # sets of recurrent state: a convolution's inputs and a matrix for each layer
    # For each row: a first token, a count, and the set and its row before and after them. Set -1 is all zeros.
    stretches: list[list[tuple[int, int, int, int, int, int]]]
    kept: list[int]  # how many of each row's last tokens pass `Narrow`; empty for all
    output: Tensor | None  # for `Emit`


class Run(Protocol):
    @property
    def rows(self) -> int:
        """The tokens that values have now."""

    def advance(self, start: int, stop: int) -> int:
        """Runs operations, and returns how far it came. Both are at or just after one of the STEP_OPERATIONS."""

    def read(self, value: Value, tensor: Tensor) -> None: ...

    def write(self, value: Value, tensor: Tensor) -> None: ...


class Interpreter(Protocol):
    def is_faster(self, tokens: int, is_quantised: bool) -> bool:
        """Than PyTorch, on this processor."""

    def stamp(self, objects: list[Any]) -> bytes | None:
        """Differs after any change to their types, a dict's entries or a tensor's place and shape. None if unknown."""

    def bind(self, operations: list[Operation], homes: list[int], buffers: list[Buffer], dtype: torch.dtype) -> Any:
        """`homes` has each value's buffer, and `dtype` is the cache's. Raises ValueError or TypeError if it cannot."""

    def start(self, bound: Any, inputs: Inputs) -> Run: ...
