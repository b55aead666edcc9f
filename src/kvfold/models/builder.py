"""What a family's table is written with. It reads a model's modules, and lists the operations that they stand for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, cast

from torch import Tensor, nn

from kvfold.backends import operations as op
from kvfold.backends.matrices import Matrix
from kvfold.backends.operations import Gating, Operation, Value

Module = Any  # a table reads whatever attributes its family has
Describe = TypeVar("Describe", bound=Callable[..., Value])
# RoPE's cosines and sines, from a tensor of the model's dtype and the positions.
Table = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Role = Literal["embedding", "plain", "attention", "recurrence", "layer"]


class Unknown(Exception):
    """A module is not what its table describes. The nearest one around it that can be called on its own is called."""

    def __init__(self, module: nn.Module, cause: str) -> None:
        super().__init__(cause)
        self.module, self.cause = module, cause


class Weights(Protocol):
    """Reads modules. Every method raises `Unknown` for one that it cannot vouch for."""

    def check(self, module: nn.Module) -> None:
        """That it runs its family's own code, and nothing else."""

    def tensor(self, module: nn.Module, name: str) -> Tensor: ...

    def matrix(self, linear: nn.Module) -> Matrix: ...

    def embedding(self, module: nn.Module) -> tuple[Matrix, float]:
        """Its rows, and what they are multiplied by."""

    def experts(self, module: nn.Module) -> list[tuple[Matrix, Matrix, Matrix]] | None:
        """Each one's gate, up and down. None if they lie as `ColumnExperts` says."""

    def activation(self, module: nn.Module) -> int: ...


class Target(NamedTuple):
    """A module that a `Call` runs, and how its own parent would call it."""

    module: nn.Module
    role: Role
    width: int
    unknown: tuple[nn.Module, str]  # the part that is to blame, and the cause
    layer: int | None
    table: int | None
    is_flat: bool  # it takes [tokens, width], and not a batch
    returns_pair: bool
    head_width: int = 0  # it takes [rows, tokens, heads, this]


def part(role: Role = "plain", returns_pair: bool = False) -> Callable[[Describe], Describe]:
    """Marks a function `(builder, module, x, ...)` that describes a module, which can be called in its place."""

    def mark(describe: Describe) -> Describe:
        @wraps(describe)
        def describe_or_call(p: "Builder", module: Module, *inputs: Any, **options: Any) -> Value:
            def described() -> Value:
                p.weights.check(module)
                return describe(p, module, *inputs, **options)

            values = tuple(x for x in inputs if isinstance(x, Value))
            return p.either(described, module, values, values[0].width, role, returns_pair or role == "attention")

        return cast(Describe, describe_or_call)

    return mark


class Builder:
    def __init__(self, weights: Weights, windows: Mapping[int, int], refused: Mapping[nn.Module, Unknown]) -> None:
        """`refused` are called, whatever they look like."""
        self.weights, self._windows, self._refused = weights, windows, refused
        self.operations: list[Operation] = []
        self.widths: list[int] = []  # of each value
        self.targets: list[Target] = []
        self.tables: list[Table] = []
        self.recurrent: list[int] = []  # the layer of each state
        self.embeddings: dict[str, Value] = {}  # by the keyword under which a caller may give them instead
        self.entangled: list[nn.Module] = []  # are all native or all called
        # What the operations that follow are for.
        self.layer: int | None = None
        self.table: int | None = None
        self.norm_offset = 0.0
        self._is_flat = False

    def emit(self, kind: Callable[..., Operation], width: int, *fields: Any, **named: Any) -> Value:
        self.widths.append(width)
        to = Value(len(self.widths) - 1, 0, width)
        self.operations.append(kind(to, *fields, **named))
        return to

    def either(
        self,
        describe: Callable[[], Value],
        module: nn.Module,
        inputs: tuple[Value, ...],
        width: Any,
        role: Role = "plain",
        returns_pair: bool = False,
        head_width: int = 0,
    ) -> Value:
        """The module's operations, or else a call of it, which gives `width` channels."""
        before = len(self.operations), len(self.targets), len(self.recurrent)
        if (unknown := self._refused.get(module)) is None:
            try:
                return describe()
            except Unknown as error:
                unknown = error.with_traceback(None)
            except (AttributeError, IndexError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
                unknown = Unknown(module, f"is not of its family's form ({error})")
        if not isinstance(width, int):
            raise Unknown(unknown.module, unknown.cause)
        del self.operations[before[0] :], self.targets[before[1] :], self.recurrent[before[2] :]
        blame = unknown.module, unknown.cause
        self.targets.append(
            Target(module, role, width, blame, self.layer, self.table, self._is_flat, returns_pair, head_width)
        )
        return self.emit(op.Call, width, inputs, len(self.targets) - 1)

    @contextmanager
    def flattened(self) -> Iterator[None]:
        """For modules whose parent gives them [tokens, width]."""
        self._is_flat = True
        try:
            yield
        finally:
            self._is_flat = False

    def mark(self, x: Value) -> None:
        self.operations.append(op.Mark(x))

    def add_table(self, table: Table) -> int:
        self.tables.append(table)
        return len(self.tables) - 1

    def embed(self, module: Module, keyword: str, width: int) -> Value:
        def describe() -> Value:
            matrix, scale = self.weights.embedding(module)
            return self.emit(op.Embed, matrix.inputs, matrix, scale)

        self.embeddings[keyword] = self.either(describe, module, (), width, "embedding")
        return self.embeddings[keyword]

    def linear(self, module: Module, x: Value) -> Value:
        def describe() -> Value:
            return self.product(self.weights.matrix(module), x)

        return self.either(describe, module, (x,), getattr(module, "out_features", None))

    def product(self, matrix: Matrix, x: Value) -> Value:
        if matrix.inputs != x.width:
            raise ValueError(f"a matrix of {matrix.inputs} inputs is given {x.width}")
        return self.emit(op.Product, matrix.outputs, x, matrix)

    def float_weight(self, linear: Module) -> Tensor:
        matrix = self.weights.matrix(linear)
        if matrix.bits or matrix.bias is not None:
            raise Unknown(linear, "is quantised or has a bias, so it cannot be absorbed")
        return matrix.weight

    def norm(self, module: Module, x: Value, head_width: int = 0) -> Value:
        def describe() -> Value:
            return self.head_norm(module, x, head_width or x.width)

        return self.either(describe, module, (x,), x.width, head_width=head_width)

    def head_norm(self, module: Module, x: Value, width: int, offset: float | None = None) -> Value:
        """Of each head. Attention modules arrange their heads in different ways, so it is not called on its own."""
        self.weights.check(module)
        epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
        if not getattr(module, "with_scale", True):
            return self.emit(op.Normalise, x.width, x, width, None, float(epsilon), 1.0)
        weight, offset = self.weights.tensor(module, "weight"), self.norm_offset if offset is None else offset
        return self.emit(op.Normalise, x.width, x, width, weight, float(epsilon), offset)

    def turn(
        self, x: Value, head_width: int, pairing: int = op.HALVES, start: int = 0, table: int | None = None
    ) -> Value:
        return self.emit(op.Turn, x.width, x, self.table if table is None else table, head_width, start, pairing)

    def gate(self, activation: int | Gating, gates: Value, values: Value | None = None) -> Value:
        gating = activation if isinstance(activation, Gating) else Gating(activation)
        return self.emit(op.Gate, (values or gates).width, gates, values, gating)

    def add(self, x: Value, y: Value, share: float = 1.0) -> Value:
        return self.emit(op.Add, x.width, x, y, 1.0, float(share), None)

    def scale(self, x: Value, factor: float = 1.0, weight: Tensor | None = None) -> Value:
        return self.emit(op.Add, x.width, x, None, float(factor), 0.0, weight)

    def join(self, *parts: Value) -> Value:
        return self.emit(op.Join, sum(x.width for x in parts), parts)

    def attend(
        self, module: Module, queries: Value, keys: Value, values: Value, head_width: int, **options: Any
    ) -> Value:
        """`head_width` is that of a query. The `options` are fields of `Attend`."""
        if not module.is_causal:
            raise Unknown(module, "is not causal")
        heads, kv_heads = queries.width // head_width, 1 if options.get("is_latent") else keys.width // head_width
        layer = options.pop("layer", module.layer_idx)
        options |= {"window": self._windows[layer]}
        width = heads * values.width // kv_heads
        return self.emit(op.Attend, width, queries, keys, values, layer, heads, kv_heads, module.scaling, **options)

    def convolve(self, owner: Module, module: Module, x: Value, activation: int = op.IDENTITY) -> Value:
        """It begins the recurrent state of `owner`'s layer."""
        self.weights.check(module)
        self.recurrent.append(owner.layer_idx)
        weight = self.weights.tensor(module, "weight")
        bias = None if module.bias is None else self.weights.tensor(module, "bias")
        return self.emit(op.Convolve, x.width, x, len(self.recurrent) - 1, weight.shape[2], weight, bias, activation)

    def delta(self, queries: Value, keys: Value, values: Value, decays: Value, betas: Value, key_heads: int) -> Value:
        """On the state that the last `convolve` began."""
        state = len(self.recurrent) - 1
        return self.emit(op.Delta, values.width, queries, keys, values, decays, betas, state, key_heads)
