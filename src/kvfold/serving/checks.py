"""Checks a request in its caller's thread, so that nothing wrong reaches a step that others share."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvfold.checks import whole_number
from kvfold.errors import InvalidInput
from kvfold.serving.requests import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    ContextExceeded,
    Request,
    Sampling,
)


def checked(request: Request, vocabulary: int, context: int | None, has_tokenizer: bool) -> Request:
    """A copy that shares nothing with the caller's. Its prompt is an array, and the context bounds its answer."""
    if not isinstance(request, Request):
        raise InvalidInput(f"The engine takes a Request, not {type(request).__name__}.")
    prompt: Any = _token_ids("The prompt", request.prompt, vocabulary)
    if not len(prompt):
        raise InvalidInput("The prompt is empty. Give at least one token.")
    limit = None if request.max_new_tokens is None else whole_number("max_new_tokens", request.max_new_tokens, 0)
    if context is not None:
        if len(prompt) > context:
            raise ContextExceeded(
                f"The prompt has {len(prompt):,} tokens, and the model's context is {context:,}. Shorten it."
            )
        room = context + 1 - len(prompt)
        limit = room if limit is None else min(limit, room)
    stops = (request.stop,) if isinstance(request.stop, str) else tuple(request.stop or ())
    if len(stops) > MAX_STOP_STRINGS:
        raise InvalidInput(f"There are {len(stops):,} stop strings, and the limit is {MAX_STOP_STRINGS}. Give fewer.")
    if not all(type(x) is str and 0 < len(x) <= MAX_STOP_CHARACTERS for x in stops):
        raise InvalidInput(f"Each stop string must be a text of 1 to {MAX_STOP_CHARACTERS} characters.")
    if request.json_schema is not None and request.grammar is not None:
        raise InvalidInput("Give json_schema or grammar, and not both.")
    if not (isinstance(request.json_schema, Mapping | None) and isinstance(request.grammar, str | None)):
        raise InvalidInput("json_schema must be a JSON object, and grammar a string.")
    if not has_tokenizer and (stops or request.json_schema is not None or request.grammar is not None):
        raise InvalidInput("Stop strings, schemas and grammars need text. Give the engine a tokenizer.")
    if not isinstance(request.cache_salt, str | None):
        raise InvalidInput("cache_salt must be a string.")
    if isinstance(request.documents, str) or not all(isinstance(name, str) for name in request.documents):
        raise InvalidInput("documents must be a list of paths, as strings.")
    logprobs = 0 if request.echo and request.logprobs is None else request.logprobs
    return replace(
        request,
        prompt=prompt,
        max_new_tokens=limit,
        sampling=_checked_sampling(request.sampling, vocabulary),
        n=whole_number("n", request.n, 1, MAX_CHOICES),
        stop=stops,
        documents=tuple(request.documents),
        stop_token_ids=_token_ids("stop_token_ids", request.stop_token_ids, vocabulary).tolist(),
        min_new_tokens=whole_number("min_new_tokens", request.min_new_tokens, 0),
        logprobs=None if logprobs is None else whole_number("logprobs", logprobs, 0, MAX_LOGPROBS),
        boundaries=sorted({whole_number("A boundary", x, 0, len(prompt)) for x in request.boundaries}),
    )


def _checked_sampling(sampling: Sampling, vocabulary: int) -> Sampling:
    if not (isinstance(sampling, Sampling) and isinstance(sampling.logit_bias, Mapping)):
        raise InvalidInput("sampling must be a Sampling, and its logit_bias a mapping from token ids to numbers.")
    biased = _token_ids("logit_bias", list(sampling.logit_bias), vocabulary).tolist()
    biases = [_number("A logit bias", x, -100, 100) for x in sampling.logit_bias.values()]
    penalty = sampling.repetition_penalty
    return Sampling(
        _number("temperature", sampling.temperature, 0, 100),
        whole_number("top_k", sampling.top_k, 0),
        _number("top_p", sampling.top_p, 0, 1),
        _number("min_p", sampling.min_p, 0, 1),
        None if penalty is None else _number("repetition_penalty", penalty, 0.01, 100),
        _number("presence_penalty", sampling.presence_penalty, -2, 2),
        _number("frequency_penalty", sampling.frequency_penalty, -2, 2),
        dict(zip(biased, biases, strict=True)),
        None if sampling.seed is None else whole_number("seed", sampling.seed, -(2**63), 2**64 - 1),
    )


def _number(name: str, value: Any, least: float, most: float) -> float:
    is_number: bool = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most):
        raise InvalidInput(f"{name} must be a number from {least} to {most}, not {value!r:.40}.")
    return float(value)


def _token_ids(name: str, given: Any, vocabulary: int) -> NDArray[np.int64]:
    try:
        ids = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    except ValueError:  # it is ragged
        ids = np.array(None)
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary)):
        raise InvalidInput(f"{name} must be a flat list of token ids, from 0 to {vocabulary - 1:,}.")
    return ids.astype(np.int64)
