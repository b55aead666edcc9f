"""What went wrong with a request, as a status and as each protocol's error."""

import logging
import traceback
from typing import Any

from pydantic import ValidationError

from kvfold.errors import InvalidInput, KVFoldError, OutOfPages, UnsupportedModel
from kvfold.serving.grammar import BadGrammar
from kvfold.serving.requests import Cancelled, ContextExceeded, EngineClosed, QueueFull, TooLarge
from kvfold.text.attachments import ConvertersBusy
from kvfold.text.tokens import TooLong

_LONGEST_MESSAGE = 600
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STATUSES: list[tuple[Any, int, str | None]] = [
    (ContextExceeded | TooLong, 400, "context_length_exceeded"),
    (TooLarge, 413, "request_too_large"),
    (BadGrammar, 400, "invalid_schema"),
    (QueueFull | ConvertersBusy, 429, "rate_limit_exceeded"),
    (EngineClosed | OutOfPages, 503, "unavailable"),
    (InvalidInput | UnsupportedModel, 400, None),
]


class Problem(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, field: str | None = None, cause: str = ""
    ) -> None:
        """`cause` is for the log, so it quotes nothing of the request."""
        super().__init__(status, message, code, field, cause)
        self.cause = cause or code or _KINDS.get(status, "invalid_request")
        self.status, self.message, self.code, self.field = status, message[:_LONGEST_MESSAGE], code, field

    def body(self, path: str) -> dict[str, Any]:
        error = {"type": _KINDS.get(self.status, "invalid_request_error"), "message": self.message}
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": error}
        return {"error": error | {"code": self.code, "param": self.field}}


class Overflow(Problem):
    """Agents shorten a conversation only if the error has their vendor's own words."""

    def __init__(self, tokens: int, context: int, advice: str) -> None:
        self._tokens, self._context, self._advice = tokens, context, advice
        super().__init__(400, advice, "context_length_exceeded")
        self.args = tokens, context, advice

    def body(self, path: str) -> dict[str, Any]:
        if path.startswith("/v1/messages"):
            words = f"prompt is too long: {self._tokens} tokens > {self._context} maximum."
        elif path == "/v1/responses":
            words = "Your input exceeds the context window of this model."
        else:
            words = f"This model's maximum context length is {self._context} tokens. "
            words += f"However, your messages resulted in {self._tokens} tokens."
        body = super().body(path)
        body["error"]["message"] = f"{words} {self._advice}"
        return body


def problem_of(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, ValidationError):
        return _malformed(error)
    if isinstance(error, TooLong) and error.context:
        return Overflow(error.tokens, error.context, str(error))
    if isinstance(error, Cancelled):  # a client that cancels is not there to be told
        message = "The server is stopping. Send the request again once it is back."
        return Problem(503, message, "unavailable", cause="unavailable: the server is stopping")
    for kind, status, code in _STATUSES:
        if isinstance(error, kind):
            return Problem(status, str(error), code)
    # An exception's message may quote a prompt, so the log has only its kind and its place.
    place = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("kvfold.serve").error("A request failed with %s:\n%s", type(error).__name__, place)
    cause = str(error) if isinstance(error, KVFoldError) else f"The server failed with {type(error).__name__}."
    return Problem(500, f"{cause} Its log says where.", "server_error")


def _malformed(error: ValidationError) -> Problem:
    """Of a union's complaints, one about a limit, or else the deepest, is about the form that the client meant."""
    complaints = error.errors(include_url=False, include_input=False)
    worst = max(complaints, key=lambda each: (each["type"] == "too_long", len(each["loc"])))
    steps = [str(step)[:80] for step in worst["loc"] if not (isinstance(step, str) and "[" in step)]
    field = ".".join(step for step in steps if step not in ("str", "constrained-str"))
    if worst["type"] == "extra_forbidden":
        return Problem(400, f"{field} is not supported by this server. Leave it out.", "unsupported_parameter", field)
    cause = ": ".join([worst["type"], *steps[:1]])  # the first step is a field of ours
    message = worst["msg"].removeprefix("Value error, ").rstrip(".")
    return Problem(400, f"{field or 'The request'}: {message}.", None, field or None, cause)
