"""Checks that a forward pass continues what its cache holds, and finds its real tokens."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.ragged import Mask
from kvfold.checks import check_tensor
from kvfold.errors import InvalidInput
from kvfold.hf.digest import digest_of
from kvfold.hf.model.context import check_context, rope_switch
from kvfold.hf.state import State

_HOW_TO_CONTINUE = (
    "Pass the cached tokens followed by at least one new one, or crop() or reset() the cache to a shared prefix."
)


class Inputs(NamedTuple):
    state: State  # what the pass continues: perhaps rewound, or with its rows repeated
    tokens: int
    real: Mask | None  # [rows, tokens]; None if there is no padding
    ids: Tensor | None


def read_inputs(state: State, arguments: Mapping[str, Any]) -> Inputs:
    given = next((x for name in ("input_ids", "inputs_embeds") if (x := arguments.get(name)) is not None), None)
    if not isinstance(given, Tensor) or given.ndim < 2:
        raise InvalidInput("A kvfold cache needs input_ids [batch, tokens], or inputs_embeds.")
    rows, tokens = given.shape[:2]
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if rows == 0 or tokens == 0 or (positions is not None and positions.shape[-1] != tokens):
        raise InvalidInput(f"The input has no new tokens, or positions that do not match them. {_HOW_TO_CONTINUE}")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == rows):
        raise InvalidInput(
            "A kvfold cache takes only a padding mask, [batch, tokens]. For any other mask, use a stock cache."
        )

    if state.seen and _starts_over(state, tokens, mask, positions):
        state = state.cleared()
    if not state.seen:
        state = state._replace(rows=rows)
    elif rows != state.rows:
        state = state.select_rows(np.arange(state.rows).repeat(state.repeats_for(rows)))
    real = None if mask is None else _real_tokens(state, tokens, mask)
    return Inputs(state, tokens, real, arguments.get("input_ids"))


def check_length(config: Any, inputs: Inputs, is_prompt: bool) -> None:
    """A decoding step past the context is left to transformers, which warns."""
    state, tokens, real, _ = inputs
    if is_prompt:
        check_context(config, int((state.real_tokens() + (tokens if real is None else real.sum(1))).max()))
    switch = rope_switch(config)
    if switch is not None and 0 < state.seen <= switch < state.seen + tokens:
        raise InvalidInput(
            f"This model changes its RoPE frequencies after {switch:,} tokens, which outdates the cached keys. "
            f"Reset the cache and feed more than {switch:,} tokens in the first pass."
        )


def warn_of_other_tokens(state: State, prompt: Any, mask: Any) -> None:
    """generate() skips as many tokens of its prompt as the cache has seen, whichever they are."""
    if state.digest is None or not isinstance(prompt, Tensor) or prompt.ndim != 2 or prompt.shape[1] <= state.seen:
        return
    has_only_new_tokens = isinstance(mask, Tensor) and mask.shape != prompt.shape
    if has_only_new_tokens or not len(prompt) or len(prompt) % state.rows:
        return
    rows = np.arange(state.rows).repeat(state.repeats_for(len(prompt)))
    if not torch.equal(digest_of(prompt[:, : state.seen].long(), state.mask()[rows]).cpu(), state.digest.cpu()[rows]):
        warnings.warn(
            f"The prompt does not begin with the {state.seen:,} tokens in the cache, so the model reads the cached "
            f"ones in their place. {_HOW_TO_CONTINUE}",
            stacklevel=4,
        )


def _starts_over(state: State, tokens: int, mask: Tensor | None, positions: Tensor | None) -> bool:
    """generate() feeds the whole prompt again if all of it is cached, and always when it is assisted."""
    if positions is None:
        return False
    first_positions = positions.reshape(-1, tokens)[:, 0]
    if mask is not None:
        return mask.shape[1] == tokens and not first_positions.any()
    first = int(first_positions.max())
    # Three axes are multimodal positions, which may lag behind the count of tokens.
    if positions.ndim == 2 and 0 < first < state.seen and first < state.real_tokens().max():
        raise InvalidInput(
            f"The input starts at position {first:,}, but the cache holds {state.seen:,} tokens. {_HOW_TO_CONTINUE}"
        )
    return first == 0


def _real_tokens(state: State, tokens: int, attention_mask: Tensor) -> Mask | None:
    if attention_mask.shape[1] != state.seen + tokens:
        raise InvalidInput(
            f"The attention mask has {attention_mask.shape[1]:,} columns, but there are {state.seen:,} cached "
            f"tokens and {tokens:,} new ones. {_HOW_TO_CONTINUE}"
        )
    mask: Mask = attention_mask.detach().bool().cpu().numpy()
    if not np.array_equal(mask[:, : state.seen], state.mask()):
        raise InvalidInput(
            "The attention mask differs from the one that the cached tokens were read with. "
            "Keep its earlier columns as they were, or reset() the cache."
        )
    real = mask[:, state.seen :]
    return None if real.all() else real


def checked_ids(input_ids: Tensor, model: Any) -> Tensor:
    if isinstance(input_ids, Tensor) and input_ids.ndim == 1:
        input_ids = input_ids[None]
    check_tensor("input_ids", input_ids, ["batch", "tokens"])
    if input_ids.dtype not in (torch.int32, torch.int64) or not len(input_ids):
        raise InvalidInput(
            f"input_ids must be at least one row of integers, not {len(input_ids)} of {input_ids.dtype}."
        )
    size = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if size and ((input_ids < 0) | (input_ids >= size)).any():
        raise InvalidInput(f"input_ids has an id outside the model's {size:,} tokens. Use the model's own tokenizer.")
    return input_ids
