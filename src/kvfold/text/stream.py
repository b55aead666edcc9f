"""Turns an answer's tokens into text as they come, finds its stop strings, and bounds its reasoning."""

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import Decoder, DecodeStream
from tokenizers.models import WordLevel

_CONTEXT_TOKENS = 8
_LONGEST_CHARACTER = 4  # bytes, and so tokens
_INCOMPLETE = "\ufffd"


class Detokenizer:
    """A token's text depends on its neighbours, so the first is decoded after the end of `before`."""

    def __init__(self, tokenizer: Any, before: Sequence[int] = (), skip_special_tokens: bool = True) -> None:
        self._core = getattr(tokenizer, "backend_tokenizer", None) or _core_for(tokenizer, skip_special_tokens)
        self._skips = skip_special_tokens
        self._shown: list[int] = []
        self._unshown: list[int] = []
        last = [int(token) for token in before[-_CONTEXT_TOKENS:]]
        ends = (last[start:] for start in range(len(last) + 1))
        self._restart(next(ids for ids in ends if _INCOMPLETE not in self._decoded(ids)))

    @property
    def waiting(self) -> int:
        """The tokens whose text has not come yet."""
        return len(self._unshown)

    def add(self, token: int) -> str:
        """Empty while a character is incomplete."""
        self._unshown.append(token)
        try:
            text = self._stream.step(self._core, token)
        except Exception:  # a stray byte spoilt the characters before it, and tokenizers raises no narrower class
            return self.flush()
        if text:
            self._shown, self._unshown = self._unshown, []
        return text or ""

    def flush(self) -> str:
        """What is left, with a replacement for an incomplete character."""
        shown, whole = self._decoded(self._shown), self._decoded(self._shown + self._unshown)
        text = whole[len(shown) :] if whole.startswith(shown) else self._decoded(self._unshown)
        self._restart(self._unshown[-1:] if not text.endswith(_INCOMPLETE) else [])
        return text

    def _restart(self, shown: list[int]) -> None:
        self._shown, self._unshown = shown, []
        self._stream: DecodeStream = DecodeStream(shown, self._skips)

    def _decoded(self, ids: list[int]) -> str:
        return str(self._core.decode(ids, self._skips))


@lru_cache(4)
def _core_for(tokenizer: Any, skip_special_tokens: bool) -> Tokenizer:
    """Lets `DecodeStream` use a tokenizer that is written in Python."""
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    core = Tokenizer(WordLevel({str(number): number for number in range(len(tokenizer))}, "0"))
    chain = SimpleNamespace(decode_chain=lambda ids: [tokenizer.decode(list(map(int, ids)), **options)])
    core.decoder = Decoder.custom(chain)
    return core


class Reasoning(NamedTuple):
    """Where an answer's reasoning is, and how long it may be. `ReplyForm.request_fields` makes one."""

    opening: str  # empty if the prompt has opened it
    closing: str
    answer_opening: str = ""  # what comes between the closing and the answer, besides white space
    budget: int | None = None  # tokens
    closing_ids: tuple[int, ...] = ()  # they are written for the model once the budget is spent


class TextStream:
    """The text of one answer. Stop strings count only after its reasoning."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        stops: Sequence[str],
        skip_special_tokens: bool,
        reasoning: Reasoning | None = None,
    ) -> None:
        self.stop_string: str | None = None
        self._detokenizer, self._stops = Detokenizer(tokenizer, prompt, skip_special_tokens), stops
        self._reasoning = reasoning or Reasoning("", "")
        self._place: Literal["start", "reasoning", "after", "gap", "answer"] = "answer"
        if reasoning and (stops or reasoning.budget is not None):
            self._place = "start" if reasoning.opening else "reasoning"
        self._held = ""  # it may be the start of a stop string, or of the reasoning
        self._recent = ""  # it may be the start of the tag that is awaited
        self._reasoned = 0
        self._forced: list[int] = []
        self._check_budget()

    @property
    def forced_token(self) -> int | None:
        """The token that has to come next, whatever the model would choose."""
        return self._forced[0] if self._forced else None

    def add(self, token: int | None, is_last: bool) -> str:
        """The text that is now certain."""
        text = ("" if token is None else self._detokenizer.add(token)) + (self._detokenizer.flush() if is_last else "")
        self._forced = self._forced[1:]
        self._reasoned += self._place == "reasoning"
        spared, text = self._split(text, is_last)
        self._check_budget()
        return spared + (self._before_stop(self._held + text, is_last) if self._place == "answer" else "")

    def _check_budget(self) -> None:
        reasoning = self._reasoning
        is_spent = reasoning.budget is not None and self._reasoned >= reasoning.budget
        # A character may be finished first.
        if self._place == "reasoning" and is_spent and not 0 < self._detokenizer.waiting < _LONGEST_CHARACTER:
            self._forced, self._reasoning = list(reasoning.closing_ids), reasoning._replace(budget=None)

    def _split(self, text: str, is_last: bool) -> tuple[str, str]:
        """What comes before the answer, and what is of it."""
        reasoning = self._reasoning
        if self._place == "start":
            text, self._held = self._held + text, ""
            if text.lstrip().startswith(reasoning.opening):
                self._place = "reasoning"
            elif reasoning.opening.startswith(text.lstrip()) and not is_last:
                text, self._held = "", text
            else:
                self._place = "after" if reasoning.answer_opening else "answer"
        rest: str | None = text
        if self._place == "reasoning" and (rest := self._after(reasoning.closing, text)) is not None:
            self._place = "after"
        if self._place == "after" and (rest := self._after(reasoning.answer_opening, rest or "")) is not None:
            self._place = "gap"
        if self._place == "gap" and (rest := (rest or "").lstrip()):
            self._place = "answer"
        return text[: len(text) - len(rest or "")], rest or ""

    def _after(self, tag: str, text: str) -> str | None:
        text, self._recent = self._recent + text, ""
        if (place := text.find(tag)) >= 0:
            return text[place + len(tag) :]
        self._recent = text[-len(tag) :]
        return None

    def _before_stop(self, text: str, is_last: bool) -> str:
        if found := [(place, len(stop), stop) for stop in self._stops if (place := text.find(stop)) >= 0]:
            place, _, self.stop_string = min(found)
            return text[:place]
        place = len(text) if is_last else start_of_partial(text, self._stops)
        self._held = text[place:]
        return text[:place]


def start_of_partial(text: str, tags: Sequence[str]) -> int:
    """Where the end of the text may be the start of a tag; its length if nowhere."""
    starts = range(max(len(text) - max(map(len, tags), default=0), 0), len(text))
    return next((x for x in starts if any(tag.startswith(text[x:]) for tag in tags)), len(text))
