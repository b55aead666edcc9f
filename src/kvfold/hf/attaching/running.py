"""The forward pass that is running on this thread, which is kvfold's only ambient state, and the model's view of it."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import transformers
from torch import Tensor

from kvfold.backends.base import LinearKernel
from kvfold.cache.ragged import Mask
from kvfold.cache.settings import Architecture
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.caching.padding import Packing
from kvfold.hf.internals import CacheLayerMixin, DummyLayer, LinearAttentionLayer
from kvfold.runtime.recurrent import Piece
from kvfold.runtime.step import Step

Result = TypeVar("Result")

NOT_ATTACHED = "The model is not attached. Call kvfold.attach(model) before you run it with a kvfold cache."


class ForwardPass:
    """A step, as a model's layers run it: over a batch of `rows` by `tokens`, after so many `columns`."""

    def __init__(self, cache: "PassCache", step: Step, rows: int, tokens: int, columns: int, real: Mask | None) -> None:
        self.cache, self.step, self.shape, self.columns = cache, step, (rows, tokens), columns
        self.packing = None if real is None else Packing(real)
        self.updated: set[int] = set()
        self.linear: LinearKernel | None = None
        self.trusted: Any = None  # a `Trusted`, if the model's program may run
        self.ran: tuple[str | None, str | None] = None, None  # what ran it, and why not all of it was native
        self.piece: Piece | None = None  # that a recurrent layer is running, with its state and convolution inputs
        self.piece_state: Any = None
        self.piece_inputs: Any = None

    def run(self, call: Callable[[], Result]) -> Result:
        outer = running.forward
        # Not `finally`, whose first line an interrupt could skip.
        try:
            running.forward = self
            result = call()
            running.forward = outer
        except BaseException:
            running.forward = outer
            raise
        return result


class _Running(threading.local):
    forward: ForwardPass | None = None


running = _Running()


class Handle:
    """What `update` returns for keys and for values. It is no tensor, so code that wants one fails loudly."""

    __slots__ = ("forward", "keys", "layer", "projection", "values")
    forward: ForwardPass
    layer: int
    keys: Tensor
    values: Tensor
    projection: Any  # the module that expands latents, in MLA models

    def to(self, *args: Any, **kwargs: Any) -> "Handle":
        return self


class PagedLength(int):
    """A key length from a kvfold cache: the only sign that a mask function gets of which cache is in use."""

    window: int

    def __new__(cls, length: int, window: int) -> "PagedLength":
        self = super().__new__(cls, length)
        self.window = window
        return self


class TracedLength(NamedTuple):
    """Its counterpart in a traced step, whose graph must not depend on the length."""

    window: int


class PassCache(transformers.Cache):
    """The part of a cache that a model calls. It holds nothing, and answers from the running pass."""

    records_past = False  # whether assisted decoding may crop it

    def __init__(self, model: Architecture) -> None:
        self._architecture, owner = model, weakref.proxy(self)  # weak, so that dropping a cache frees it at once
        layers: list[Any] = [_RecurrentLayer() if x in model.recurrent else DummyLayer() for x in range(model.layers)]
        for layer, window in model.windows.items():
            layers[layer] = _PagedLayer(owner, layer, window)
        super().__init__(layers=layers)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """Stores nothing: the attention function does, when it gets the handle that this returns."""
        if (forward := running.forward) is None or forward.cache is not self:
            raise InvalidInput(NOT_ATTACHED)
        if layer_idx in forward.updated or key_states.ndim != 4 or key_states.shape[::2] != forward.shape:
            raise UnsupportedModel(
                f"Layer {layer_idx} does not cache exactly one key for each input token. Use a stock cache."
            )
        forward.updated.add(layer_idx)
        handle = Handle()
        handle.forward, handle.layer, handle.projection = forward, layer_idx, None
        handle.keys, handle.values = key_states, value_states
        return handle, handle

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Tokens seen, not tokens held: positions come from this."""
        forward = self.running_pass()
        return forward.columns + (forward.shape[1] if layer_idx in forward.updated else 0)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return PagedLength(self.running_pass().columns + query_length, self._architecture.windows.get(layer_idx, 0)), 0

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        state = self.running_pass().piece_state
        return None if state is None else state.matrix

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        piece = self.running_pass().piece
        return 0 if piece is None else piece.drafts

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Any:
        forward, states = (
            self.running_pass(),
            recurrent_states if isinstance(recurrent_states, list) else [recurrent_states],
        )
        if forward.piece is not None:
            forward.piece.record(layer_idx, forward.piece_inputs, states)
        return states[-1]

    @property
    def is_running(self) -> bool:
        return running.forward is not None and running.forward.cache is self

    def running_pass(self) -> ForwardPass:
        if running.forward is None or running.forward.cache is not self:
            raise InvalidInput(NOT_ATTACHED)
        return running.forward


class _PagedLayer(CacheLayerMixin):
    """What transformers expects in `cache.layers`. The cache answers for it."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, cache: Any, index: int, window: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._cache, self._index = cache, index
        self.is_sliding = window > 0
        if window:
            self.sliding_window = window

    @property
    def record_past(self) -> bool:
        return bool(self._cache.records_past)

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self._cache.records_past = value

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Pages are taken as tokens arrive."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(key_states, value_states, self._index)

    def get_mask_sizes(self, query_length: int) -> Any:
        return self._cache.get_mask_sizes(query_length, self._index)

    def get_seq_length(self) -> int:
        return int(self._cache.get_seq_length(self._index))

    def get_max_length(self) -> int:
        return self.sliding_window if self.is_sliding else -1


class _RecurrentLayer(LinearAttentionLayer):
    """transformers recognises a recurrent layer by this class. The cache answers every call for it."""

    is_compileable = False
