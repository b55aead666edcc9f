"""Puts a document and questions about it into a model's chat format."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from kvfold.documents.conversion import Memo
from kvfold.documents.sources import Source, join_sources
from kvfold.errors import InvalidInput
from kvfold.text.tokens import (
    TooLong,
    check_length,
    encode_chat,
    encode_text,
    estimate_tokens,
    opening_tokens,
    takes_system_message,
)

# After only a blank line, a model may take a question or an instruction for more of the text.
END_OF_DOCUMENTS = "--- End of the documents ---\n\n"
_SHARES_TO_NAME = 8
# Texts that begin alike get one date, so that a text keeps its date when a file is added to it.
_CHARACTERS_THAT_NAME_A_TEXT = 64


class Prompts:
    """The document comes first, so that every conversation about it shares one prefix.

    Some templates print the date before it. With a `memory`, they print the date on which the document was first read,
    and today's date comes with the first question.
    """

    images_end = 0  # the tokens up to the end of the last image

    def __init__(
        self,
        tokenizer: Any,
        document: str,
        context: int | None,
        memory: Memo | None = None,
        system: str | None = None,
        thinking: bool = False,
        marks_end: bool = True,
    ) -> None:
        self.tokenizer, self._document, self.context = tokenizer, document.strip(), context
        self._system, self._thinking = system, thinking
        self._dated, self._today = _now(), ""
        self._mark_of_end = END_OF_DOCUMENTS if marks_end and self._document and tokenizer.chat_template else ""
        if memory and self._document and self._prints_the_date():
            key = "dated", str(tokenizer.chat_template), self._document[:_CHARACTERS_THAT_NAME_A_TEXT]
            if not (earlier := memory.get(*key)):
                memory.put(earlier := self._dated.isoformat(), *key)
            today, self._dated = self._dated.date(), datetime.fromisoformat(earlier)
            self._today = "" if today == self._dated.date() else f"Today's date is now {today}.\n\n"
        if system and not takes_system_message(tokenizer):
            self._document, self._system = f"{system}\n\n{self._document}".strip(), None

    def prefix(self) -> list[int]:
        """The tokens up to the mark of the documents' end, which a longer text that begins alike has too."""
        from kvfold.cache.sharing import shared_tokens  # a server's client must not wait for NumPy

        one, other = self._encode([self._mark_of_end + "What?"]), self._encode(["1 + 1"])
        return one[: shared_tokens(one, other)]

    def conversation(self, turns: Sequence[str]) -> list[int]:
        """`turns` alternate between questions and answers, and end with a question."""
        return self._encode([self._mark_of_end + self._today + turns[0], *turns[1:]])

    def model_inputs(self, tokens: int) -> dict[str, Any]:
        """What the model needs besides the ids, for a prompt of that length."""
        return {}

    def _encode(self, turns: Sequence[str]) -> list[int]:
        if not self.tokenizer.chat_template:
            labels = "Question: {}\nAnswer:", " {}\n\n"
            dialogue = "".join(labels[index % 2].format(turn) for index, turn in enumerate(turns))
            check_length(self.tokenizer, text := f"{self._document}\n\n{dialogue}".lstrip(), self.context)
            return opening_tokens(self.tokenizer) + encode_text(self.tokenizer, text)
        return encode_chat(self.tokenizer, self._messages(turns), **self._options())

    def _messages(self, turns: Sequence[str], images: Sequence[Any] = ()) -> list[dict[str, Any]]:
        return _chat(self._document, images, turns, self._system)

    def _options(self) -> dict[str, Any]:
        """Templates have two names for the switch."""
        switch = dict.fromkeys(("enable_thinking", "thinking"), self._thinking)
        return {"context": self.context, "date": self._dated, **switch}

    def _prints_the_date(self) -> bool:
        if "strftime_now" not in str(self.tokenizer.chat_template):
            return False
        chat, days = [{"role": "user", "content": "a"}], (datetime(2001, 1, 1), datetime(2002, 2, 2))
        one, other = (encode_chat(self.tokenizer, chat, date=day) for day in days)
        return one != other


def chat_about(document: str, images: Sequence[Any], turns: Sequence[str], system: str | None) -> list[dict[str, Any]]:
    """The messages. The images are parts of the first question's, between the document and the question."""
    return _chat(document, images, [END_OF_DOCUMENTS * bool(document) + turns[0], *turns[1:]], system)


def _chat(document: str, images: Sequence[Any], turns: Sequence[str], system: str | None) -> list[dict[str, Any]]:
    first: Any = f"{document}\n\n{turns[0]}".lstrip()
    if images:
        opening = [{"type": "text", "text": f"{document}\n\n"}] if document else []
        first = [*opening, *images, {"type": "text", "text": turns[0]}]
    messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate([first, *turns[1:]])]
    return [{"role": "system", "content": system}, *messages] if system else messages


def check_fit(
    tokenizer: Any,
    sources: Sequence[Source],
    questions: Sequence[str],
    context: int | None,
    memory: Memo | None = None,
) -> None:
    check_prompts(Prompts(tokenizer, join_sources(sources), context, memory), sources, questions)


def check_prompts(prompts: Prompts, sources: Sequence[Source], questions: Sequence[str]) -> None:
    """Refuses a text or a question that is beyond the context, and says what takes the room. It needs no weights."""
    if (context := prompts.context) is None:
        return
    for question in questions or ["?"]:
        try:
            if (length := len(prompts.conversation([question]))) <= context:
                continue
            problem = f"The prompt has {length:,} tokens, and the model's context is {context:,}."
        except TooLong:
            problem = f"The prompt is far longer than the model's context of {context:,} tokens."
        shares = _shares(prompts.tokenizer, [*sources, Source("the question", question)] if questions else sources)
        if prompts.images_end:
            shares = f"{shares if sources else ''} The images take the rest.".lstrip()
        advice = "Shorten it or leave files out" if len(sources) > 1 or prompts.images_end else "Shorten it"
        raise InvalidInput(f"{problem} {shares} {advice}, or choose a --model with a longer context.")


def _shares(tokenizer: Any, sources: Sequence[Source]) -> str:
    longest = sorted(sources, key=lambda source: -len(source.text))
    named, rest = longest[:_SHARES_TO_NAME], longest[_SHARES_TO_NAME:]
    counts = sorted(((estimate_tokens(tokenizer, x.text), x.name) for x in named), reverse=True)
    if rest:
        counts.append((estimate_tokens(tokenizer, "\n\n".join(x.text for x in rest)), f"{len(rest):,} more"))
    total = max(sum(count for count, _ in counts), 1)
    return "Tokens, roughly: " + "; ".join(f"{name} {count:,} ({count / total:.0%})" for count, name in counts) + "."


def _now() -> datetime:
    return datetime.now().astimezone()
