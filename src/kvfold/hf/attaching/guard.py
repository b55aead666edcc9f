"""Notices any change to some modules that could alter what they compute, quickly enough to be asked at every step."""

from collections.abc import Callable, Collection, Iterable
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from kvfold.hf import internals

_PLAIN = (bool, int, float, str, type(None))


class Guard:
    """A change of a weight in place needs none: the kernels read the model's own memory."""

    def __init__(
        self,
        roots: Iterable[nn.Module],
        config: Any,
        stamp: Callable[[list[Any]], bytes | None],
        read: Collection[nn.Module] | None = None,
        code: Iterable[tuple[Any, str]] = (),
    ) -> None:
        """Modules that were not `read` are called, so their own attributes may change. `code` is owners and names."""
        self._modules = modules = [module for root in roots for module in root.modules()]
        self._counted = [hooks for x in modules for hooks in (x._forward_hooks, x._forward_pre_hooks, x._modules)]
        self._counted.append(vars(config))
        code = list(dict.fromkeys([*code, *((type(module), "forward") for module in modules)]))
        self._code = [owner for owner, _ in code], [name for _, name in code]
        methods = {kind: [name for owner, name in code if owner is kind] for kind in set(map(type, modules))}
        places: list[tuple[Any, str]] = [(vars(config), name) for name in vars(config)]
        for module in modules:
            names, tables = ["_compiled_call_impl", *methods[type(module)]], list[Any]([module._modules])
            if read is None or module in read:
                names += [name for name, x in vars(module).items() if type(x) in _PLAIN and name[0] != "_"]
                tables += [x for x in (module._parameters, module._buffers) if isinstance(x, dict)]
            places += [(vars(module), name) for name in names] + [(x, name) for x in tables for name in x]
            places += [(vars(function), "forward") for function in internals.routed_functions(module).values()]
        self._owners, self._names = [owner for owner, _ in places], [name for _, name in places]
        self._values: list[Any] = list(map(dict.get, self._owners, self._names))
        self._tensors = [x for x in self._values if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided]
        # A program copies such a number, as it does an embedding's scale. A GPU would have to be waited for.
        self._numbers = [x for x in self._tensors if read is not None and not x.ndim and x.is_cpu]
        self._facts = self._read()
        dictionaries = {id(x): x for x in (*self._owners, *self._counted)}
        self._stamp, self._watched = stamp, [*modules, *dictionaries.values(), *self._tensors]
        self._last = self._stamps()

    def covers(self, module: nn.Module) -> bool:
        return module in self._modules

    def holds(self) -> bool:
        if (stamps := self._stamps())[0] is None or stamps != self._last:
            if not all(map(is_, map(dict.get, self._owners, self._names), self._values)) or self._read() != self._facts:
                return False
            self._last = stamps
        return True

    def _stamps(self) -> list[Any]:
        return [self._stamp(self._watched), *map(getattr, *self._code), *map(Tensor.item, self._numbers)]

    def _read(self) -> list[Any]:
        # Loops that run no Python code: a model has thousands of these.
        tensors = self._tensors
        return [
            *map(type, self._modules),
            *map(len, self._counted),
            *map(getattr, *self._code),
            *map(Tensor.item, self._numbers),
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.stride, tensors),
            *map(attrgetter("shape", "dtype"), tensors),
        ]
