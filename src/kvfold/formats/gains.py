"""Key gains: a power of two for each channel of each KV head, divided out of keys and multiplied into queries.

An integer codec's error is the same in every channel, and in proportion to the whole key. So the error of a logit has
the energy `sum(q**2 * g**2) * sum(k**2 / g**2)`, which is least where `g**2` is the ratio of the sizes of k and q.
Powers of two round nothing, and leave every logit of unquantised tokens as it was.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.errors import InvalidInput

Floats = NDArray[np.float32]

_MOST_OCTAVES = 12
# A head gets gains if they cut the energy of its error by this factor, or if one channel is so many octaves out.
_LEAST_BENEFIT = 1.2
_OUTLYING_OCTAVES = 1.5


class Energies(NamedTuple):
    """The mean square of each channel, [KV heads, width], without and with the offset that a bias adds."""

    least: NDArray[np.float64]
    most: NDArray[np.float64]


class KeyGains:
    """Of the layers that have any. `arrays` are [KV heads, width]."""

    def __init__(self, arrays: Mapping[int, Floats]) -> None:
        for gains in arrays.values():
            fractions, exponents = np.frexp(gains)
            if not ((fractions == 0.5) & (abs(exponents - 1) <= _MOST_OCTAVES)).all():
                raise InvalidInput(f"Key gains must be powers of two, from 2**-{_MOST_OCTAVES} to 2**{_MOST_OCTAVES}.")
        self.arrays = {layer: np.array(gains, np.float32, order="C") for layer, gains in sorted(arrays.items())}
        self._content = [(layer, gains.shape, gains.tobytes()) for layer, gains in self.arrays.items()]
        self._tensors: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyGains) and self._content == other._content

    def __hash__(self) -> int:
        return hash(tuple(self._content))

    def keys(self, layer: int, keys: Tensor) -> Tensor:
        """As they are stored, from [batch, KV heads, tokens, width]."""
        return keys / self._tensor(layer, keys) if layer in self.arrays else keys

    def queries(self, layer: int, queries: Tensor) -> Tensor:
        """As they meet the stored keys, from [batch, heads, tokens, width]."""
        if layer not in self.arrays:
            return queries
        gains = self._tensor(layer, queries)
        return (torch.unflatten(queries, 1, (len(gains), -1)) * gains[:, None]).flatten(1, 2)

    def _tensor(self, layer: int, like: Tensor) -> Tensor:
        if (gains := self._tensors.get(key := (layer, like.dtype, like.device))) is None:
            gains = self._tensors[key] = torch.from_numpy(self.arrays[layer])[:, None].to(like.device, like.dtype)
        if like.shape[3] != gains.shape[2] or like.shape[1] % len(gains):
            raise InvalidInput(f"The key gains of layer {layer} do not fit its heads. Make the cache again.")
        return gains


def choose_gains(queries: Energies, keys: Energies) -> Floats | None:
    """None if no head needs any, as in most models.

    Centring removes some of a bias and RoPE turns the rest, so a gain is taken only as far as holds either way.
    """
    with np.errstate(all="ignore"):
        octaves, lowest, highest = (
            np.log2(k / q) / 4
            for k, q in ((keys.least, queries.least), (keys.least, queries.most), (keys.most, queries.least))
        )
        is_known = np.isfinite(lowest) & np.isfinite(highest)
        usual = np.sort(np.where(is_known, octaves, np.inf), 1)
        usual = np.take_along_axis(usual, is_known.sum(1, keepdims=True) // 2, 1)
        octaves = np.where(is_known, np.clip(0, lowest - usual, highest - usual), 0)
        gains = np.exp2(octaves.round().clip(-_MOST_OCTAVES, _MOST_OCTAVES))
        before = queries.most.sum(1) * keys.least.sum(1)
        after = (queries.most * gains**2).sum(1) * (keys.least / gains**2).sum(1)
        is_wanted = (before > _LEAST_BENEFIT * after) | (abs(octaves).max(1) > _OUTLYING_OCTAVES)
    return np.where(is_wanted[:, None], gains, 1).astype(np.float32) if is_wanted.any() else None
