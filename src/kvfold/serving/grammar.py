"""Keeps an answer within a JSON schema or a grammar, with llguidance's token masks."""

import json
import threading
from collections.abc import Collection
from typing import Any

import numpy as np
from torch import Tensor

from kvfold.errors import BackendUnavailable, InvalidInput
from kvfold.serving.requests import MAX_GRAMMAR_BYTES, Request

# Given free whitespace, a small model can go on with it for ever.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Where one answer stands in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._check()

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def mask(self, scores: Tensor) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        np.copyto(scores.numpy(), -np.inf, where=allowed[: len(scores)] == 0)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())[:300].rstrip(".")
            raise InvalidInput(f"The schema or grammar cannot be used: {cause}. Correct or simplify it.")


class GrammarCompiler:
    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, sorted(end_tokens)
        self._lock = threading.Lock()
        self._tokens: Any = None  # takes a second to build, so it waits for the first schema

    def compile(self, request: Request) -> Grammar | None:
        if request.json_schema is None and request.grammar is None:
            return None
        try:
            from llguidance import LLMatcher, LLParserLimits
            from llguidance.hf import from_tokenizer
        except ImportError as error:
            raise BackendUnavailable("Schemas and grammars need llguidance. Run pip install llguidance.") from error
        try:
            text = json.dumps(request.json_schema) if request.grammar is None else request.grammar
            if len(text.encode()) > MAX_GRAMMAR_BYTES:
                raise ValueError(f"it is longer than {MAX_GRAMMAR_BYTES:,} bytes")
            if request.grammar is None:
                grammar = LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)
            else:
                grammar = LLMatcher.grammar_from_lark(text)
            with self._lock:
                if self._tokens is None:
                    size = max(self._vocabulary, len(self._tokenizer))
                    self._tokens = from_tokenizer(self._tokenizer, size, self._end_tokens or None)
        except (RecursionError, TypeError, ValueError) as error:
            raise InvalidInput(f"The schema or grammar cannot be used: {error}. Correct or simplify it.") from error
        return Grammar(LLMatcher(self._tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)))
