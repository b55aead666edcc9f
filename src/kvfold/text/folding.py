"""Rewrites a conversation so that a template shows all of it, in order.

How a message is written depends only on the template and on its neighbours, so a conversation's start stays the same
as it grows.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from kvfold.text.calls import CallForm
from kvfold.text.conversation import Content, Message, Tool, joined
from kvfold.text.parts import ToolCall
from kvfold.text.template import Template
from kvfold.text.tokens import with_markers

SOURCE = "kvfold_source"  # the index of the message that a folded one begins with
_NO_QUESTION = "..."
_MOVED_IMAGE = "[The image follows.]"


def folded(
    messages: Sequence[Message],
    template: Template,
    form: CallForm,
    is_native: bool,
    tools: Sequence[Tool],
    lists_tools: bool,
) -> list[Message]:
    """With `is_native`, the template writes the calls that it can, and with `lists_tools` it is given the tools."""
    numbered = [message | {SOURCE: index} for index, message in enumerate(messages)]
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    system = joined([*(x["content"] for x in messages[:count]), _described(() if lists_tools else tools, form)], "\n\n")
    opening = [{"role": "system", "content": system, SOURCE: 0}] if count or system else []
    rest = list(_with_images_shown(_with_calls(numbered[count:], template, form, is_native), template))
    if not _can_begin(messages[count:], "s" * len(opening), template, lists_tools):
        rest.insert(0, {"role": "user", "content": _NO_QUESTION, SOURCE: count})
    result = _in_turns(opening + rest, template)
    return list(map(template.call_style.applied, result)) if is_native and template.call_style else result


def _can_begin(messages: Sequence[Message], before: str, template: Template, lists_tools: bool) -> bool:
    """Many templates need a user's message, or need it first. Some put the tools in it."""
    if messages and messages[0]["role"] == "user":
        return True
    if lists_tools or not (any(x["role"] == "user" for x in messages) or template.shows("s")):
        return False
    return not messages or template.shows(f"{before}au", f"{before}auau")


def _described(tools: Sequence[Tool], form: CallForm) -> str:
    if not tools:
        return ""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([ToolCall("tool_name", {"argument_name": "value"})])
    return f"You can call these tools:\n{listed}\n\nTo call one, write this and wait for its result:\n{example}"


def _with_calls(messages: list[Message], template: Template, form: CallForm, is_native: bool) -> Iterator[Message]:
    starts = [index for index, message in enumerate(messages) if message["role"] != "tool" or not index]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        first, *results = messages[start:end]
        if first["role"] == "tool":
            yield from _results_as_text(messages[start:end], False)
        elif first["role"] != "assistant" or not (calls := first.get("tool_calls")):
            yield first
            yield from _results_as_text(results, False)
        elif is_native and (native := _native(first, results, template)):
            yield from native
        else:
            text = form.write([ToolCall(x["function"]["name"], x["function"]["arguments"]) for x in calls])
            yield _without(first, "tool_calls") | {"content": joined([first["content"], text], "\n")}
            is_trained = is_native or (not template.call_style and bool(template.tool_prompt or template.call_form))
            yield from _results_as_text(results, is_trained and template.shows("uat", "uattau"))


def _native(message: Message, results: list[Message], template: Template) -> list[Message] | None:
    calls, before = message["tool_calls"], []
    if len(calls) != len(results) or not template.shows("uctau", "uctct"):
        return None
    if message["content"] and not template.shows("uxt", "uxtau", "uxtxt"):
        if not template.shows("uact", "uactau", "uctact"):
            return None
        before, message = [_without(message, "tool_calls")], _without(message, "reasoning_content") | {"content": ""}
    by_id = {call.get("id"): call for call in calls}
    has_ids = len(by_id) == len(calls) and by_id.keys() == {result.get("tool_call_id") for result in results}
    answered = [by_id[result.get("tool_call_id")] for result in results] if has_ids else calls
    results = [{"name": call["function"]["name"]} | x for call, x in zip(answered, results, strict=True)]
    if len(calls) == 1 or template.shows("uCtt"):
        return [*before, message, *results]
    for call, result in zip(answered, results, strict=True):
        before += [message | {"tool_calls": [call]}, result]
        message = {"role": "assistant", "content": "", SOURCE: result[SOURCE]}
    return before


def _results_as_text(results: list[Message], has_role: bool) -> list[Message]:
    if has_role or not results:
        return results
    opening, closing = with_markers("<tool_response>\n"), with_markers("\n</tool_response>")
    content = joined([joined([opening, result["content"], closing]) for result in results], "\n")
    return [{"role": "user", "content": content, SOURCE: results[0][SOURCE]}]


def _with_images_shown(messages: Iterable[Message], template: Template) -> Iterator[Message]:
    """Images that the template would drop from results follow them in a user's message."""
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        images: list[dict[str, Any]] = []
        for message in group:
            parts = message["content"]
            if not are_results or isinstance(parts, str) or not template.drops_images_of_results:
                yield message
                continue
            images += [part for part in parts if "image" in part]
            yield message | {"content": joined([part.get("text", _MOVED_IMAGE) for part in parts], "\n")}
        if images:
            yield {"role": "user", "content": images, SOURCE: message[SOURCE]}


def _in_turns(messages: list[Message], template: Template) -> list[Message]:
    """A message that the template would drop, move or refuse joins the one before it, or becomes the user's."""
    turns: list[tuple[Message, list[Content]]] = []
    before = ""  # a shape that ends as the turns so far do
    for message in messages:
        role, has_calls = message["role"][0], bool(message.get("tool_calls"))
        if role == "a" and not (message["content"] or has_calls or template.shows("ueu")):
            continue
        if role == "s" and not before and not template.shows("su", "suau"):
            role = "u"
        elif role == "s" and before and not template.shows(f"{before}s", f"{before}sau", f"{before}sua"):
            role = "t" if before.endswith("t") else "u"  # after a user's turn, templates drop the earlier reasoning
        if role == "t":
            is_joined = message["role"] == "system"
        elif role == "u":
            is_joined = before.endswith(("u", "t")) and not template.shows(f"{before}u", f"{before}uau")
        else:
            is_joined = role == "a" and before == "ua" and not template.shows("uact" if has_calls else "uaau")
        if is_joined:
            turns[-1][1].append(message["content"])
            turns[-1][0].update({"tool_calls": message["tool_calls"]} if has_calls else {})
        else:
            turns.append((message | ({"role": "user"} if role == "u" else {}), [message["content"]]))
        if role == "t":
            before = before if before.endswith("t") else before + "t"
        elif role == "a":
            before = "uc" if has_calls else "ua"
        elif not is_joined:
            before = "u" if role == "u" else before.removesuffix("s") + "s"
    return [message | {"content": joined(contents, "\n\n")} for message, contents in turns]


def _without(message: Message, name: str) -> Message:
    return {key: value for key, value in message.items() if key != name}
