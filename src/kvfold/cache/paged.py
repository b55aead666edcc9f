"""The paged cache on plain tensors."""

import itertools
from collections.abc import Sequence
from typing import overload

import numpy as np
import torch
from torch import Tensor

from kvfold.autograd import refuse_gradient
from kvfold.backends.base import Job
from kvfold.cache.history import History
from kvfold.cache.options import FP8Scales, check_scales, check_window, layer_scales, make_softmax
from kvfold.cache.spec import Geometry, LayerSpec
from kvfold.cache.store import Store
from kvfold.checks import check_tensor, resolve_device, whole_number
from kvfold.errors import InvalidInput
from kvfold.formats import MAX_WIDTH, Format, codec_for, parse_format
from kvfold.pages import held_bytes


class PagedKVCache:
    """Keys and values of any number of sequences, in pages that attention reads as they are.

    Different sequences may be used from different threads. A call that raises changes nothing.
    """

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        format: Format = "int8",
        *,
        value_dim: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        window: int | None = None,
        scales: FP8Scales | None = None,
        max_bytes: int | None = None,
        backend: str = "auto",
    ) -> None:
        layers, names = range(whole_number("num_layers", num_layers, 1)), parse_format(format)
        codec_for("exact", dtype)
        self._geometry = geometry = Geometry(
            whole_number("num_kv_heads", num_kv_heads, 1),
            whole_number("head_dim", head_dim, 1, MAX_WIDTH),
            whole_number("value_dim", head_dim if value_dim is None else value_dim, 1, MAX_WIDTH),
            dtype,
            dtype,
            resolve_device(device),
        )
        if scales is not None:
            check_scales(scales, names, layers)
        self._window = check_window(window)
        self._store = Store(backend, max_bytes)
        self._backend = self._store.backend(geometry.device)
        self._specs = [
            LayerSpec.build(
                self._store,
                geometry,
                names,
                self._window,
                None if scales is None else layer_scales(scales, layer, geometry.heads),
            )
            for layer in layers
        ]
        self._sequences: dict[int, list[History]] = {}
        self._ids = itertools.count()

    @property
    def nbytes(self) -> int:
        """The pages in use, a shared one counted once, and their tables."""
        return held_bytes(table for history in self._histories() for table in history.tables())

    @property
    def clipped_values(self) -> int:
        """How many values of the live sequences were beyond the range of their fixed FP8 scale."""
        return sum(int(history.clipped) for history in self._histories())

    @property
    def backend(self) -> str:
        return self._backend.name

    def allocate_sequence(self) -> int:
        """A new, empty sequence. Ids are never reused."""
        return self._add([History.empty(spec, 1) for spec in self._specs])

    def fork_sequence(self, seq: int) -> int:
        """A copy that shares its pages with `seq` until either is written to."""
        return self._add([history.fork() for history in self._layers(seq)])

    def free_sequence(self, seq: int) -> None:
        self._layers(seq)
        del self._sequences[seq]

    def seq_len(self, layer: int, seq: int) -> int:
        """The tokens appended, including any that a window has freed."""
        return self._history(layer, seq).fewest

    def append(self, layer: int, seq: int, keys: Tensor, values: Tensor) -> None:
        """`keys` and `values` are [kv_heads, T, D]."""
        history, geometry = self._history(layer, seq), self._geometry
        like = geometry.key_dtype, geometry.device
        check_tensor("keys", keys, [geometry.heads, "tokens", geometry.key_width], *like)
        check_tensor("values", values, [geometry.heads, keys.shape[1], geometry.value_width], *like)
        if tokens := keys.shape[1]:
            history = history.append(keys.detach().resolve_neg()[None], values.detach().resolve_neg()[None])
            # Each new token may yet be a query, and needs its own window.
            self._sequences[seq][layer] = history.trim(window_spare=tokens)

    @overload
    def attend(
        self,
        layer: int,
        seq: int,
        queries: Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...

    @overload
    def attend(
        self,
        layer: int,
        seq: Sequence[int],
        queries: Sequence[Tensor],
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> list[Tensor]: ...

    def attend(
        self,
        layer: int,
        seq: int | Sequence[int],
        queries: Tensor | Sequence[Tensor],
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor | list[Tensor]:
        """Causal attention for the last Tq tokens: [q_heads, Tq, D] in and out.

        With a list of sequences and a list of queries, one kernel call gives a list of outputs.
        """
        if not isinstance(seq, Sequence):
            return self.attend(layer, [seq], [queries], scale=scale, softcap=softcap, sinks=sinks)[0]  # type: ignore[list-item]
        if not isinstance(queries, Sequence) or len(queries) != len(seq):
            raise InvalidInput(f"A list of {len(seq)} sequences needs a list of {len(seq)} query tensors.")
        jobs: list[Job] = []
        for one, given in zip(seq, queries, strict=True):
            jobs.append(self._job(self._history(layer, one), given, jobs[0].queries.shape[1] if jobs else "q_heads"))
        if jobs:
            softmax = make_softmax(queries[0], self._geometry.heads, scale, softcap, self._window, sinks)
            self._backend.attend(jobs, softmax)
        return [refuse_gradient(job.output[0], given) for job, given in zip(jobs, queries, strict=True)]

    def get_kv(self, layer: int, seq: int, *, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """The tokens held, decoded: [kv_heads, T, D] each, in the cache's dtype unless another is given."""
        keys, values = self._history(layer, seq).read(0)
        dtype = dtype or self._geometry.key_dtype
        return keys.to(dtype), values.to(dtype)

    def truncate(self, seq: int, length: int) -> None:
        """Keeps the first `length` tokens in every layer."""
        layers = self._layers(seq)
        length = whole_number("length", length, 0, max(history.fewest for history in layers))
        layers[:] = [history.drop_last(np.maximum(history.tokens - length, 0)) for history in layers]

    def _job(self, history: History, queries: Tensor, heads: int | str) -> Job:
        geometry = self._geometry
        check_tensor("queries", queries, [heads, "tokens", geometry.key_width], geometry.key_dtype, geometry.device)
        if self._window and history.held[0] < min(history.fewest, queries.shape[1] + self._window - 1):
            raise InvalidInput(
                f"The window has freed keys that {queries.shape[1]} queries would need. Attend after each append."
            )
        output = queries.new_empty(1, *queries.shape[:2], geometry.value_width)
        return Job(queries.detach().resolve_neg()[None], output, history.spans())

    def _add(self, layers: list[History]) -> int:
        seq = next(self._ids)
        self._sequences[seq] = layers
        return seq

    def _histories(self) -> list[History]:
        return [history for layers in list(self._sequences.values()) for history in layers]

    def _layers(self, seq: int) -> list[History]:
        if not isinstance(seq, int | np.integer) or seq not in self._sequences:
            raise InvalidInput(f"There is no sequence {seq!r}: it was freed, or did not come from allocate_sequence().")
        return self._sequences[seq]

    def _history(self, layer: int, seq: int) -> History:
        return self._layers(seq)[whole_number("layer", layer, 0, len(self._specs) - 1)]
