"""Notices any change to some modules that could alter what they compute, quickly enough to be asked at every step."""

import inspect
from collections.abc import Callable, Iterable
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from kvfold.hf import internals
from kvfold.hf.attaching.structure import NUMBERS


class Guard:
    """A change of a weight in place needs none: the kernels read the model's own memory."""

    def __init__(self, roots: Iterable[nn.Module], config: Any, stamp: Callable[[list[Any]], bytes | None]) -> None:
        self._modules = modules = [module for root in roots for module in root.modules()]
        self._counted = [hooks for x in modules for hooks in (x._forward_hooks, x._forward_pre_hooks)]
        self._counted.append(vars(config))
        self._classes = list({type(module) for module in modules})
        places: list[tuple[Any, str]] = [(vars(config), name) for name in vars(config)]
        for module in modules:
            names = ["forward", *(name for name in NUMBERS if name in vars(module))]
            places += [
                (vars(module), name) for name in names + ["training"] * ("attention_dropout" in names or "p" in names)
            ]
            places += [(x, name) for x in (module._modules, module._parameters, module._buffers) for name in x]
            places += [(vars(function), "forward") for function in internals.routed_functions(module).values()]
        namespaces = {type(x): internals.code_namespace(x) for x in modules if inspect.isfunction(type(x).forward)}
        places += [(namespace, internals.ROPE_FUNCTION) for namespace in namespaces.values()]
        self._owners, self._names = [owner for owner, _ in places], [name for _, name in places]
        self._values: list[Any] = list(map(dict.get, self._owners, self._names))
        self._tensors = [x for x in self._values if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided]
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
        return [self._stamp(self._watched), *map(attrgetter("forward"), self._classes)]

    def _read(self) -> list[Any]:
        # Loops that run no Python code: a model has thousands of these.
        tensors = self._tensors
        return [
            *map(type, self._modules),
            *map(len, self._counted),
            *map(attrgetter("forward"), self._classes),
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.stride, tensors),
            *map(attrgetter("shape", "dtype"), tensors),
        ]
