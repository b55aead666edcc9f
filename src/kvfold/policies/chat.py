"""What a replay needs to know about a model's chat format. All of it is read from the tokenizer's template."""

from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_QUESTION, _ANSWER = "KVFOLD_INSTRUCTION", "KVFOLD_ANSWER"
_SYSTEM_START_TOKENS = 3  # what follows may hold a date


class ChatFrame(NamedTuple):
    """In token ids."""

    first_tokens: list[int]  # a chat begins with one of these
    system_start: list[int]  # a chat with a system prompt begins so; empty if nothing marks that
    user_start: list[int]  # comes before what a user says
    handover: list[int]  # ends a user's turn, and starts an answer with no reasoning

    @staticmethod
    def of(tokenizer: Any) -> "ChatFrame":
        def encode(text: str) -> list[int]:
            return list(tokenizer.encode(text, add_special_tokens=False))

        def before_question(**earlier: str) -> list[int]:
            # White space could merge with the user's text.
            return encode(_render(tokenizer, [*earlier.items(), ("user", _QUESTION)]).partition(_QUESTION)[0].rstrip())

        alone, later = before_question(), before_question(user="a", assistant="b")
        systems = [before_question(system=text) for text in "aI"]
        system_start = _shared_start(*systems)[:_SYSTEM_START_TOKENS]
        return ChatFrame(
            sorted({*alone[:1], *systems[0][:1]}),
            [] if system_start == [getattr(tokenizer, "bos_token_id", None)] else system_start,
            _shared_start(alone[::-1], later[::-1])[::-1],
            encode(_handover(tokenizer)),
        )

    def system_tokens(self, ids: NDArray[np.int32]) -> int:
        """How many tokens come before the first words of a user. Zero for a text that is no chat."""
        if not self.user_start or len(ids) < len(self.user_start) or ids[0] not in self.first_tokens:
            return 0
        matches = (np.lib.stride_tricks.sliding_window_view(ids, len(self.user_start)) == self.user_start).all(1)
        if matches.any():
            return int(matches.argmax()) + len(self.user_start)
        is_unfinished = self.system_start and ids[: len(self.system_start)].tolist() == self.system_start
        return len(ids) if is_unfinished else 0


def generation_prompt(tokenizer: Any, **switches: bool) -> str:
    """What the template puts after a user's turn."""
    return _render(tokenizer, [("user", _QUESTION)], add_generation_prompt=True, **switches).split(_QUESTION)[-1]


def _handover(tokenizer: Any) -> str:
    text = generation_prompt(tokenizer, enable_thinking=False, thinking=False)
    if text.rstrip().endswith("<think>"):  # the template has no switch
        return f"{text.rstrip()}\n\n</think>\n\n"
    # Some formats mark a final answer only once it is there.
    answered = _render(tokenizer, [("user", _QUESTION), ("assistant", _ANSWER)]).split(_QUESTION)[-1]
    between, found, _ = answered.partition(_ANSWER)
    return between if found and between.startswith(text) and between[len(text) :].strip() else text


def _render(tokenizer: Any, turns: list[tuple[str, str]], **options: bool) -> str:
    chat = [{"role": role, "content": content} for role, content in turns]
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False, **options))
    except Exception:  # a template may refuse a role, and can raise anything
        if len(turns) == 1:
            raise
        return ""


def _shared_start(one: list[int], other: list[int]) -> list[int]:
    return [x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
