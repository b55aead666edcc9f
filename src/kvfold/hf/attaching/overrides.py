"""Replaces a method on one module, never on its class."""

import inspect
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvfold.hf.attaching.running import running

Method = Callable[..., Any]

STOCK_LINEAR = nn.Linear.forward


class Override:
    """Calls `function(module, original method, ...)`.

    It keeps the original's signature, which generate() inspects, and follows its module through deepcopy and
    pickling. It does not keep the module alive, because a cycle would hold the weights until the next collection.
    """

    def __init__(self, module: nn.Module, name: str, function: Any, previous: Method | None) -> None:
        self._module, self._function, self.previous = weakref.ref(module), function, previous
        self.__name__ = name

    @cached_property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.previous or getattr(type(self._module()), self.__name__).__get__(self._module()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        return self._function(
            module, self.previous or getattr(type(module), self.__name__).__get__(module), *args, **kwargs
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self.__name__, self._function, self.previous)


class ModelOverride(Override):
    """As a bound method does, it goes on working when it is all that is left of its model."""

    def __init__(self, module: nn.Module, name: str, function: Method, previous: Method | None) -> None:
        super().__init__(module, name, function, previous)
        self._module = _Revivable(module)  # type: ignore[assignment]


class _Revivable:
    """A weak reference that inherits its module's attributes, and makes another module of them if it is asked again."""

    def __init__(self, module: nn.Module) -> None:
        self._kind, self._attributes = type(module), vars(module)
        self._reference: Callable[[], nn.Module | None] = weakref.ref(module, partial(_inherit, weakref.ref(self)))

    def __call__(self) -> nn.Module:
        if (module := self._reference()) is None:
            module = object.__new__(self._kind)
            for name, value in self._attributes.items():
                vars(module)[name] = ModelOverride(module, name, *value) if isinstance(value, _Unbound) else value
            self._reference = lambda: module
        return module


class _Unbound(NamedTuple):
    function: Method
    previous: Method | None


def _inherit(heir: "weakref.ref[_Revivable]", _: object) -> None:
    """The copy lacks the overrides, so nothing in it leads back to its holder."""
    if (reference := heir()) is not None and Override is not None:  # at exit, a module's names turn to None
        reference._attributes = {
            name: _Unbound(x._function, x.previous) if isinstance(x, Override) else x
            for name, x in reference._attributes.items()
        }


class LinearOverride(Override):
    """Lends a plain linear layer the running pass's kernel."""

    def __call__(self, input: Tensor) -> Tensor:
        layer: Any = self._module()
        forward = None if torch.compiler.is_compiling() else running.forward
        if forward and type(layer) is nn.Linear:
            own: Any = layer._parameters
            if forward.linear and not torch.is_autocast_enabled("cpu"):
                output = None if torch.is_grad_enabled() else forward.linear(input, layer.weight, layer.bias)
                if output is not None:
                    return output
            elif nn.Linear.forward is STOCK_LINEAR and "weight" in own and "bias" in own:
                # The stock method without its slow look-ups, which repays the host for this detour.
                return nn.functional.linear(input, own["weight"], own["bias"])
        return type(layer).forward(layer, input)  # type: ignore[no-any-return]


def override(module: nn.Module, name: str, function: Method | None, kind: type[Override] = Override) -> None:
    previous = vars(module).get(name)
    if not isinstance(previous, Override):
        vars(module)[name] = kind(module, name, function, previous)


def restore(module: nn.Module) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, Override) and name == value.__name__:
            del vars(module)[name]
            if value.previous is not None:
                vars(module)[name] = value.previous


def own_forward(module: nn.Module) -> Method | None:
    """What something else has put in the place of the module's method, as offloading does."""
    method = vars(module).get("forward")
    return method.previous if isinstance(method, Override) else method
