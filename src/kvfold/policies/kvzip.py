"""KVzip (Kim et al., arXiv 2505.23416)."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from kvfold.checks import whole_number
from kvfold.errors import InvalidInput
from kvfold.policies.base import ALL_QUERIES, HeldTokens, Policy

_CUE_TOKENS = 8
_MARK = "KVFOLD_INSTRUCTION"


@dataclass(frozen=True, kw_only=True)
class KVzip(Policy):
    """Keeps what the model needs in order to repeat the text, so it suits any later question.

    All heads of all layers compete for the slots. With no `tokenizer`, the text is replayed with no instruction.
    """

    tokenizer: Any = field(default=None, repr=False, compare=False)
    chunk_size: int = 2048

    pools_by_maximum: ClassVar[bool] = True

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

    def instruction(self, earlier: list[int]) -> list[int]:
        """The tokens that ask the model to repeat the chunk that follows the tokens `earlier`."""
        cue = earlier[-_CUE_TOKENS:]
        if self.tokenizer is None:
            return cue
        request = "\n\nRepeat the previous context exactly" + (", starting with " if cue else ".")
        handover = "\n\n"
        if getattr(self.tokenizer, "chat_template", None):
            turn = [{"role": "user", "content": _MARK}]
            handover = self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True).split(
                _MARK
            )[-1]
        opening, closing = (list(self.tokenizer.encode(text, add_special_tokens=False)) for text in (request, handover))
        return opening + cue + closing
