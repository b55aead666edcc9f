"""Lends a model's linear layers faster kernels, for the length of one pass on the cpu backend."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling


class _Thread(threading.local):
    """Other threads may be running the same model with a stock cache. They keep PyTorch's kernel."""

    multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor] = staticmethod(nn.functional.linear)


class _Loan:
    """One model's plain linear layers, and how many passes are using them."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [weakref.ref(module) for module in model.modules() if type(module) is nn.Linear]
        self._passes: set[int] = set()
        self._lock = threading.Lock()

    def begin(self) -> None:
        with self._lock:
            self._passes.add(threading.get_ident())
            for reference in self._layers:
                if type(layer := reference()) is nn.Linear:
                    vars(layer).setdefault("forward", MethodType(_forward, layer))

    def end(self) -> None:
        with self._lock:
            self._passes.discard(threading.get_ident())
            if not self._passes:
                for reference in self._layers:
                    if (layer := reference()) is not None and _is_lent(vars(layer).get("forward")):
                        del vars(layer)["forward"]


_STOCK_FORWARD = nn.Linear.forward
_this_thread = _Thread()
_loans: weakref.WeakKeyDictionary[nn.Module, _Loan] = weakref.WeakKeyDictionary()


@contextmanager
def lent_kernels(model: nn.Module, backend: str, tokens: int) -> Iterator[None]:
    """`tokens` counts those of all rows."""
    is_unwanted = os.environ.get("KVFOLD_NO_LINEAR") == "1" or nn.Linear.forward is not _STOCK_FORWARD
    if backend != "cpu" or is_unwanted or not _kernel().is_faster(tokens):
        yield
        return
    loan = _loans.get(model) or _loans.setdefault(model, _Loan(model))
    try:
        _this_thread.multiply = _kernel().linear
        loan.begin()
        yield
    finally:
        vars(_this_thread).clear()
        loan.end()


def has_own_forward(layer: nn.Module) -> bool:
    """Whether something else has replaced the layer's method, as offloading does."""
    method = vars(layer).get("forward")
    return method is not None and not _is_lent(method)


def _is_lent(method: Any) -> bool:
    return getattr(method, "__func__", None) is _forward


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    multiply = nn.functional.linear if is_compiling() else _this_thread.multiply
    return multiply(input, layer.weight, layer.bias)


@cache
def _kernel() -> Any:
    """An install without native code has no such module, and no cpu backend."""
    return import_module("kvfold.backends.cpu.linear")
