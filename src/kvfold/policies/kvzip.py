"""KVzip (Kim et al., arXiv 2505.23416)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.checks import whole_number
from kvfold.errors import InvalidInput
from kvfold.policies.base import ALL_QUERIES, Findings, HeldTokens, Replay, ReplayedLayer, ReplayPolicy
from kvfold.policies.chat import ChatFrame, generation_prompt

_CUE_TOKENS = 8
_SMALLEST_CHUNK = 16
_SCORED = 1e-30  # zero would mean "not replayed"


@dataclass(frozen=True, kw_only=True)
class KVzip(ReplayPolicy):
    """Keeps what the model needs in order to repeat the text, so it suits any later question.

    All heads of all layers compete for the slots. With no `tokenizer`, the text is replayed with no instruction.
    """

    tokenizer: Any = field(default=None, repr=False, compare=False)
    chunk_size: int = 2048
    keep_system: bool = True  # a chat's system prompt is neither replayed nor evicted; this needs the tokenizer

    pools_by_maximum: ClassVar[bool] = True
    layers_compete: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("chunk_size", self.chunk_size, 1)
        if self.tokenizer is not None and not hasattr(self.tokenizer, "encode"):
            raise InvalidInput(f"tokenizer must be the model's tokenizer, not {type(self.tokenizer).__name__}.")

    @property
    def observed_queries(self) -> int:
        # Generated tokens are never replayed, and a budget has to rank them too.
        return 0 if self.budget is None else ALL_QUERIES

    def remember(self, before: Tensor, attention: Tensor, queries: Tensor) -> Tensor:
        return torch.maximum(before, attention)

    def score(self, tokens: HeldTokens) -> Tensor:
        # Zero is a token that no replay has scored, such as a short question: it stays.
        return tokens.attention.where(tokens.attention > 0, 1.0) if self.budget is None else tokens.attention

    def replay(self, replay: Replay) -> dict[int, Findings]:
        """A token scores the most attention that it gets."""
        scores = self._repeat(replay, lambda seen, start, stop: seen.most_attention(replay.sinks, start, stop))
        return {layer: Findings(each) for layer, each in scores.items()}

    def _repeat(self, replay: Replay, score: Callable[[ReplayedLayer, int, int], Tensor]) -> dict[int, Tensor]:
        """The model repeats the text, and `score` is given each chunk's start and stop. Returns each layer's scores."""
        found: dict[int, list[Tensor]] = {}

        def see(start: int, stop: int, seen: ReplayedLayer) -> None:
            found.setdefault(seen.layer, []).append(score(seen, start, stop))

        text, size = replay.text, self._chunk_size(replay)
        for start in range(0, len(text), size):
            chunk = text[start : start + size]
            replay.run(self.instruction(text[:start]) + chunk, partial(see, start, start + len(chunk)))
        return {layer: torch.cat(found.pop(layer), 1).clamp(min=_SCORED) for layer in list(found)}

    def fingerprint(self) -> list[list[int]] | None:
        if self.tokenizer is None:
            return None
        closing = self._encode(generation_prompt(self.tokenizer) if self._chat else "\n\n")
        return [self._request(earlier) + closing for earlier in ([], [0])]

    def chat_fingerprint(self) -> list[list[int]] | None:
        return None if self._chat is None else list(self._chat)

    def system_tokens(self, ids: NDArray[np.int32]) -> int:
        count = self._chat.system_tokens(ids) if self._chat and self.keep_system else 0
        return count if self.budget is None else min(count, (self.budget - self.recent_tokens) // 2)

    def _chunk_size(self, replay: Replay) -> int:
        """A replay follows the text, so near the end of the context it goes in smaller chunks."""
        room = self.chunk_size if replay.room is None else replay.room - len(self.instruction(replay.text))
        if room < min(_SMALLEST_CHUNK, self.chunk_size, len(replay.text)):
            raise InvalidInput(
                f"{type(self).__name__} replays the text after its {replay.length:,} tokens, and the model's context "
                "leaves no room for that. Shorten the text a little, or use another policy."
            )
        return min(self.chunk_size, room)

    def instruction(self, earlier: list[int]) -> list[int]:
        """The tokens that ask the model to repeat the chunk that follows the tokens `earlier`."""
        if self.tokenizer is None:
            return earlier[-_CUE_TOKENS:]
        return self._request(earlier) + (self._chat.handover if self._chat else self._encode("\n\n"))

    def _request(self, earlier: list[int]) -> list[int]:
        cue = earlier[-_CUE_TOKENS:]
        return self._encode("\n\nRepeat the previous context exactly" + (", starting with " if cue else ".")) + cue

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    @cached_property
    def _chat(self) -> ChatFrame | None:
        return ChatFrame.of(self.tokenizer) if getattr(self.tokenizer, "chat_template", None) else None
