"""Decoding steps as CUDA graphs. This has never run on a GPU, so it is off unless KVFOLD_CUDA_GRAPHS is 1."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kvfold.errors import BackendUnavailable
from kvfold.hf.attaching.guard import Guard
from kvfold.hf.attaching.overrides import Method, own_forward
from kvfold.hf.attaching.running import ForwardPass, PassCache
from kvfold.hf.attaching.traced import Tracer, call_stock, run_traced

SWITCH = "KVFOLD_CUDA_GRAPHS"
MOST_GRAPHS = 8  # each holds the activations of a step


def capture(call: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """What replays the call's kernels, and the result that they fill. None of them has run yet."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = call()
    return graph.replay, result


@dataclass
class _Graph:
    """Each step's plan and inputs are copied into these tensors, whose addresses the graph holds."""

    plan: Tensor
    inputs: dict[str, Tensor]
    columns: Tensor
    replay: Callable[[], None] | None = None
    output: Any = None


class Graphs:
    """A model's graphs: one for each batch size and kind of cache. A copy of the model starts with none."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._guard: Guard | None = None
        self._is_plain = False
        self._thread: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, ()

    def run(self, model: Any, forward: ForwardPass, stock: Method, inputs: Mapping[str, Any], tracer: Tracer) -> Any:
        """None where the step cannot be a graph. The first step of a kind compiles its kernels, and the second is
        captured."""
        if (key := self._key(model, forward, inputs)) is None:
            return None
        step, graph = forward.step, self._graphs.get(key := (key, tracer is call_stock))
        prepared: Any = next(iter(step.prepared.values()))
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and name != "attention_mask"}
        if is_new := graph is None:
            if len(self._graphs) >= MOST_GRAPHS:
                return None
            own = {name: torch.empty_like(x) for name, x in tensors.items()}
            graph = _Graph(plan := prepared.fix(None), own, plan.new_empty(()))
        else:
            prepared.fix(graph.plan)
        for name, x in tensors.items():
            graph.inputs[name].copy_(x)
        graph.columns.fill_(forward.columns)

        def call() -> Any:
            return run_traced(forward, stock, {**inputs, **graph.inputs}, graph.columns, tracer)

        if is_new:
            output, self._graphs[key] = call(), graph
            return output
        if graph.replay is None:
            try:
                replay, output = capture(call, graph.plan.device)
            except RuntimeError as error:
                raise BackendUnavailable(f"This model's step cannot be captured ({error}). Unset {SWITCH}.") from error
            # The graph must not keep the cache that it was captured with.
            graph.output, graph.replay = tree_map_only(PassCache, lambda _: PassCache, output), replay
        graph.replay()
        step.written.update(step.prepared)
        return tree_map_only((Tensor, type), lambda x: forward.cache if x is PassCache else x.clone(), graph.output)

    def _key(self, model: Any, forward: ForwardPass, inputs: Mapping[str, Any]) -> Any:
        """All that the captured launches depend on. One thread has the graphs, since they have one set of buffers."""
        step, shape = forward.step, forward.step.settings.model
        self._thread = self._thread or threading.get_ident()
        prepared = set(step.prepared.values())
        if not step.is_plain or shape.rope_base or shape.rope_switch or self._thread != threading.get_ident():
            return None
        if len(prepared) != 1 or (structure := getattr(prepared.pop(), "structure", None)) is None:
            return None
        if self._guard is None or not (all(map(self._guard.covers, model.children())) and self._guard.holds()):
            self._graphs, self._is_plain = {}, all(map(_is_plain, list(model.modules())[1:]))
            self._guard = Guard(model.children(), model.config, lambda _: None)
        hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
        if hooks or model.training or not self._is_plain:
            return None
        others = {name: x for name, x in inputs.items() if x is not forward.cache and name != "attention_mask"}
        if not all(x is None or isinstance(x, Tensor | int) for x in others.values()):
            return None
        described = ((name, (x.shape, x.dtype) if isinstance(x, Tensor) else x) for name, x in others.items())
        modes = torch.is_inference_mode_enabled(), torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")
        gains = step.settings.key_gains  # the graph reads this very object's tensors
        return type(model), structure, modes, id(gains), gains, tuple(described)


def _is_plain(module: nn.Module) -> bool:
    """A replay runs no Python: no hook, no offloading, and no adapter that may be switched off."""
    is_stock = type(module).__module__.startswith(("torch.", "transformers."))
    return is_stock and not (module._forward_hooks or module._forward_pre_hooks or own_forward(module))
