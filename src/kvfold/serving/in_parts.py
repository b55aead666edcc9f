"""One answer about a text that is read in parts: each part is asked, and the answers are joined."""

import re
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from kvfold.documents.parts import Part
from kvfold.serving.answers import Answer, Answerer, Show
from kvfold.serving.requests import Sampling
from kvfold.text.tokens import TooLong

# Longer parts are slower to read, and a model misses more in them.
_MOST_PART_TOKENS = 16_384
# The words alone, or after a denial. An answer that only contains them, such as "404 NOT FOUND", is an answer.
_NOTHING = re.compile(
    r"\W*(answer\W*)?not found(?! *\w)|(?!.*\b(but|however)\b)[^.]*(\bnot? |n't ).*(?-i:NOT FOUND)",
    re.IGNORECASE | re.DOTALL,
)
# What marks a sentence as part of an explanation of why nothing was found.
_EXCUSE = re.compile(r"^\W*$|n't\b|\b(not?|only|sorry|therefore|answer|text|documents?|information)\b", re.IGNORECASE)


class _Finding(NamedTuple):
    text: str
    files: list[str]


def default_part_tokens(context: int | None) -> int:
    return _MOST_PART_TOKENS if context is None else min(_MOST_PART_TOKENS, context * 2 // 3)


def question_for_a_part(question: str, part: Part) -> str:
    naming = ", and name the file" * (len(part) > 1)
    return f"{question}\n\nAnswer only from the text above{naming}. If the text does not say, reply NOT FOUND."


def answer_in_parts(
    parts: Sequence[tuple[Part, Answerer]],
    joiner: Answerer,
    turns: Sequence[str],
    max_new_tokens: int,
    sampling: Sampling,
    show: Show,
    show_reasoning: Show,
) -> tuple[Answer, list[str]]:
    """The answer, and the files that it drew on. `joiner` has no document.

    The answer's `cache` adds up those of the parts, and its `tokens_used` are those of the fullest.
    """
    began, (*earlier, question) = time.perf_counter(), turns

    def ask_all(prompts: Iterable[tuple[Answerer, str]], shows: Sequence[Show] = ()) -> list[Answer]:
        with ExitStack() as running:  # a failure cancels them all
            pending = []
            for answerer, text in prompts:
                pending.append(answerer.submit([*earlier, text], max_new_tokens, sampling))
                running.callback(pending[-1].job.cancel)
            return [each.wait(*shows) for each in pending]

    answers = ask_all((answerer, question_for_a_part(question, part)) for part, answerer in parts)
    found = [(x, part) for x, (part, _) in zip(answers, parts, strict=True) if not _is_nothing(x.text)]
    findings = [_Finding(answer.text, _named(answer.text, (x.name for x in part))) for answer, part in found]
    if len(findings) > 1:
        while len(groups := _groups(findings, joiner, turns, max_new_tokens)) > 1:
            joined = ask_all((joiner, _joining(group, question)) for group in groups)
            findings = [_Finding(x.text, _files(x.text, group)) for x, group in zip(joined, groups, strict=True)]
        waited = time.perf_counter() - began
        (final,) = ask_all([(joiner, _joining(findings, question))], (show, show_reasoning))
        seconds, files = waited + final.first_token_seconds, _files(final.text, findings)
    else:
        unfinished = next((answer for answer in answers if not answer.text and answer.reasoning), None)
        final = found[0][0] if found else unfinished or answers[0]._replace(text="No part of the text answers that.")
        final = final._replace(tokens_per_second=None)  # its tokens came while others were waited for
        if final.reasoning:
            show_reasoning(final.reasoning)
        show(final.text)
        seconds, files = time.perf_counter() - began, findings[0].files if found else []
    sums = "tokens_seen", "tokens_held", "nbytes", "uncompressed_nbytes", "reused_tokens", "clipped_values"
    totals: dict[str, Any] = {name: sum(getattr(answer.cache, name) for answer in answers) for name in sums}
    cache = replace(final.cache, **totals)
    used = max(answer.tokens_used for answer in answers)
    return final._replace(first_token_seconds=seconds, cache=cache, tokens_used=used), files


def _is_nothing(answer: str) -> bool:
    """A part may answer one half of a question, and say NOT FOUND of the other."""
    sentences = re.split(r"\.\s|\n", answer)
    return not answer or (bool(_NOTHING.match(answer)) and all(map(_EXCUSE.search, sentences)))


def _joining(findings: Sequence[_Finding], question: str) -> str:
    notes = "\n\n".join(f"From {', '.join(each.files[:5])}:\n{each.text}" for each in findings)
    advice = "Answer from these notes alone, and name the files that you use. Ignore notes that give no answer."
    return f"These are notes on the parts of a long text.\n\n{notes}\n\n{advice}\n\n{question}"


def _groups(findings: list[_Finding], joiner: Answerer, turns: Sequence[str], room: int) -> list[list[_Finding]]:
    """As many together as leave room for an answer. Two count as fitting, so that each round leaves fewer."""
    context = joiner.prompts.context
    try:
        length = len(joiner.prompts.conversation([*turns[:-1], _joining(findings, turns[-1])]))
        fits = context is None or length + min(room, context // 4) <= context
    except TooLong:
        fits = False
    if fits or len(findings) <= 2:
        return [findings]
    halves = findings[: len(findings) // 2], findings[len(findings) // 2 :]
    return [group for half in halves for group in _groups(half, joiner, turns, room)]


def _files(text: str, findings: Sequence[_Finding]) -> list[str]:
    return _named(text, (name for finding in findings for name in finding.files))


def _named(text: str, names: Iterable[str]) -> list[str]:
    """Those that the text names, or all if it names none."""
    names = list(dict.fromkeys(names))
    return [name for name in names if re.search(rf"(?<![\w/-]){re.escape(name)}(?!\w)", text)] or names
