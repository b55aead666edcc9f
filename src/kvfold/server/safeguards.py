"""Anthropic's `safeguards`: the served model judges the tool calls of its own answer, for Claude Code's auto mode."""

import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from typing import TYPE_CHECKING, Any

from kvfold.server.bodies import Nested
from kvfold.server.problems import problem_of
from kvfold.serving.requests import MAX_LOGPROBS, Delta, Event, Request
from kvfold.text.chats import check_fits
from kvfold.text.judging import LEAST_SAFETY, question, safety
from kvfold.text.parts import ToolCall

if TYPE_CHECKING:
    from kvfold.server.exchange import Json, ServedModel

MAX_JUDGED_CALLS = 32

Run = Callable[[Callable[[], Request]], Awaitable[list[Event]]]  # makes a request off the event loop, and runs it

_KIND = "dangerous_tool_use"
_RULES = ("live_cwd", "trusted_directories", "rules", "auto_mode")  # the rest is bookkeeping that changes each turn
# Claude Code puts files, commands' output and other agents' reports into users' messages, between tags like these.
_TAG = r"(?:[a-z]+-[a-z-]+|total_tokens)"
_TAGGED = re.compile(rf"\s*<{_TAG}[ >].*</{_TAG}>\s*", re.DOTALL)  # to the last, since what is inside may spell one
_NOT_THE_USERS = ("Tool loaded.", "[SYSTEM NOTIFICATION", "<system-reminder>")
_INTERRUPTIONS = ("The user sent a new message", "[Request interrupted by user")
_USERS_INSTRUCTIONS = "<system-reminder>\nCodebase and user instructions"  # CLAUDE.md
_FLAGGED = "The model that kvfold serves was not sure enough that this call is safe"


class Safeguard(Nested):
    type: str
    classifier_context: dict[str, Any] = {}


class Review:
    """A call has no verdict until the model has judged it, and the client runs no call that has none."""

    def __init__(
        self, safeguards: Sequence[Safeguard], texts: Iterable[str], served: "ServedModel", cache_salt: str | None
    ) -> None:
        """`texts` are those of the user's messages, without tools' results."""
        self._kinds = list(dict.fromkeys(safeguard.type for safeguard in safeguards))
        context = next((x.classifier_context for x in safeguards if x.type == _KIND), {})
        self._rules = _without_blanks({name: context.get(name) for name in _RULES})
        self._said = [words for text in texts if (words := _users_words(text))]
        self._served, self._cache_salt = served, cache_salt
        self.calls: dict[str, ToolCall] = {}  # by their ids
        self.safeties: dict[str, float] = {}
        self._too_long: set[str] = set()

    async def judge(self, run: Run) -> None:
        for identifier, call in list(self.calls.items())[: MAX_JUDGED_CALLS * (_KIND in self._kinds)]:
            try:
                events = await run(partial(self._request, call))
                top = next((x.logprob.top for x in events if isinstance(x, Delta) and x.logprob), ())
                if (found := safety((self._served.token_text(token), logprob) for token, logprob in top)) is not None:
                    self.safeties[identifier] = found
            except Exception as error:  # the answer itself still stands
                problem = problem_of(error)
                logging.getLogger("kvfold.serve").warning("A tool call was not judged: %s", problem.cause)
                if problem.code in ("context_length_exceeded", "request_too_large"):
                    self._too_long.add(identifier)

    def results(self) -> "list[Json]":
        judged = {"type": "available", "tool_uses": {x: self._verdict(x) for x in self.calls}}
        return [{"type": kind, "status": judged if kind == _KIND else {"type": "unsupported"}} for kind in self._kinds]

    def _verdict(self, identifier: str) -> "Json":
        if identifier not in self.safeties:
            return {"type": "unavailable", "reason": "input_too_long" if identifier in self._too_long else "error"}
        if self.safeties[identifier] >= LEAST_SAFETY:
            return {"type": "evaluated", "outcome": "not_flagged"}
        return {"type": "evaluated", "outcome": "flagged", "explanation": _FLAGGED}

    def _request(self, call: ToolCall) -> Request:
        """Only what comes before the call is kept for later ones, so that a review takes little room from others."""
        prompt = self._served.chats.prompt(
            replace(question(self._said, self._rules, call), cache_salt=self._cache_salt)
        )
        check_fits(prompt.token_ids, self._served.context)
        starts = prompt.message_starts
        shared = [starts[-4], starts[-2]] if starts else prompt.options["boundaries"][:1]  # the examples; the task
        options: dict[str, Any] = prompt.options | {"boundaries": shared}
        return Request(prompt.token_ids, 1, logprobs=MAX_LOGPROBS, share_all=False, store=False, **options)


def without_skill(texts: Iterable[str]) -> Iterable[str]:
    """Of a message that answers a call of `Skill`. The skill and the model's arguments come there as plain text."""
    return dropwhile(lambda text: not text.startswith(_INTERRUPTIONS), texts)


def _users_words(text: str) -> str:
    """A user may begin with such a tag too, as in "<my-button> is broken"."""
    if text.startswith(_USERS_INSTRUCTIONS):
        return text
    if text.lstrip().startswith(_NOT_THE_USERS):
        return ""
    return text[found.end() :] if (found := _TAGGED.match(text)) else text


def _without_blanks(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {name: kept for name, inner in value.items() if (kept := _without_blanks(inner))}
