"""A sequence: the unit of state. It is an immutable value, so a fork is the same object."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.backends.base import Softmax
from kvfold.cache.history import History
from kvfold.cache.recurrent import Recurrent
from kvfold.cache.settings import Settings
from kvfold.cache.spec import LayerSpec
from kvfold.pages import held_bytes
from kvfold.policies.fit import References

TOKEN_BYTES = 4
UNKNOWN = -1  # the id of a token that nothing can be matched to; ids below it stand for embeddings or images

# The places and the ids, each a tensor [1], of tokens that are UNKNOWN until asked for: reading waits for the device.
Unread = tuple[tuple[int, Tensor], ...]


class Observation(NamedTuple):
    """The queries of a sequence's last tokens in one layer, [heads, tokens, width]."""

    queries: Tensor
    softmax: Softmax


class Pending(NamedTuple):
    """A step that the policies have yet to act on. Drafted tokens wait like this until a crop accepts them."""

    tokens: int
    prompted: bool  # they are of a prompt, and not generated
    is_final: bool  # nothing is known to follow in that prompt
    waits: bool  # only a budget is enforced in the middle of a prefill
    may_prune: bool
    replayed: int  # how many of the last tokens the policy will replay
    observations: Mapping[int, Observation]
    references: Mapping[int, References] | None = None  # that the replay found; None until it has run


class Sequence(NamedTuple):
    settings: Settings
    histories: tuple[History, ...] = ()  # each attention layer is in one, from the first step on
    recurrent: Recurrent | None = None
    ids: bytes = b""  # int32, since bytes are immutable and quick to extend
    shifts: tuple[tuple[int, int], ...] = ()  # from each length on, positions are so far from it, as after an image
    reach: int = 0  # the longest that it has been, by which some kinds of RoPE chose their frequencies
    judged_at: int = 0  # the policies' choices and scores depend on the tokens up to here
    clipped: int = 0
    pending: Pending | None = None
    unread: Unread = ()
    last_read: tuple[float, int] = (0, 0)  # the keys that its last step skipped, and those that it had before it

    @property
    def length(self) -> int:
        return len(self.ids) // TOKEN_BYTES

    @property
    def token_ids(self) -> NDArray[np.int32]:
        ids = np.frombuffer(self.ids, np.int32)
        if self.unread:
            ids, (places, tokens) = ids.copy(), zip(*self.unread, strict=True)
            ids[list(places)] = torch.cat(tokens).tolist()
        return ids

    def with_ids_read(self) -> "Sequence":
        return self._replace(ids=self.token_ids.tobytes(), unread=()) if self.unread else self

    @property
    def position_shift(self) -> int:
        return self.shifts[-1][1] if self.shifts else 0

    def history(self, layer: int) -> History | None:
        return next((history.of_layer(layer) for history in self.histories if layer in history.layers), None)

    def by_layer(self) -> dict[int, History]:
        return dict(sorted((layer, history.of_layer(layer)) for history in self.histories for layer in history.layers))

    def grouped(self, histories: Iterable[History]) -> "Sequence":
        """With these histories, and single layers of one spec joined, so that a step plans them together."""
        alike: dict[LayerSpec | tuple[int, ...], list[History]] = {}
        for history in histories:
            alike.setdefault(history.spec if len(history.layers) == 1 else history.layers, []).append(history)
        return self._replace(histories=tuple(History.stack(x) if len(x) > 1 else x[0] for x in alike.values()))

    def crop(self, length: int, mark: int | None = None) -> "Sequence":
        """The first `length` tokens, without what was kept only to make that possible.

        `mark` names the snapshot of recurrent state, if the steps gave marks other than their lengths.
        """
        removed, pending = self.length - length, self.pending
        return self._replace(
            histories=tuple(history.crop(length).trim() for history in self.histories),
            recurrent=self.recurrent and self.recurrent.rewind(length if mark is None else mark),
            ids=self.ids[: length * TOKEN_BYTES],
            unread=tuple(token for token in self.unread if token[0] < length),
            shifts=tuple(shift for shift in self.shifts if shift[0] <= length),
            reach=self.reach if length else 0,
            judged_at=min(self.judged_at, length),
            pending=pending
            and pending._replace(tokens=max(pending.tokens - removed, 0), replayed=max(pending.replayed - removed, 0)),
        )

    def can_resume_at(self, length: int) -> bool:
        """Whether its attention layers can be cropped to there as if the rest had never been read."""
        return length >= self.judged_at and all(history.can_crop(length) for history in self.histories)


def encode_ids(ids: Iterable[int] | NDArray[np.integer]) -> bytes:
    return np.asarray(ids, np.int32).tobytes()


def unpaged_bytes(sequences: Iterable[Sequence]) -> int:
    """Of records, recurrent state and observed queries. What sequences share counts once."""
    return sum(unpaged_parts(sequences).values())


def unpaged_parts(sequences: Iterable[Sequence]) -> dict[int, int]:
    """The bytes of each, by its `id`."""
    parts: dict[int, int] = {}
    for sequence in sequences:
        parts |= {id(history.records): history.records.nbytes for history in sequence.histories}
        tensors = [*sequence.recurrent.tensors()] if sequence.recurrent else []
        tensors += [seen.queries for seen in sequence.pending.observations.values()] if sequence.pending else []
        parts |= {id(x): x.nbytes for x in tensors}
    return parts


def total_bytes(sequences: list[Sequence]) -> int:
    tables = (table for sequence in sequences for history in sequence.histories for table in history.tables())
    return held_bytes(tables) + unpaged_bytes(sequences)
