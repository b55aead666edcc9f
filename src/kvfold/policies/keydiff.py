"""KeyDiff (Park et al., arXiv 2504.15364)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import normalize

from kvfold.policies.base import HeldTokens, Policy


@dataclass(frozen=True)
class KeyDiff(Policy):
    """Keeps the keys that are least like their head's typical key. It needs no query."""

    def score(self, tokens: HeldTokens) -> Tensor:
        units = normalize(tokens.keys, dim=-1)
        return -(units @ normalize(units.sum(1), dim=-1)[..., None])[..., 0]
