"""transformers sees sequences as the rows of a padded batch. The padding goes no further than here."""

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.ragged import Mask
from kvfold.errors import InvalidInput
from kvfold.storage.cache_file import Rows


class Packing:
    """Moves the real tokens of a pass into one entry of a batch, one row after another, and back."""

    def __init__(self, real: Mask) -> None:
        self.real, self.counts = real, real.sum(1).tolist()
        self._rows, self._columns = map(torch.from_numpy, real.nonzero())

    def last(self, tokens: int) -> "Packing":
        return self if tokens == self.real.shape[1] else Packing(self.real[:, -tokens:])

    def pack(self, x: Tensor) -> Tensor:
        """[rows, tokens, ...] to [1, real tokens, ...]"""
        return x[self._rows, self._columns][None]

    def unpack(self, x: Tensor) -> Tensor:
        return x.new_zeros(*self.real.shape, *x.shape[2:]).index_put_((self._rows, self._columns), x[0])


def mask_of(rows: Rows) -> Mask:
    """[rows, columns]: True at real tokens."""
    mask = np.ones((len(rows.sequences), rows.columns), np.bool_)
    if rows.padding is not None:
        mask[:, : rows.padding.shape[1]] = rows.padding
    return mask


def padding_of(mask: Mask) -> Mask | None:
    padded = np.flatnonzero(~mask.all(0))
    return mask[:, : padded[-1] + 1].copy() if len(padded) else None


def select_rows(rows: Rows, chosen: list[int]) -> Rows:
    padding = None if rows.padding is None else padding_of(rows.padding[chosen])
    return rows._replace(sequences=[rows.sequences[row] for row in chosen], padding=padding)


def repeated(rows: Rows, count: int) -> Rows:
    """generate() repeats its inputs for beams and samples, but not a warm cache."""
    if count % (held := len(rows.sequences)):
        raise InvalidInput(f"The cache holds {held} rows and the input has {count}. Use a new cache.")
    return rows if count == held else select_rows(rows, [row * held // count for row in range(count)])


def crop_rows(rows: Rows, columns: int) -> Rows:
    """The first `columns`. Snapshots of recurrent state are marked by column, so that all rows have the same."""
    if not columns:
        return Rows([])
    mask = mask_of(rows)[:, :columns]
    sequences = [x.crop(length, columns) for x, length in zip(rows.sequences, mask.sum(1).tolist(), strict=True)]
    return Rows(sequences, columns, padding_of(mask), 0, min(rows.reused, columns))


def resume_column(rows: Rows, most: int) -> int:
    """The most columns, up to `most`, that the rows can be cropped to as if the rest had never been read."""
    if most >= rows.columns:
        return rows.columns
    if recurrent := rows.sequences[0].recurrent:
        most = recurrent.mark_before(most)
    lengths = mask_of(rows)[:, :most].sum(1).tolist()
    return most if all(x.can_resume_at(length) for x, length in zip(rows.sequences, lengths, strict=True)) else 0
