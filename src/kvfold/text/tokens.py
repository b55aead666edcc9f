"""Turns text and chats into token ids, in which what a user wrote is never more than text."""

import dataclasses
import inspect
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from kvfold.errors import InvalidInput
from kvfold.text.markers import markers_of

# Tokenising takes about a hundred bytes of memory for each character, so a long text is measured in pieces.
_PIECE = 1 << 16
_TOKENS_ADDED_BY_A_CUT = 16
# Some tokenizers drop or fuse what they do not know, so that any amount of it would seem to fit.
_MOST_CHARACTERS_PER_TOKEN, _CHARACTERS_ALWAYS_ALLOWED = 32, 1 << 22
_USUAL_CHARACTERS_PER_TOKEN = 4

# A template looks for these tags in an assistant's earlier turns, to drop its reasoning. Elsewhere they are text.
_REASONING = re.compile(r"(\s*<think>)(.*?)(</think>|\Z)", re.DOTALL)
_FENCE, _SIGN = (str(10**17 + secrets.randbelow(9 * 10**17)) for _ in range(2))
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PROBE = "31415926"
_NEEDS_PARTS: dict[str, bool] = {}  # by template
_TEMPLATE_ARGUMENTS = ("documents", "continue_final_message", "kwargs")


class TooLong(InvalidInput):
    """A prompt is beyond the context. If it was not tokenised whole, `tokens` is an estimate."""

    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context


def encode_chat(
    tokenizer: Any,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Any] | None = None,
    *,
    add_generation_prompt: bool = True,
    context: int | None = None,
    date: datetime | None = None,
    **keywords: Any,
) -> list[int]:
    """What `apply_chat_template` gives, except that only the template can write special tokens and other markers.

    Every string in `messages`, `tools` and the template's `keywords` stays text. A chat far longer than `context`
    raises `TooLong` in little time and memory. The caller checks the exact length. A template that prints the
    date prints `date`, if there is one.
    """
    markers, strings = markers_of(tokenizer), list[str]()
    options = {"add_generation_prompt": add_generation_prompt, "date": date, **keywords}

    def collect(text: str) -> str:
        strings.append(text)
        return text

    _changed_chat(messages, tools, keywords, collect)
    if context is not None:
        _check_characters(sum(map(len, strings)), context)
    guarded = render_chat(tokenizer, messages, tools, markers.guarded, **options)
    check_length(tokenizer, markers.unguarded(guarded), context)
    # Guards would hide ordinary text from a template that looks into it.
    is_safe = not any(map(markers.are_spelled_in, strings))
    return markers.encode(guarded, render_chat(tokenizer, messages, tools, **options) if is_safe else None)


def render_chat(
    tokenizer: Any,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Any] | None = None,
    change: Callable[[str], str] = str,
    /,
    *,
    add_generation_prompt: bool = True,
    date: datetime | None = None,
    **keywords: Any,
) -> str:
    """The template's text, with `change` applied to every string that it is given."""
    reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters).difference(_TEMPLATE_ARGUMENTS)
    if taken := sorted(reserved & keywords.keys()):
        raise InvalidInput(f"{taken[0]} is not a keyword of the chat template. Leave it out.")
    if _needs_parts(tokenizer):
        messages = [_in_parts(message) for message in messages]
    chat, tools, keywords = _changed_chat(messages, tools, keywords, change)
    try:
        template = tokenizer.get_chat_template(tools=tools)
        if date is not None:  # a template can be given data, but no function in place of its clock
            template = _CLOCK.sub(lambda call: call[1] + date.strftime(call[2]) + call[1], template)
        text = tokenizer.apply_chat_template(
            chat, tools, chat_template=template, tokenize=False, add_generation_prompt=add_generation_prompt, **keywords
        )
    except Exception as error:  # a template can raise anything
        raise InvalidInput(f"The model's chat template refuses these messages: {str(error).rstrip('.')}.") from error
    return _encodable(text)


def message_starts(
    tokenizer: Any, ids: Sequence[int], messages: Sequence[Mapping[str, Any]], tools: Any, **options: Any
) -> list[int]:
    """Where each message begins in the `ids` of a chat of text. Empty if that cannot be told.

    An answer begins where the message before it ends, since templates rewrite what lies between.
    """
    markers, signs = markers_of(tokenizer), [f"{_SIGN}{index:06}" for index in range(len(messages))]
    signed = [
        {**x, "content": sign + x["content"]} if x["role"] != "assistant" and x["content"] else x
        for sign, x in zip(signs, messages, strict=True)
    ]
    text = render_chat(tokenizer, signed, tools, markers.guarded, **options)
    places, starts, following = markers.places(text, re.compile(rf"{_SIGN}\d{{6}}"), ids), list[int](), 0
    for sign in signs if places else ():
        start, following = places.get(sign, (following, following))
        starts.append(max([start, *starts[-1:]]))
    return starts


def with_markers(text: str) -> str:
    """Our own words for a message's content. The markers that they spell become tokens."""
    return f"{_FENCE}{text}{_FENCE}" if text else ""


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """With no special token or other marker, whatever it spells."""
    return markers_of(tokenizer).encode_text(_encodable(text))


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text, such as BOS."""
    marked, plain = list(tokenizer("a").input_ids), encode_text(tokenizer, "a")
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []


def check_length(tokenizer: Any, text: str, context: int | None) -> None:
    """Raises `TooLong` as soon as the start of a long text is enough to overflow the context."""
    if context is None or len(text) <= max(_PIECE, context):
        return
    _check_characters(len(text), context)
    count = 0
    for start in range(0, len(text), _PIECE):
        count += _count(tokenizer, text[start : start + _PIECE]) - _TOKENS_ADDED_BY_A_CUT
        if count > context:
            raise _too_long(max(count, count * len(text) // (start + _PIECE)), context)


def estimate_tokens(tokenizer: Any, text: str) -> int:
    """Exact for a short text. A long one is judged by pieces from all over it."""
    if len(text) <= _PIECE:
        return _count(tokenizer, text)
    pieces = [text[start : start + _PIECE // 16] for start in (index * len(text) // 16 for index in range(16))]
    return sum(_count(tokenizer, piece) for piece in pieces) * len(text) // _PIECE


def takes_system_message(tokenizer: Any) -> bool:
    """Some templates refuse one, and some drop it in silence."""
    chat = [{"role": "system", "content": _PROBE}, {"role": "user", "content": "a"}]
    return _shows_probe(tokenizer, list(map(_in_parts, chat)) if _needs_parts(tokenizer) else chat)


def _needs_parts(tokenizer: Any) -> bool:
    """Some multimodal templates take a message's content only as a list of parts, and drop a string in silence."""
    if (template := str(tokenizer.chat_template)) not in _NEEDS_PARTS:
        message = {"role": "user", "content": _PROBE}
        _NEEDS_PARTS[template] = not _shows_probe(tokenizer, [message]) and _shows_probe(
            tokenizer, [_in_parts(message)]
        )
    return _NEEDS_PARTS[template]


def _shows_probe(tokenizer: Any, chat: Sequence[Mapping[str, Any]]) -> bool:
    try:
        return _PROBE in tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception:  # a template can raise anything
        return False


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    is_string = isinstance(message, Mapping) and isinstance(message.get("content"), str)
    return {**message, "content": [{"type": "text", "text": message["content"]}]} if is_string else message


def _count(tokenizer: Any, text: str) -> int:
    return len(tokenizer.encode(_encodable(text), add_special_tokens=False, verbose=False))


def _check_characters(count: int, context: int) -> None:
    if count > max(_MOST_CHARACTERS_PER_TOKEN * context, _CHARACTERS_ALWAYS_ALLOWED):
        raise _too_long(count // _USUAL_CHARACTERS_PER_TOKEN, context)


def _too_long(tokens: int, context: int) -> TooLong:
    return TooLong(
        f"The prompt is far longer than the model's context of {context:,} tokens. "
        "Shorten it, or use a model with a longer context.",
        tokens,
        context,
    )


def _changed_chat(messages: Any, tools: Any, keywords: Any, change: Callable[[str], str]) -> tuple[Any, Any, Any]:
    def outside_fences(text: str) -> str:
        return "".join(part if index % 2 else change(part) for index, part in enumerate(text.split(_FENCE)))

    def around_reasoning(text: str) -> str:
        if not (found := _REASONING.match(text)):
            return outside_fences(text)
        return found[1] + outside_fences(found[2]) + found[3] + outside_fences(text[found.end() :])

    chat = _changed(list(messages), outside_fences)
    for message, original in zip(chat, messages, strict=True):
        if isinstance(original, Mapping) and original.get("role") == "assistant" and "content" in original:
            message["content"] = _changed(original["content"], around_reasoning)
    return chat, _changed(tools, change), {name: _changed(value, change) for name, value in keywords.items()}


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    # transformers shows the fields of these to a template too.
    if not isinstance(value, type) and (dataclasses.is_dataclass(value) or hasattr(value, "model_dump")):
        value = value.model_dump() if hasattr(value, "model_dump") else dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {_changed(key, change): _changed(inner, change) for key, inner in value.items()}
    return [_changed(inner, change) for inner in value] if isinstance(value, list | tuple) else value


def _encodable(text: str) -> str:
    """Arguments and terminals pass bytes that are not UTF-8 as lone surrogates, which tokenizers refuse."""
    return text.encode("utf-8", "replace").decode()
