"""StreamingLLM (Xiao et al., arXiv 2309.17453)."""

from dataclasses import dataclass

from torch import Tensor

from kvfold.policies.base import HeldTokens, Policy


@dataclass(frozen=True)
class StreamingLLM(Policy):
    """Keeps the sinks and the newest tokens."""

    @property
    def default_recent(self) -> int:
        return 16

    def score(self, tokens: HeldTokens) -> Tensor:
        return tokens.positions - tokens.positions.amax(1, keepdim=True)
