"""OpenAI's /v1/responses. Recent responses stay in memory, so that a request can refer to them."""

import copy
import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from kvfold.server.bodies import MAX_BODY_BYTES, MAX_MESSAGES
from kvfold.server.exchange import ChatExchange, Json, ServedModel, arguments_text, new_id
from kvfold.server.problems import Problem, problem_of
from kvfold.server.response_bodies import ITEMS, Reference, ResponseBody, callable_tools
from kvfold.serving.requests import Delta, Event
from kvfold.text.replies import Part, Text, ToolCall
from kvfold.text.tokens import TooLong


class Response(ChatExchange):
    BODY = ResponseBody
    NAMES_EVENTS = True

    def __init__(self, body: ResponseBody, served: ServedModel) -> None:
        super().__init__(body, served)
        # The id names the conversation, so that a request which has only the id finds the same replica.
        self._id, self._numbers = new_id(f"resp_{body.affinity()}"), count()
        self._items: list[Json] = []
        self._input = self._whole_input()
        self._tools = callable_tools(body.tools, self._input)
        try:
            self.ask(body.chat(self._input), max_new_tokens=body.max_output_tokens)
        except TooLong as error:
            if not body.stream:
                raise
            self.problem = problem_of(error)  # OpenAI reports it as an event, and Codex knows it only as that

    def opening(self) -> list[Json]:
        return [self._event("created", response=self._response("in_progress")), self.heartbeat()]

    def heartbeat(self) -> Json:
        return self._event("in_progress", response=self._response("in_progress"))

    def translate(self, index: int, event: Event) -> Iterator[Json]:
        for part in self.parts(event) if isinstance(event, Delta) else ():
            yield from self._add(part)

    def closing(self) -> list[Json]:
        if self.problem:
            raise self.problem
        status = "incomplete" if self.replies[0].is_cut_short else "completed"
        events = [*self._end_item(status), self._event(status, response=self.whole())]
        if self.body.store is not False:
            self._keep()
        return events

    def failure(self, problem: Problem, path: str) -> Json:
        code = "server_error" if problem.status >= 500 else "invalid_prompt"
        code = problem.code if problem.code == "context_length_exceeded" else code
        error = {"code": code, "message": problem.body(path)["error"]["message"]}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def whole(self) -> Json:
        usage, reply = self.usage, self.replies[0]
        return self._response("incomplete" if reply.is_cut_short else "completed") | {
            "output": self._items,
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut_short else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.reused_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.new_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.new_tokens,
            },
        }

    def _whole_input(self) -> list[Any]:
        """The earlier conversation and the request's own items, with no reference left."""
        body, items, size = self.body, list[Any](), 0
        earlier = [Reference(type="item_reference", id=body.previous_response_id)] if body.previous_response_id else []
        for item in [*earlier, *body.items()]:
            if not isinstance(item, Reference):
                items.append(item)
            elif (kept := self.served.responses.get(body.cache_salt, item.id)) is None:
                is_earlier = item in earlier
                raise Problem(
                    400 if is_earlier else 404,
                    f"{'Previous response' if is_earlier else 'Item'} with id {item.id!r:.80} not found. The server "
                    "keeps only recent responses, in memory. Send the whole conversation, with store set to false.",
                    "previous_response_not_found" if is_earlier else "item_not_found",
                )
            elif (size := size + len(kept)) <= MAX_BODY_BYTES:
                items += ITEMS.validate_python(json.loads(kept))
            if size > MAX_BODY_BYTES or len(items) > MAX_MESSAGES:
                limits = f"{MAX_MESSAGES:,} items or {MAX_BODY_BYTES >> 20} MiB"
                raise Problem(400, f"The conversation is over the limit of {limits}. Start a new one.")
        return items

    def _keep(self) -> None:
        kept, salt = self.served.responses, self.body.cache_salt
        for item in self._items:
            kept.put(salt, item["id"], json.dumps([item]))
        kept.put(salt, self._id, json.dumps([item.model_dump() for item in self._input] + self._items))

    def _response(self, status: str) -> Json:
        echoed = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
        echoed |= {"previous_response_id"}
        head = {"id": self._id, "object": "response", "created_at": self.created, "model": self.served.name}
        body: Json = self.body.model_dump(include=echoed)
        return head | body | {"status": status, "output": [], "error": None, "store": self.body.store is not False}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about_item(self, kind: str, **fields: Any) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        place |= {"content_index": 0} if "content" in self._items[-1] else {}
        return self._event(kind, **place, **fields, **({"logprobs": []} if kind.startswith("output_text") else {}))

    def _add(self, part: Part) -> Iterator[Json]:
        if not isinstance(part, Text):
            yield from self._add_call(part)
            return
        item: Json = {"type": "message", "role": "assistant"}
        piece: Json = {"type": "output_text", "text": "", "annotations": []}
        if part.kind == "reasoning":
            item, piece = {"type": "reasoning", "summary": []}, {"type": "reasoning_text", "text": ""}
        if not self._items or self._items[-1]["type"] != item["type"]:
            yield from self._start_item(
                item | {"id": new_id("msg_" if part.kind == "answer" else "rs_"), "content": []}
            )
            yield self._about_item("content_part.added", part=dict(piece))
            self._items[-1]["content"].append(piece)
        self._items[-1]["content"][0]["text"] += part.text
        yield self._about_item(f"{piece['type']}.delta", delta=part.text)

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        tool = self._tools.get(call.name)
        item: Json = {"call_id": new_id("call_"), "name": tool.own_name if tool else call.name}
        item |= {"namespace": tool.namespace} if tool and tool.namespace else {}
        if tool and tool.kind == "tool_search":
            search = {"type": "tool_search_call", "execution": "client", "arguments": call.arguments}
            yield from self._start_item({"id": new_id("tsc_"), "call_id": item["call_id"]} | search)
        elif tool and tool.kind == "custom":
            yield from self._start_item({"type": "custom_tool_call", "id": new_id("ctc_"), "input": ""} | item)
            text = call.arguments.get("input")
            self._items[-1]["input"] = text if isinstance(text, str) else arguments_text(call)
            yield self._about_item("custom_tool_call_input.delta", delta=self._items[-1]["input"])
        else:
            yield from self._start_item({"type": "function_call", "id": new_id("fc_"), "arguments": ""} | item)
            self._items[-1]["arguments"] = arguments_text(call)
            yield self._about_item("function_call_arguments.delta", delta=arguments_text(call))
        yield from self._end_item()

    def _start_item(self, item: Json) -> Iterator[Json]:
        yield from self._end_item()
        item["status"] = "in_progress"
        yield self._event("output_item.added", output_index=len(self._items), item=copy.deepcopy(item))
        self._items.append(item)

    def _end_item(self, status: str = "completed") -> Iterator[Json]:
        if not self._items or (item := self._items[-1])["status"] != "in_progress":
            return
        item["status"] = status
        if item["type"] == "custom_tool_call":
            yield self._about_item("custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "function_call":
            yield self._about_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        elif "content" in item:
            piece = item["content"][0]
            yield self._about_item(f"{piece['type']}.done", text=piece["text"])
            yield self._about_item("content_part.done", part=piece)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)
