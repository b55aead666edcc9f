"""Puts a document and questions about it into a model's chat format."""

from collections.abc import Sequence
from typing import Any

from kvfold.errors import InvalidInput

# Above what any tokenizer averages on real text.
_CHARACTERS_PER_TOKEN = 16


class Prompts:
    """The document comes first, so that every conversation about it shares one prefix."""

    def __init__(self, tokenizer: Any, document: str, context: int | None) -> None:
        self._tokenizer, self._document = tokenizer, document.strip()
        # Tokenising a huge text takes long, and its start is enough to refuse it.
        start = self._document[: _CHARACTERS_PER_TOKEN * context] if context else self._document
        if context and len(start) < len(self._document) and len(self._encode(start)) > context:
            raise InvalidInput(
                f"The text is far longer than the model's context of {context:,} tokens. "
                "Shorten it, or use a model with a longer context."
            )

    def prefix(self) -> list[int]:
        """The tokens that come before any question."""
        one, other = self.conversation(["What?"]), self.conversation(["1 + 1"])
        return one[: shared_length(one, other)]

    def conversation(self, turns: Sequence[str]) -> list[int]:
        """`turns` alternate between questions and answers, and end with a question."""
        if not self._tokenizer.chat_template:
            labels = "Question: {}\nAnswer:", " {}\n\n"
            dialogue = "".join(labels[index % 2].format(turn) for index, turn in enumerate(turns))
            return self._encode(f"{self._document}\n\n{dialogue}".lstrip(), special_tokens=True)
        turns = [f"{self._document}\n\n{turns[0]}".lstrip(), *turns[1:]]
        messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
        return self._encode(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def _encode(self, text: str, special_tokens: bool = False) -> list[int]:
        # Arguments and terminals pass bytes that are not UTF-8 as lone surrogates.
        text = text.encode("utf-8", "replace").decode()
        return list(self._tokenizer(text, add_special_tokens=special_tokens, verbose=False).input_ids)


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = zip(one, other, strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if a != b), min(len(one), len(other)))
