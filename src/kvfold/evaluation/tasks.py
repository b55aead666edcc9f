"""Six tasks after RULER (Hsieh et al., arXiv 2404.06654), which need only a tokenizer and some words.

Each is a generated text of a given length, and a question about it that is asked after compression.
"""

import random
import re
import uuid
from collections.abc import Callable, Sequence
from functools import cache
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from kvfold.documents.corpus import evaluation_corpus
from kvfold.errors import InvalidInput
from kvfold.evaluation.trials import chat_frame
from kvfold.text.tokens import encode_text

SHORT_TOKENS = 320  # the default length, which keeps a run quick

_FILLER = "The river is wide. The road is long. The day is warm. On we walk. Out and home again.\n"
_HOPS = 4
_COMMON_WORDS = 10
_SPARE_TOKENS = 2  # that a reply may take beyond its answers


class Case(NamedTuple):
    """One text of a task, in token ids."""

    task: str
    prompt: list[int]
    question: list[int]  # follows the prompt, and ends with the start of the reply
    answers: list[str]  # the reply should hold each of these
    reply_tokens: int


class _Puzzle(NamedTuple):
    instruction: str
    text: str
    question: str
    reply: str  # how the reply starts
    answers: list[str]


def _numbers(filler: bool, identifiers: bool) -> Callable[[random.Random, int, float], _Puzzle]:
    def make(rng: random.Random, size: int, depth: float) -> _Puzzle:
        def pair() -> tuple[str, str]:
            if identifiers:
                return str(uuid.UUID(int=rng.getrandbits(128))), str(uuid.UUID(int=rng.getrandbits(128)))
            return "-".join(rng.sample(_words(), 2)), str(rng.randrange(10**6, 10**7))

        kind, (name, value) = "code" if identifiers else "number", pair()
        line = f"The secret {kind} for {{}} is {{}}.\n"
        lines = [_FILLER if filler else line.format(*pair()) for _ in range(size)]
        lines.insert(round(depth * size), line.format(name, value))
        instruction = f"The text below gives a secret {kind}. You will be asked for it."
        question, reply = f"What is the secret {kind} for {name}?", f"The secret {kind} for {name} is"
        return _Puzzle(instruction, "".join(lines), question, reply, [value])

    return make


def _variables(rng: random.Random, size: int, depth: float) -> _Puzzle:
    names = ["".join(rng.sample(ascii_uppercase, 5)) for _ in range(_HOPS + 1)]
    value, lines = str(rng.randrange(10**4, 10**5)), [_FILLER] * size
    places = sorted(round(rng.random() * size) for _ in names)
    for hop, (place, name, source) in enumerate(zip(places, names, [value, *names], strict=False)):
        lines.insert(place + hop, f"VAR {name} = {'VAR ' * bool(hop)}{source}\n")
    question, reply = f"Which variables equal {value}?", f"The {len(names)} variables that equal {value} are:"
    return _Puzzle("Follow the assignments in the text below.", "".join(lines), question, reply, names)


def _common_words(rng: random.Random, size: int, depth: float) -> _Puzzle:
    """The common words come 30 times and the rest 3 times, or less often in a short text."""
    words = rng.sample(_words(), len(_words()))
    common, rare = words[:_COMMON_WORDS], words[_COMMON_WORDS:]
    often = min(30, 2 + size // (2 * _COMMON_WORDS))
    seldom = max(often // 10, 1)
    others = [rare[n // seldom % len(rare)] + "s" * (n // seldom // len(rare)) for n in range(size)]
    listed = common * often + others
    rng.shuffle(listed)
    text = " ".join(f"{number}. {word}" for number, word in enumerate(listed, 1))
    question, reply = "Which 10 words are the most common in the list?", "The 10 most common words in the list are:"
    return _Puzzle("Some words in the list below come more often than others.", text, question, reply, common)


def _frequent_words(rng: random.Random, size: int, depth: float) -> _Puzzle:
    """Counts follow Zipf's law with an exponent of 2. The first rank is a dot, which is noise."""
    words = ["...", *("".join(rng.sample(ascii_lowercase, 6)) for _ in range(40))]
    listed = [word for rank, word in enumerate(words, 1) for _ in range((size + 16) // rank**2)]
    rng.shuffle(listed)
    question, reply = "Which three coded words come most often?", "The three most frequent coded words are:"
    return _Puzzle("Count the coded words below, and ignore the dots.", " ".join(listed), question, reply, words[1:4])


# By RULER's names. Each takes a generator, a size in lines or words, and the depth of what is hidden.
TASKS: dict[str, Callable[[random.Random, int, float], _Puzzle]] = {
    "niah_single_1": _numbers(filler=True, identifiers=False),
    "niah_multikey_2": _numbers(filler=False, identifiers=False),
    "niah_multikey_3": _numbers(filler=False, identifiers=True),
    "vt": _variables,
    "cwe": _common_words,
    "fwe": _frequent_words,
}


def make_cases(tokenizer: Any, names: Sequence[str], count: int, tokens: int, context: int | None) -> list[Case]:
    """`count` cases of each task, with prompts of at most `tokens`. A task that cannot be so short is left out."""
    if unknown := [name for name in names if name not in TASKS]:
        raise InvalidInput(f"Unknown task {unknown[0]!r}. Use one of {', '.join(TASKS)}.")
    cases = (
        _case(tokenizer, name, index, count, tokens, context) for name in dict.fromkeys(names) for index in range(count)
    )
    return [case for case in cases if case is not None]


def share_found(case: Case, reply: str) -> float:
    return sum(answer.lower() in reply.lower() for answer in case.answers) / len(case.answers)


def _case(tokenizer: Any, name: str, index: int, count: int, tokens: int, context: int | None) -> Case | None:
    def of_size(size: int) -> Case:
        puzzle = TASKS[name](random.Random(f"{name} {index}"), size, (index + 0.5) / count)
        opening, closing = chat_frame(tokenizer, puzzle.instruction, puzzle.question)
        cue = encode_text(tokenizer, puzzle.reply if tokenizer.chat_template else f" {puzzle.reply}")
        reply_tokens = len(encode_text(tokenizer, f" {', '.join(puzzle.answers)}")) + _SPARE_TOKENS * len(
            puzzle.answers
        )
        return Case(name, opening + encode_text(tokenizer, puzzle.text), closing + cue, puzzle.answers, reply_tokens)

    def fits(case: Case) -> bool:
        whole = len(case.prompt) + len(case.question) + case.reply_tokens
        return len(case.prompt) <= tokens and (context is None or whole <= context)

    best, low, high = None, -1, None
    while high is None or high - low > 1:
        size = 2 * low + 2 if high is None else (low + high) // 2
        if size <= tokens and fits(case := of_size(size)):
            best, low = case, size
        else:
            high = size
    return best


@cache
def _words() -> list[str]:
    return sorted(set(re.findall(r"\b[a-z]{5,9}\b", evaluation_corpus().documents[0])))
