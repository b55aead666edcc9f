"""The paged cache on plain tensors."""

import itertools
from collections import abc
from typing import overload

import numpy as np
import torch
from torch import Tensor

from kvfold.autograd import refuse_gradient
from kvfold.backends.base import AttentionJob, Plan, RowPlan
from kvfold.cache.history import History
from kvfold.cache.options import FP8Scales, check_window, make_softmax
from kvfold.cache.pools import Pools
from kvfold.cache.sequence import Sequence, total_bytes
from kvfold.cache.settings import Architecture, Settings
from kvfold.cache.spec import Geometry, LayerSpec
from kvfold.checks import check_tensor, resolve_device, whole_number
from kvfold.errors import InvalidInput, forget_locals
from kvfold.formats import MAX_WIDTH, Format, codec_for
from kvfold.formats.codecs import saturated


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
        max_bytes: int | str | None = None,
        backend: str = "auto",
    ) -> None:
        layers = range(whole_number("num_layers", num_layers, 1))
        codec_for("exact", dtype)
        self._geometry = geometry = Geometry(
            whole_number("num_kv_heads", num_kv_heads, 1),
            whole_number("head_dim", head_dim, 1, MAX_WIDTH),
            whole_number("value_dim", head_dim if value_dim is None else value_dim, 1, MAX_WIDTH),
            dtype,
            dtype,
            resolve_device(device),
        )
        self._window, self._pools = check_window(window), Pools(backend, max_bytes)
        self._backend = self._pools.backend(geometry.device)
        model = Architecture(len(layers), dict.fromkeys(layers, self._window))
        settings = Settings.of(model, self._pools, format, scales=scales)
        # The caller appends to one layer at a time, so each has a history of its own.
        spec = LayerSpec.build(self._pools, geometry, settings.format, self._window)
        self._empty = Sequence(settings, tuple(settings.with_scales(History.empty(spec, (x,))) for x in layers))
        self._sequences: dict[int, Sequence] = {}
        self._ids = itertools.count()

    @property
    def nbytes(self) -> int:
        """The pages in use, a shared one counted once, and their tables."""
        return total_bytes(list(self._sequences.values()))

    @property
    def clipped_values(self) -> int:
        """How many values of the live sequences were beyond the range of their fixed FP8 scale."""
        return sum(int(sequence.clipped) for sequence in list(self._sequences.values()))

    @property
    def backend(self) -> str:
        return self._backend.name

    def allocate_sequence(self) -> int:
        """A new, empty sequence. Ids are never reused."""
        return self._add(self._empty)

    def fork_sequence(self, seq: int) -> int:
        """A copy that shares its pages with `seq` until either is written to."""
        return self._add(self._twin(seq))

    def free_sequence(self, seq: int) -> None:
        self._sequence(seq)
        del self._sequences[seq]
        self._pools.release()

    def seq_len(self, layer: int, seq: int) -> int:
        """The tokens appended, including any that a window has freed."""
        return self._history(layer, seq).tokens

    def append(self, layer: int, seq: int, keys: Tensor, values: Tensor) -> None:
        """`keys` and `values` are [kv_heads, T, D]."""
        self._history(layer, seq)
        geometry = self._geometry
        like = geometry.key_dtype, geometry.device
        check_tensor("keys", keys, [geometry.heads, "tokens", geometry.key_width], *like)
        check_tensor("values", values, [geometry.heads, keys.shape[1], geometry.value_width], *like)
        if keys.shape[1]:
            try:
                self._sequences[seq] = self._appended(self._sequences[seq], layer, keys, values)
            except BaseException as error:
                forget_locals(error)
                raise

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
        seq: abc.Sequence[int],
        queries: abc.Sequence[Tensor],
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> list[Tensor]: ...

    def attend(
        self,
        layer: int,
        seq: int | abc.Sequence[int],
        queries: Tensor | abc.Sequence[Tensor],
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor | list[Tensor]:
        """Causal attention for the last Tq tokens: [q_heads, Tq, D] in and out.

        With a list of sequences and a list of queries, one kernel call gives a list of outputs.
        """
        if not isinstance(seq, abc.Sequence):
            return self.attend(layer, [seq], [queries], scale=scale, softcap=softcap, sinks=sinks)[0]  # type: ignore[list-item]
        if not isinstance(queries, abc.Sequence) or len(queries) != len(seq):
            raise InvalidInput(f"A list of {len(seq)} sequences needs a list of {len(seq)} query tensors.")
        jobs: list[AttentionJob] = []
        for one, given in zip(seq, queries, strict=True):
            jobs.append(self._job(self._history(layer, one), given, jobs[0].queries.shape[1] if jobs else "q_heads"))
        if jobs:
            softmax = make_softmax(queries[0], self._geometry.heads, scale, softcap, self._window, sinks)
            self._backend.attend(jobs, softmax)
        return [refuse_gradient(job.output[0], given) for job, given in zip(jobs, queries, strict=True)]

    def get_kv(self, layer: int, seq: int, *, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """The tokens held, decoded: [kv_heads, T, D] each, in the cache's dtype unless another is given."""
        keys, values = self._history(layer, seq).decode()
        dtype = dtype or self._geometry.key_dtype
        return saturated(keys, dtype), saturated(values, dtype)

    def truncate(self, seq: int, length: int) -> None:
        """Keeps the first `length` tokens in every layer."""
        length = whole_number("length", length, 0, max(history.tokens for history in self._sequence(seq).histories))
        histories = tuple(history.crop(length) for history in self._sequences[seq].histories)
        self._sequences[seq] = self._sequences[seq]._replace(histories=histories)
        self._pools.release()

    def _appended(self, before: Sequence, layer: int, keys: Tensor, values: Tensor) -> Sequence:
        # Each new token may yet be a query, and needs its own window.
        history, slots = before.histories[layer].reserve(tokens := keys.shape[1], spare_window=tokens)
        step = self._backend.prepare(Plan([tokens], [RowPlan(0, (0,), [], slots)]))
        step.run(0, keys.detach().resolve_neg()[None], values.detach().resolve_neg()[None], True)
        histories = *before.histories[:layer], history, *before.histories[layer + 1 :]
        return Sequence(before.settings, histories, clipped=before.clipped + step.clipped()[0])

    def _job(self, history: History, queries: Tensor, heads: int | str) -> AttentionJob:
        geometry = self._geometry
        check_tensor("queries", queries, [heads, "tokens", geometry.key_width], geometry.key_dtype, geometry.device)
        if self._window and history.held[0] < min(history.tokens, queries.shape[1] + self._window - 1):
            raise InvalidInput(
                f"The window has freed keys that {queries.shape[1]} queries would need. Attend after each append."
            )
        output = queries.new_empty(1, *queries.shape[:2], geometry.value_width)
        return AttentionJob(queries.detach().resolve_neg()[None], output, history.spans())

    def _twin(self, seq: int) -> Sequence:
        sequence = self._sequence(seq)
        return sequence._replace(histories=tuple(x._replace(body=x.body.twin()) for x in sequence.histories))

    def _add(self, sequence: Sequence) -> int:
        seq = next(self._ids)
        self._sequences[seq] = sequence
        return seq

    def _sequence(self, seq: int) -> Sequence:
        if not isinstance(seq, int | np.integer) or seq not in self._sequences:
            raise InvalidInput(f"There is no sequence {seq!r}: it was freed, or did not come from allocate_sequence().")
        return self._sequences[seq]

    def _history(self, layer: int, seq: int) -> History:
        histories = self._sequence(seq).histories
        return histories[whole_number("layer", layer, 0, len(histories) - 1)]
