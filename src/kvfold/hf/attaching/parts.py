"""Reads a live model's modules for its family's table, and says which of them are not what they seem."""

import inspect
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvfold.backends import operations as op
from kvfold.backends.matrices import Matrix
from kvfold.checks import has_data
from kvfold.hf import internals
from kvfold.hf.attaching.overrides import Override, own_forward
from kvfold.hf.weights.modules import QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from kvfold.models.builder import Unknown

_OURS: dict[type, Any] = {kind: kind.forward for kind in (QuantizedEmbedding, QuantizedExperts, QuantizedLinear)}


class LiveWeights:
    """It notes what it has relied on, for a `Guard` to watch."""

    def __init__(self, decoder: nn.Module) -> None:
        self.read: set[nn.Module] = set()
        self.code: dict[type, list[tuple[Any, str]]] = {}  # what a class's `forward` calls: each owner, and the name
        self._patches: dict[type, str | None] = {}
        self._home = type(decoder).__module__

    def check(self, module: nn.Module) -> None:
        if type(module).__module__ != self._home and type(module) not in (nn.Conv1d, nn.Dropout):
            raise Unknown(module, f"is a {_full_name(module)}")
        self._read(module)

    def objection(self, module: nn.Module) -> str | None:
        """Why calling the module may do more than its class's stock code does, apart from any hook."""
        kind = type(module)
        if kind not in self._patches:
            self.code[kind] = places = [(kind, "forward"), *_callees(kind, kind.forward, set())]
            patched = (name for owner, name in places if not _is_stock(getattr(owner, name)))
            self._patches[kind] = None if _OURS.get(kind) is kind.forward else next(patched, None)
        if (patch := self._patches[kind]) is not None:
            return f"runs a {patch} that is not the library's own"
        own = (x for _, name in self.code[kind] if (x := vars(module).get(name)) and not isinstance(x, Override))
        if own_forward(module) is not None or any(map(callable, own)):
            return "has a method of its own"
        if any("forward" in vars(function) for function in internals.routed_functions(module).values()):
            return "has kernels of its own"
        if type(module._parameters) is not dict:
            return "has offloaded weights"
        if module.training and any(vars(module).get(x) for x in ("attention_dropout", "p", "jitter_noise")):
            return "is in training, where it is random"
        return None

    def tensor(self, module: nn.Module, name: str) -> Tensor:
        return _plain(module, name, module._parameters.get(name, module._buffers.get(name)))

    def matrix(self, linear: nn.Module) -> Matrix:
        if type(linear) not in (nn.Linear, QuantizedLinear):
            is_adapted = hasattr(type(linear), "adapter_layer_names")
            raise Unknown(linear, "has an adapter" if is_adapted else f"is a {_full_name(linear)}")
        self._read(linear)
        if isinstance(linear, QuantizedLinear):
            return _plain_matrix(linear, linear.matrix())
        weight, bias = self.tensor(linear, "weight"), None if linear.bias is None else self.tensor(linear, "bias")
        return Matrix(weight, bias, 0, weight.shape[0], weight.shape[-1])

    def embedding(self, module: Any) -> tuple[Matrix, float]:
        self._read(module) if type(module) in (nn.Embedding, QuantizedEmbedding) else self.check(module)
        if isinstance(module, QuantizedEmbedding):
            matrix, dtype = _plain_matrix(module, module.matrix()), module.like.dtype
        elif module.max_norm is None:
            weight = self.tensor(module, "weight")
            matrix, dtype = Matrix(weight, None, 0, weight.shape[0], weight.shape[-1]), weight.dtype
        else:
            raise Unknown(module, "limits the length of its vectors")
        scale = getattr(module, "embed_scale", None)
        return matrix, 1.0 if scale is None else float(torch.as_tensor(scale).to(dtype))

    def experts(self, module: Any) -> list[tuple[Matrix, Matrix, Matrix]] | None:
        if type(module) is QuantizedExperts:
            self._read(module)
            self.read.update([module.gate, module.up, module.down])
            for matrix in module.matrices(0):
                _plain_matrix(module, matrix)
            return [module.matrices(expert) for expert in range(module.num_experts)]
        self.check(module)
        if module.is_transposed:
            return None
        inward, outward = self.tensor(module, "gate_up_proj").detach(), self.tensor(module, "down_proj").detach()
        stacks = ([Matrix(x, None, 0, len(x), x.shape[1]) for x in stack] for stack in (*inward.chunk(2, 1), outward))
        return list(zip(*stacks, strict=True))

    def activation(self, module: nn.Module) -> int:
        self._read(module)
        grid = torch.linspace(-12, 12, 97, dtype=torch.float32, device="cpu")
        grid = torch.cat([grid, grid.new_tensor([-1e4, 1e4])])
        known = {op.SILU: functional.silu(grid), op.GELU_TANH: functional.gelu(grid, approximate="tanh")}
        for activation, expected in known.items():
            if not list(module.parameters()) and torch.allclose(module(grid.clone()), expected, atol=1e-6):
                return activation
        raise Unknown(module, "is neither SiLU nor GELU in the tanh form")

    def _read(self, module: nn.Module) -> None:
        if has_hooks(module):
            raise Unknown(module, "has a hook")
        if module._compiled_call_impl is not None:
            raise Unknown(module, "is compiled")
        self.read.add(module)
        if objection := self.objection(module):
            raise Unknown(module, objection)


def has_hooks(module: nn.Module) -> bool:
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return bool(hooks) and not all(map(internals.is_capturing_hook, hooks))


def _plain(module: nn.Module, name: str, x: Any) -> Tensor:
    if type(x) not in (Tensor, nn.Parameter) or not (has_data(x) and x.is_cpu and x.is_contiguous()) or x.is_neg():
        raise Unknown(module, f"has a {name} that is not a plain, contiguous tensor on the CPU")
    if x.dtype == torch.float64:
        raise Unknown(module, f"has a {name} of 64 bits")
    return x  # type: ignore[no-any-return]


def _plain_matrix(module: nn.Module, matrix: Matrix) -> Matrix:
    for name in ("weight", "bias") if matrix.bias is not None else ("weight",):
        _plain(module, name, getattr(matrix, name))
    return matrix


def _full_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def _callees(kind: type, function: Any, seen: set[str]) -> Iterator[tuple[Any, str]]:
    """The methods and the file's functions that it names, and those that they name in turn."""
    function = inspect.unwrap(function.forward if isinstance(function, nn.Module) else function)
    if getattr(function, "__module__", None) != kind.__module__ or not hasattr(function, "__code__"):
        return
    for name in sorted(_names_in(function.__code__) - seen):
        seen.add(name)
        for owner in (sys.modules[kind.__module__], kind):
            found = vars(owner).get(name)
            if callable(found) and not isinstance(found, type):
                yield owner, name
                yield from _callees(kind, found, seen)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def _is_stock(function: Any) -> bool:
    """Whether it and all that it wraps are the libraries' own code."""
    if isinstance(function, nn.Module):
        return "forward" not in vars(function) and _is_stock(type(function).forward)
    if inspect.isbuiltin(function):
        return True
    code, inner = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    return code is not None and code.co_filename.startswith(_library_folders()) and (inner is None or _is_stock(inner))


@cache
def _library_folders() -> tuple[str, ...]:
    specs = map(find_spec, ("torch", "transformers", "kernels"))
    return tuple(f"{folder}/" for spec in specs if spec for folder in spec.submodule_search_locations or ())
