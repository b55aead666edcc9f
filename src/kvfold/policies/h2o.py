"""H2O (Zhang et al., arXiv 2306.14048)."""

from dataclasses import dataclass

from torch import Tensor

from kvfold.policies.base import ALL_QUERIES, HeldTokens, Policy


@dataclass(frozen=True)
class H2O(Policy):
    """Keeps the tokens that have received the most attention from all queries so far."""

    @property
    def observed_queries(self) -> int:
        return ALL_QUERIES

    def score(self, tokens: HeldTokens) -> Tensor:
        return tokens.attention
