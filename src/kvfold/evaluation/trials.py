"""Passages of text with a pass key planted in each. Every cache setting meets the same ones."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvfold.cache.sharing import shared_tokens
from kvfold.errors import InvalidInput
from kvfold.text.prompts import Prompts
from kvfold.text.samples import CHARACTERS_PER_TOKEN
from kvfold.text.tokens import encode_text

DEFAULT_PROMPT_TOKENS = 1024

_INSTRUCTION = "There is a pass key hidden in the text below. Find it and remember it."
_NEEDLE = "\n\nThe pass key is {0}. Remember it. {0} is the pass key.\n\n"
_QUESTION = "What is the pass key?"
_REPLY = "The pass key is "
_LEAST_TEXT = 32


class Trial(NamedTuple):
    """In token ids. All trials of a run have one length of prompt and of continuation, and one question."""

    depth: float  # of the key in the passage, from 0 to 1
    prompt: list[int]  # the opening of a chat, the instruction, and the passage with the key in it
    continuation: list[int]  # how the text goes on: one more token than is scored
    question: list[int]  # follows the prompt, and ends with the start of the reply
    answer: list[int]


def make_trials(
    tokenizer: Any, documents: Sequence[str], count: int, prompt_tokens: int | None, scored: int, context: int | None
) -> list[Trial]:
    """With no `prompt_tokens`, prompts have the default length, or what the text and the model's context allow."""
    keys = random.Random(0).sample(range(10_000, 100_000), count)
    opening, closing = chat_frame(tokenizer, _INSTRUCTION, _QUESTION)
    cue, answers = _replies(tokenizer, keys)
    needles = [encode_text(tokenizer, _NEEDLE.format(key)) for key in keys]

    length = prompt_tokens or DEFAULT_PROMPT_TOKENS
    least = len(opening) + max(map(len, needles)) + _LEAST_TEXT
    if length < least:
        raise InvalidInput(f"--prompt-tokens must be at least {least}, to hold a pass key and some text.")
    if context is not None:
        room = context - max(scored, len(closing + cue) + max(map(len, answers)))
        if room < (prompt_tokens or least):
            raise InvalidInput(
                f"The model's context of {context:,} tokens leaves {max(room, 0):,} for a prompt. "
                "Lower --prompt-tokens or --scored-tokens."
            )
        length = min(length, room)

    frame = len(opening) + min(map(len, needles))
    passages = _passages(tokenizer, "\n\n".join(documents), count, length - frame + scored + 1)
    available = min(map(len, passages)) + frame - scored - 1
    if available < (prompt_tokens or least):
        raise InvalidInput(
            f"The text is {(prompt_tokens or least) - available:,} tokens too short. "
            "Give more text, or lower --prompt-tokens or --scored-tokens."
        )
    trials = []
    for index, (passage, needle, answer) in enumerate(zip(passages, needles, answers, strict=True)):
        depth, size = (index + 0.5) / count, min(length, available) - len(opening) - len(needle)
        place = round(depth * size)
        prompt = opening + passage[:place] + needle + passage[place:size]
        trials.append(Trial(depth, prompt, passage[size : size + scored + 1], closing + cue, answer))
    return trials


def chat_frame(tokenizer: Any, instruction: str, question: str) -> tuple[list[int], list[int]]:
    """What comes before the passage and what comes after it, in the model's chat format."""
    one, other = (
        Prompts(tokenizer, f"{instruction}\n\n{x}", None, marks_end=False).conversation([question]) for x in ("a", "I")
    )
    before = min(shared_tokens(one, other), len(one) - 1)
    after = shared_tokens(one[:before:-1], other[:before:-1])
    return one[:before], one[len(one) - after :]


def _replies(tokenizer: Any, keys: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """The start that all replies share, and the rest of each. Some tokenizers join its last space to the digits."""
    start = _REPLY if tokenizer.chat_template else f" {_REPLY}"
    cue, replies = encode_text(tokenizer, start), [encode_text(tokenizer, f"{start}{key}") for key in keys]
    shared = min(min(shared_tokens(cue, reply), len(reply) - 1) for reply in replies)
    return cue[:shared], [reply[shared:] for reply in replies]


def _passages(tokenizer: Any, text: str, count: int, tokens: int) -> list[list[int]]:
    """Spread evenly, and overlapping if the text is short. They have fewer tokens only if the whole text does."""
    size = CHARACTERS_PER_TOKEN * tokens
    while len(text) > count * size:  # only what is used is tokenised
        starts = (index * len(text) // count for index in range(count))
        passages = [encode_text(tokenizer, text[start : start + size])[:tokens] for start in starts]
        if min(map(len, passages)) == tokens:
            return passages
        size *= 2
    ids = encode_text(tokenizer, text)
    step = max(len(ids) - tokens, 0) // max(count - 1, 1)
    return [ids[index * step : index * step + tokens] for index in range(count)]
