"""/tokenize and /detokenize, as vLLM has them."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from kvfold.errors import InvalidInput
from kvfold.server import bodies
from kvfold.server.bodies import Body, Count, Many
from kvfold.server.chat_completions import ChatBody, ChatMessage
from kvfold.server.exchange import Exchange, Json, ServedModel
from kvfold.text.tokens import check_length

MAX_TOKENS = 1 << 20


class _TokenizeBody(ChatBody):
    prompt: str | None = None
    messages: Many[ChatMessage] = []
    add_special_tokens: bool = True  # to a prompt; a template writes its own
    return_token_strs: bool = False


class _DetokenizeBody(Body):
    tokens: Annotated[list[Count], Field(fail_fast=True, max_length=MAX_TOKENS)]

    def affinity(self) -> str:
        return bodies.affinity_of(str(self.tokens[:16]))


class Tokenize(Exchange):
    BODY = _TokenizeBody

    def __init__(self, body: _TokenizeBody, served: ServedModel) -> None:
        super().__init__(body, served)
        body.stream = False
        if (body.prompt is not None) == bool(body.messages):
            raise InvalidInput("Give either prompt or messages.")
        if body.prompt is None:
            self._ids = served.chats.prompt(replace(body.chat(), may_store=False)).token_ids
        else:
            check_length(served.tokenizer, body.prompt, served.context)
            self._ids = served.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens, verbose=False)

    def whole(self) -> Json:
        pieces = self.served.tokenizer.convert_ids_to_tokens(self._ids) if self.body.return_token_strs else None
        return {
            "count": len(self._ids),
            "max_model_len": self.served.context,
            "tokens": self._ids,
            "token_strs": pieces,
        }


class Detokenize(Exchange):
    BODY = _DetokenizeBody

    def __init__(self, body: _DetokenizeBody, served: ServedModel) -> None:
        super().__init__(body, served)
        body.stream = False
        if max(body.tokens, default=0) >= (size := len(served.tokenizer)):
            raise InvalidInput(f"tokens must be token ids, from 0 to {size - 1:,}.")

    def whole(self) -> Json:
        return {"prompt": self.served.tokenizer.decode(self.body.tokens, clean_up_tokenization_spaces=False)}
