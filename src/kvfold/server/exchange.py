"""One request and its response, in any protocol. A protocol's subclass only translates."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any, ClassVar

from kvfold.hf.images.chat import encode_image_chat, image_faults
from kvfold.server.bodies import Body
from kvfold.server.problems import Problem
from kvfold.server.safeguards import Review
from kvfold.serving.requests import Delta, Event, Finished, Logprob, Request, Started, Usage
from kvfold.text.chats import ChatFormat, check_fits
from kvfold.text.conversation import Chat
from kvfold.text.recent import Recent
from kvfold.text.replies import Parser, Part, Text, ToolCall, sampling_defaults

Json = dict[str, Any]

KEPT_RESPONSE_BYTES = 64 << 20


class ServedModel:
    def __init__(
        self,
        name: str,
        model: Any,
        tokenizer: Any,
        context: int | None,
        processor: Any = None,
        stores_always: bool = False,
        **chat_options: Any,
    ) -> None:
        """`processor` is for images. `stores_always` overrides `store: false`. `chat_options` are `ChatFormat`'s."""
        self.name, self.tokenizer, self.context, self.stores_always = name, tokenizer, context, stores_always
        if processor is not None:
            chat_options["encode_images"] = partial(encode_image_chat, processor)
            chat_options["image_faults"] = partial(image_faults, processor)
        self.chats = ChatFormat(tokenizer, context, **chat_options)
        self.sampling_defaults = sampling_defaults(model)
        self.responses = Recent(KEPT_RESPONSE_BYTES)

    def token_bytes(self, token_id: int) -> bytes:
        """Decoding one token alone would lose a leading space or a part of a character."""
        vocabulary = self._vocabulary
        return bytes(vocabulary.decode_bytes([token_id])) if token_id < vocabulary.vocab_size else b""

    def token_text(self, token_id: int) -> str:
        try:
            return (data := self.token_bytes(token_id)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)  # OpenAI's spelling

    @cached_property
    def _vocabulary(self) -> Any:
        return import_module("llguidance.hf").from_tokenizer(self.tokenizer, slices=[])


class Exchange:
    """A response is whole or streamed, and both are made from the same events."""

    BODY: ClassVar[type[Body]]
    NAMES_EVENTS: ClassVar[bool] = False  # each event of a stream has a name, and no [DONE] ends the stream

    def __init__(self, body: Any, served: ServedModel) -> None:
        self.body, self.served = body, served
        self.requests: list[Request] = []
        self.message_starts: list[int] = []  # in the first request's prompt, where they can be told
        self.problem: Problem | None = None  # a refusal that the protocol reports in the stream
        self.review: Review | None = None  # it has to judge the answer's calls before `closing`
        self.created = int(time.time())
        self._usages: dict[int, Usage] = {}

    @property
    def usage(self) -> Usage:
        return Usage(*map(sum, zip(Usage(0, 0), *self._usages.values(), strict=True)))

    def take(self, index: int, event: Event) -> list[Json]:
        """An event of the request at `index`, and what a stream says of it."""
        if isinstance(event, Started | Finished):
            self._usages[index] = event.usage
            return []
        return list(self.translate(index, event))

    def translate(self, index: int, event: Event) -> Iterator[Json]:
        raise NotImplementedError

    def opening(self) -> list[Json]:
        return []

    def heartbeat(self) -> Json:
        """An event that says nothing. Some clients give up on a silent stream, and do not count comments."""
        raise NotImplementedError

    def closing(self) -> list[Json]:
        return []

    def failure(self, problem: Problem, path: str) -> Json:
        return problem.body(path)

    def whole(self) -> Json:
        """After `closing`."""
        raise NotImplementedError


@dataclass
class Reply:
    """What one choice has said so far."""

    parser: Parser
    texts: dict[str, list[str]] = field(default_factory=lambda: {"reasoning": [], "answer": []})
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reasoning_tokens: int = 0
    last: Delta | None = None

    @property
    def is_cut_short(self) -> bool:
        return self.last is not None and self.last.finish_reason == "length"


class ChatExchange(Exchange):
    def ask(self, chat: Chat, **options: Any) -> None:
        options |= self.body.options(self.served.sampling_defaults, self.served.stores_always)
        prompt = self.served.chats.prompt(replace(chat, may_store=options["store"]))
        check_fits(prompt.token_ids, self.served.context)
        turn_ends = [] if self.body.ignore_eos else prompt.options["stop_token_ids"]
        options |= prompt.options | {"stop_token_ids": [*self.body.stop_token_ids, *turn_ends]}
        self.requests = [request := Request(prompt.token_ids, **options)]
        self.replies = [Reply(prompt.new_parser()) for _ in range(request.n)]
        self.message_starts, self._many_calls = prompt.message_starts, chat.many_calls

    def parts(self, delta: Delta) -> list[Part]:
        reply = self.replies[delta.choice]
        was_reasoning = reply.parser.is_reasoning
        found: list[Part] = reply.parser.feed(delta.text, delta.token_id)
        reply.reasoning_tokens += delta.token_id is not None and (was_reasoning or reply.parser.is_reasoning)
        if delta.finish_reason:
            found += reply.parser.finish(is_whole=delta.finish_reason == "stop" and delta.stop_string is None)
        reply.last, kept = delta, []
        reply.logprobs += [delta.logprob] if delta.logprob and not self.body.stream else []
        for part in found:
            if isinstance(part, Text):
                reply.texts[part.kind].append(part.text)
            elif self._many_calls or not reply.calls:
                reply.calls.append(part)
            else:
                continue
            kept.append(part)
        return kept


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if logprob > -9999.0 else -9999.0


def openai_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.new_tokens,
        "total_tokens": usage.prompt_tokens + usage.new_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.reused_tokens},
    }
