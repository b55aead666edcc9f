"""Replaces a method on one module, never on its class."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

Method = Callable[..., Any]


class Override:
    """Calls `function(module, original method, ...)`.

    It keeps the original's signature, which generate() inspects, follows its module through deepcopy,
    and does not keep the module alive.
    """

    def __init__(self, module: nn.Module, name: str, function: Method, previous: Method | None) -> None:
        self._module, self._function, self.previous = weakref.ref(module), function, previous
        self.__name__ = name

    @property
    def _original(self) -> Method:
        module = self._module()
        return self.previous or getattr(type(module), self.__name__).__get__(module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self.__name__, self._function, self.previous)


def override(module: nn.Module, name: str, function: Method) -> None:
    previous = vars(module).get(name)
    if not isinstance(previous, Override):
        vars(module)[name] = Override(module, name, function, previous)


def restore(module: nn.Module) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, Override) and name == value.__name__:
            del vars(module)[name]
            if value.previous is not None:
                vars(module)[name] = value.previous
