"""What every eviction policy has, and what it can ask about a layer's tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvfold.checks import whole_number
from kvfold.errors import InvalidInput
from kvfold.policies.fit import References

ALL_QUERIES = 2**31


class HeldTokens(Protocol):
    """One layer's tokens, oldest first. A stream is one KV head of one batch row; short ones are padded."""

    @property
    def present(self) -> Tensor:
        """[streams, n] bool: False at padding."""

    @property
    def positions(self) -> Tensor:
        """[streams, n]: each token's place among the real tokens of its row."""

    @property
    def attention(self) -> Tensor:
        """[streams, n]: what `Policy.remember` has built from the queries that the policy observes."""

    @property
    def keys(self) -> Tensor:
        """[streams, n, width] float32, after RoPE. Decoded when first asked for."""

    @property
    def values(self) -> Tensor:
        """[streams, n, width] float32."""


class ReplayedLayer(Protocol):
    """One layer, while the model reads a replay."""

    layer: int

    @property
    def softcap(self) -> float:
        """Of the logits; 0 is none."""

    @property
    def scaled_queries(self) -> Tensor:
        """[heads, group, tokens, width] float32: the replay's, times the softmax scale."""

    @property
    def own_keys(self) -> Tensor:
        """[heads, tokens, width] float32: the replay's."""

    def sink_logits(self) -> Tensor:
        """[heads, group]: what some models add to each softmax, or else minus infinity."""

    def text_keys(self, sinks: int, start: int, stop: int) -> list[Tensor]:
        """For each head, float32: the keys of the sequence's first `sinks` tokens, and then of those of the text."""

    def mean_attention(self) -> Tensor:
        """[heads, held tokens]: from all of the replay's queries, as if no token were hidden."""

    def most_attention(self, sinks: int, start: int, stop: int) -> Tensor:
        """[heads, stop - start]: the most that any query of the replay gives those tokens of the text, in a softmax
        over them, the first `sinks` of the sequence, and the replay's own."""


class Replay(Protocol):
    """Lets a policy run the model after a sequence. Nothing of that is stored."""

    text: list[int]  # the sequence's last tokens, none of which has been evicted
    sinks: int  # the sequence's first tokens, which always survive
    length: int  # of the whole sequence
    room: int | None  # for a replay, in the model's context

    def run(self, ids: list[int], see: Callable[[ReplayedLayer], None], hidden: int = 0) -> None:
        """The ids follow the sequence, whose last `hidden` tokens the model does not attend to."""

    def count(self, references: References) -> References:
        """Returns them. They count towards the cache's byte limit for as long as they live."""


class Findings(NamedTuple):
    """What a replay shows about one layer."""

    scores: Tensor  # [heads, tokens of the text], which become those tokens' `attention`
    references: References | None = None  # from a policy that refits


@dataclass(frozen=True)
class Policy(ABC):
    """Evicts the tokens with the lowest scores. Give `compression_ratio` or `budget`, not both."""

    compression_ratio: float | None = None  # the fraction of the prompt to remove
    budget: int | None = None  # the most tokens that a KV head holds, on average
    _: KW_ONLY
    adaptive: bool = False  # AdaKV: the heads of a layer compete for its slots
    sinks: int = 4  # the first tokens, which always survive
    recent: int | None = None  # so do the newest; None is the policy's default, or half of a small budget

    pools_by_maximum: ClassVar[bool] = False  # how attention is reduced over queries; otherwise it is summed
    layers_compete: ClassVar[bool] = False  # for one pool of slots, in which no head has a share of its own
    least_share: ClassVar[float] = 0.0  # but for this much of the mean, beside its protected tokens
    refits: ClassVar[bool] = False  # the kept tokens are fitted to the references that its replay finds

    def __post_init__(self) -> None:
        if (self.compression_ratio is None) == (self.budget is None):
            raise InvalidInput(f"{type(self).__name__} takes exactly one of compression_ratio and budget.")
        whole_number("sinks", self.sinks, 0)
        if self.recent is not None:
            whole_number("recent", self.recent, 1)
        if self.budget is None:
            check_ratio(self.compression_ratio)
        else:
            whole_number(
                "budget (with room for the sinks and recent tokens)", self.budget, self.sinks + (self.recent or 1)
            )

    @abstractmethod
    def score(self, tokens: HeldTokens) -> Tensor:
        """[streams, n]: the highest are kept."""

    @property
    def observed_queries(self) -> int:
        """How many of a pass's last queries feed `tokens.attention`."""
        return 0

    def remember(self, before: Tensor, attention: Tensor, queries: Tensor) -> Tensor:
        """Joins the attention [streams, n] from `queries` [streams, 1] new queries to that from earlier ones."""
        return before + attention

    def layer_tokens(self, mean: int, depth: float, tokens: int) -> int:
        """What a head keeps at `depth`, from 0 to 1, when `mean` of `tokens` are kept over all layers."""
        return mean

    def layer_weight(self, depth: float) -> float:
        """What the scores at `depth` are multiplied by, where layers compete."""
        return 1.0

    def system_tokens(self, ids: NDArray[np.int32]) -> int:
        """How many of a sequence's first tokens are a system prompt that survives whole."""
        return 0

    @property
    def reserved_tokens(self) -> int:
        """How many fewer tokens gather for a fit under a budget, to leave room for the policy's own memory."""
        return 0

    @property
    def default_recent(self) -> int:
        return 32

    @property
    def recent_tokens(self) -> int:
        if self.recent is not None or self.budget is None:
            return self.recent or self.default_recent
        return min(self.default_recent, self.budget // 2 or 1, self.budget - self.sinks)

    @property
    def protected_tokens(self) -> int:
        return self.sinks + self.recent_tokens


@dataclass(frozen=True)
class ReplayPolicy(Policy):
    """Scores a prompt by running the model again once the prompt has ended."""

    @abstractmethod
    def replay(self, replay: Replay) -> dict[int, Findings]:
        """For each layer."""

    def fingerprint(self) -> list[list[int]] | None:
        """Stands, in a file, for what the policy takes from its tokenizer."""
        return None

    def chat_fingerprint(self) -> list[list[int]] | None:
        """The same for what it takes from the chat template. Files of the first release lack this."""
        return None


def check_ratio(ratio: Any) -> None:
    if isinstance(ratio, bool) or not isinstance(ratio, Real) or not 0 <= float(ratio) < 1:
        raise InvalidInput(f"compression_ratio is the fraction removed: at least 0 and below 1, not {ratio!r}.")
