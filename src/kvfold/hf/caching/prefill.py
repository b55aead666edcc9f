"""Feeds a long prompt in chunks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kvfold.checks import check_tensor, whole_number
from kvfold.errors import InvalidInput, UnsupportedModel, forget_locals
from kvfold.hf.attaching.steps import attachment_of
from kvfold.hf.caching.cache import Cache
from kvfold.hf.caching.padding import mask_of, repeated
from kvfold.hf.caching.tokens import first_invocation
from kvfold.hf.images.media import MediaPrompt
from kvfold.hf.model import check_context, checked_ids, input_device, invocations, last_logits_only, outer_model
from kvfold.progress import progress_bar
from kvfold.runtime.feed import Chunk


def prefill(
    model: nn.Module,
    input_ids: Tensor,
    cache: Cache,
    *,
    attention_mask: Tensor | None = None,
    model_inputs: Mapping[str, Any] | None = None,
    chunk_size: int = 512,
    progress: bool = True,
) -> Cache:
    """Adds `input_ids` [batch, tokens] after what `cache` holds, lets the policies finish, and returns it.

    `attention_mask` has the shape of `input_ids` and marks their padding. `model_inputs` are a processor's outputs
    for the images among these tokens, such as `pixel_values`. The progress bar shows only on a terminal. If any chunk
    fails, the cache is as it was before the call.
    """
    if not isinstance(cache, Cache):
        raise InvalidInput(f"prefill needs a kvfold.Cache, not {type(cache).__name__}.")
    outer = outer_model(model)
    cache.state.check_model(outer)
    input_ids = checked_ids(input_ids, outer).to(input_device(outer))
    if attention_mask is None and isinstance(given := mask_among(model_inputs), Tensor):
        attention_mask = given[..., : input_ids.shape[1]]
    mask, seen = _whole_mask(cache, input_ids, attention_mask), cache.state.rows.columns
    before = repeated(cache.state.rows, len(mask)).sequences if seen else []
    media = MediaPrompt.checked(outer, input_ids, model_inputs, mask[:, seen:].bool().cpu().numpy(), before, seen)
    del before
    return read_prompt(model, input_ids, cache, media, mask, whole_number("chunk_size", chunk_size, 1), progress)


def mask_among(model_inputs: Any) -> Any:
    return model_inputs.get("attention_mask") if isinstance(model_inputs, Mapping) else None


def read_prompt(
    model: nn.Module,
    input_ids: Tensor,
    cache: Cache,
    media: MediaPrompt | None,
    mask: Tensor | None = None,
    chunk_size: int = 512,
    progress: bool = False,
) -> Cache:
    """`prefill`, for checked arguments. The tokens may be any stretch of `media`, and `mask` covers the cache's too."""
    before, drafting, has_gradients = cache.state.rows, cache.state.drafting, torch.is_grad_enabled()
    try:
        torch.set_grad_enabled(False)
        cache.state.media = media
        _feed(
            model, input_ids, cache, _whole_mask(cache, input_ids, None) if mask is None else mask, chunk_size, progress
        )
        torch.set_grad_enabled(has_gradients)
        cache.state.chunks, cache.state.media, cache.state.drafting = None, None, drafting
        return cache
    except BaseException as error:
        cache.state.rows, cache.state.chunks, cache.state.media, cache.state.drafting = before, None, None, drafting
        torch.set_grad_enabled(has_gradients)
        forget_locals(error)
        raise


def _feed(model: nn.Module, input_ids: Tensor, cache: Cache, mask: Tensor, size: int, progress: bool) -> None:
    outer = outer_model(model)
    seen, tokens, longest = cache.get_seq_length(), input_ids.shape[1], int(mask.sum(1).max())
    check_context(attachment_of(outer).config, longest)
    stops = _chunk_stops(cache, tokens, size)
    if len(stops) + bool(seen) > 1:
        _refuse_chunks(outer, cache, input_ids, longest)

    options, counts = last_logits_only(outer), mask[:, seen:].sum(1).tolist()
    cache.state.drafting = cache.state.drafting._replace(most=None)
    with progress_bar(progress) as bar:
        task = bar.add_task("Reading tokens", total=tokens)
        for start, stop in zip([0, *stops], stops, strict=False):
            if not mask.all():
                options["attention_mask"] = mask[:, : seen + stop]
                if not attachment_of(outer).image_positions:
                    options["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, seen + start : seen + stop]
            upcoming = mask[:, seen + stop :].sum(1).tolist()
            cache.state.chunks = [Chunk(start == 0, stop == tokens, *row) for row in zip(upcoming, counts, strict=True)]
            model(input_ids=input_ids[:, start:stop], cache=cache, use_cache=True, **options)
            if cache.get_seq_length() != seen + stop:
                raise UnsupportedModel(
                    "The model adds tokens to every pass, as prompt tuning does. Use generate() alone."
                )
            bar.update(task, completed=stop)
    cache.state.settings.pools.release()


def _whole_mask(cache: Cache, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """[batch, cached and new tokens]"""
    if attention_mask is not None:
        check_tensor("attention_mask", attention_mask, input_ids.shape)
    new = torch.ones_like(input_ids) if attention_mask is None else attention_mask.bool().to(input_ids)
    if not cache.state.rows.columns:
        return new
    return torch.cat([torch.from_numpy(mask_of(repeated(cache.state.rows, len(new)))).to(new), new], 1)


def _chunk_stops(cache: Cache, tokens: int, chunk_size: int) -> list[int]:
    # Long RoPE picks its frequencies by the longest position of a pass, so the first has to reach past it.
    switch = cache.state.settings.model.rope_switch
    first = max(chunk_size, switch + 1) if switch is not None and tokens > switch else chunk_size
    return [*range(first, tokens, chunk_size), tokens] if tokens else []


def _refuse_chunks(model: Any, cache: Cache, input_ids: Tensor, longest: int) -> None:
    """Where a token's keys depend on what follows it in the same pass."""
    base, held = cache.state.settings.model.rope_base, cache.state.rows.sequences
    if base is not None and longest > base:
        raise InvalidInput(
            f"Past {base:,} tokens, this model's dynamic RoPE depends on the length of each pass, so chunks would "
            "change its result. Give the whole prompt to generate(), or shorten it."
        )
    for invocation in invocations(model):
        for row, ids in enumerate(input_ids.cpu().numpy()):
            ids = np.concatenate([held[row * len(held) // len(input_ids)].token_ids, ids]) if held else ids
            if first_invocation(ids, invocation) < len(ids):
                raise InvalidInput(
                    "An activated LoRA applies from the last invocation in each pass, so chunks would change its "
                    "result. Prefill only what comes before the invocation, and leave the rest to generate()."
                )
