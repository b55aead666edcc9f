"""A decoding step that torch.compile can trace whole. The graph holds two operators for each attention layer, which
find the running step when they are called, so nothing in it depends on the history."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kvfold.backends.base import Softmax
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.attaching.overrides import Method
from kvfold.hf.attaching.running import ForwardPass, Handle, PassCache, TracedLength, running
from kvfold.runtime.step import Step

# Calls a model's stock forward method with some keywords.
Tracer = Callable[[Method, dict[str, Any]], Any]

_TRACED_TENSORS = {"input_ids", "position_ids", "attention_mask"}
_ARGUMENTS = "Tensor queries, Tensor keys, Tensor values, Tensor? sinks, int layer, bool latent, float scale, float cap"

_library = torch.library.Library("kvfold", "DEF")
# The compiler's own CUDA graphs would replay the plan of the step that they captured.
_library.define(f"attend({_ARGUMENTS}) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))
# Pages are no tensors of the graph. `order` stands for them, so that no append is dropped or moved past another.
_library.define(f"append(Tensor(a!) order, {_ARGUMENTS}) -> ()", tags=(torch.Tag.cudagraph_unsafe,))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, *options: Any) -> Tensor:
    step, layer, softmax = _running_layer(keys, *options)
    return step.read(layer, queries, keys, values, softmax)


def _append(order: Tensor, queries: Tensor, keys: Tensor, values: Tensor, *options: Any) -> None:
    step, layer, softmax = _running_layer(keys, *options)
    if layer not in step.written:
        step.append(layer, keys, values, (queries, softmax))


def _running_layer(
    keys: Tensor, sinks: Tensor | None, layer: int, latent: bool, scale: float, cap: float
) -> tuple[Step, int, Softmax]:
    if running.forward is None:
        raise InvalidInput("kvfold's operators run only in a pass of an attached model with a kvfold cache.")
    step = running.forward.step
    return step, layer, Softmax(keys.shape[1], latent, scale, cap, step.settings.model.windows[layer], sinks)


def _fake_attend(queries: Tensor, keys: Tensor, values: Tensor, *options: Any) -> Tensor:
    return queries.new_empty(queries.shape[0], queries.shape[2], queries.shape[1], values.shape[3])


_library.impl("attend", _attend, "CompositeExplicitAutograd")
_library.impl("append", _append, "CompositeExplicitAutograd")
torch.library.register_fake("kvfold::attend", _fake_attend, lib=_library)
torch.library.register_fake("kvfold::append", lambda *arguments: None, lib=_library)


class TracedCache(PassCache):
    """What the model gets in the place of the cache. It also stands for the pass and its step in a `Handle`."""

    has_history, listeners, packing = True, None, None

    def __init__(self, forward: ForwardPass, columns: Tensor) -> None:
        transformers.Cache.__init__(self, layers=forward.cache.layers)
        self.settings, self._columns, self._order = forward.step.settings, columns, torch.empty_like(columns)
        self._updated: set[int] = set()

    @property
    def step(self) -> "TracedCache":
        return self

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if layer_idx in self._updated or key_states.ndim != 4 or key_states.shape[2] != 1:
            raise UnsupportedModel(
                f"Layer {layer_idx} does not cache exactly one key for each input token. Use a stock cache."
            )
        self._updated.add(layer_idx)
        handle: Any = Handle()
        handle.forward, handle.layer, handle.projection = self, layer_idx, None
        handle.keys, handle.values = key_states, value_states
        return handle, handle

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """A tensor, as a static cache gives."""
        return self._columns + 1 if layer_idx in self._updated else self._columns

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> Any:
        return TracedLength(self.settings.model.windows.get(layer_idx, 0)), 0

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax, *_: Any) -> Any:
        arguments = queries, keys, values, softmax.sinks, layer, softmax.latent, softmax.scale, softmax.softcap
        output = torch.ops.kvfold.attend(*arguments)
        torch.ops.kvfold.append(self._order, *arguments)
        return output


def can_trace(forward: ForwardPass, inputs: Mapping[str, Any], has_padding: bool) -> bool:
    """Whether the pass is a plain decoding step. The trace has no mask, so padded rows need their positions."""
    settings, tensors = forward.step.settings, {name for name, x in inputs.items() if isinstance(x, Tensor)}
    return (
        forward.shape[1] == 1
        and forward.packing is None
        and tensors <= _TRACED_TENSORS
        and ("position_ids" in tensors or not has_padding)
        and not (torch.is_grad_enabled() or settings.model.recurrent or settings.projections)
        and all(feed.sequence.ids for feed in forward.step.feeds)
    )


def call_stock(stock: Method, inputs: dict[str, Any]) -> Any:
    return stock(**inputs)


def run_traced(forward: ForwardPass, stock: Method, inputs: Mapping[str, Any], columns: Tensor, tracer: Tracer) -> Any:
    """`columns` holds `forward.columns`. The output has the real cache in it."""
    stand_in = TracedCache(forward, columns)
    given = {name: stand_in if x is forward.cache else x for name, x in inputs.items() if name != "attention_mask"}
    return tree_map_only(TracedCache, lambda _: forward.cache, forward.run(lambda: tracer(stock, given)))


def resuming(callback: Any) -> Tracer:
    """Hands a step back to the torch.compile that kvfold has interrupted in order to plan it."""

    def trace(stock: Method, inputs: dict[str, Any]) -> Any:
        before = torch._C._dynamo.eval_frame.set_eval_frame(callback)
        try:
            return call_stock(stock, inputs)
        finally:
            torch._C._dynamo.eval_frame.set_eval_frame(before)

    return trace


class CompiledCall:
    """What `model.compile()` leaves on an attached model. A pass with a kvfold cache starts outside the compiler, so
    that planning is no break in the graph and `fullgraph=True` holds."""

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        self.stock: Any = model._compiled_call_impl
        self._eager, self.tracer = model._call_impl, torch.compile(call_stock, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        has_cache = any(isinstance(x, PassCache) for x in (*args, *kwargs.values()))
        return (self._eager if has_cache else self.stock)(*args, **kwargs)


def compile_model(model: Any, stock: Method, **options: Any) -> None:
    stock(**options)
    model._compiled_call_impl = CompiledCall(model, options)
