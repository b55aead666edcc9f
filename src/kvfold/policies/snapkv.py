"""SnapKV (Li et al., arXiv 2404.14469)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import avg_pool1d

from kvfold.checks import whole_number
from kvfold.errors import InvalidInput
from kvfold.policies.base import HeldTokens, Policy


@dataclass(frozen=True, kw_only=True)
class SnapKV(Policy):
    """Keeps what the last `window` queries attend to, with its neighbours."""

    window: int = 64
    smoothing: int = 13  # the paper's 5 cuts numbers in half

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("window", self.window, 1)
        if whole_number("smoothing", self.smoothing, 1) % 2 == 0:
            raise InvalidInput(f"smoothing is centred on a token, so it must be odd, not {self.smoothing}.")

    @property
    def observed_queries(self) -> int:
        return self.window

    @property
    def default_recent(self) -> int:
        return self.window

    def remember(self, before: Tensor, attention: Tensor, queries: Tensor) -> Tensor:
        # Old queries fade in proportion, so no query has to be stored.
        return before * (1 - queries / self.window) + attention

    def score(self, tokens: HeldTokens) -> Tensor:
        older = tokens.positions <= tokens.positions.amax(1, keepdim=True) - self.recent_tokens
        return avg_pool1d(tokens.attention * older, self.smoothing, stride=1, padding=self.smoothing // 2)
