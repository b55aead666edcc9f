"""ThinK (Xu et al., arXiv 2407.21018)."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from kvfold.policies.base import check_ratio


@dataclass(frozen=True)
class ThinK:
    """Removes the key channels that matter least to the logits, with one choice for each KV head."""

    compression_ratio: float = 0.4  # the fraction of channels removed

    observed_queries: ClassVar[int] = 32

    def __post_init__(self) -> None:
        check_ratio(self.compression_ratio)

    def kept_width(self, width: int) -> int:
        return width - int(width * self.compression_ratio)

    def channels(self, query_energy: Tensor, keys: Tensor) -> Tensor:
        """The channels to keep, in order. From mean squares [streams, width] and keys [streams, n, width]."""
        scores = (query_energy * keys.square().sum(1)).nan_to_num()
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : self.kept_width(keys.shape[2])]
        return best.sort(1).values
