"""Turns an answer's tokens into text as they come, and finds its stop strings."""

from collections.abc import Sequence
from typing import Any

_CONTEXT_TOKENS = 4
_INCOMPLETE = "\ufffd"


class TextStream:
    """A token's text depends on its neighbours, so each is decoded with the few before it."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str], skip_special_tokens: bool) -> None:
        self.stop_string: str | None = None
        self._tokenizer, self._stops, self._skips = tokenizer, stops, skip_special_tokens
        self._held = ""  # it may be the start of a stop string
        self._window = [int(token) for token in prompt[-_CONTEXT_TOKENS:]]
        if self._decoded().endswith(_INCOMPLETE):
            self._window = []
        self._context, self._shown = len(self._window), len(self._decoded())  # the window's old tokens and old text

    def add(self, token: int | None, is_last: bool) -> str:
        """The text that is now certain."""
        if token is not None:
            self._window.append(token)
        text = self._decoded()
        new = (text if is_last else text.rstrip(_INCOMPLETE))[self._shown :]
        self._shown += len(new)
        if new and self._shown == len(text):
            self._window = self._window[self._context :]
            self._context, self._shown = len(self._window), len(self._decoded())
        return self._before_stop(self._held + new, is_last) if self._stops else new

    def _decoded(self) -> str:
        options = {"skip_special_tokens": self._skips, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(self._window, **options))

    def _before_stop(self, text: str, is_last: bool) -> str:
        if found := [(place, len(stop), stop) for stop in self._stops if (place := text.find(stop)) >= 0]:
            place, _, self.stop_string = min(found)
            return text[:place]
        starts = () if is_last else range(len(text))
        place = next((x for x in starts if any(stop.startswith(text[x:]) for stop in self._stops)), len(text))
        self._held = text[place:]
        return text[:place]
