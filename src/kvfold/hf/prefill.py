"""Feeds a long prompt in chunks."""

import torch
from torch import Tensor, nn

from kvfold.checks import check_tensor, whole_number
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.cache import Cache
from kvfold.hf.model.context import check_context, rope_switch
from kvfold.hf.model.parts import forget_images, input_device, last_logits_only, outer_model
from kvfold.hf.passes.inputs import checked_ids
from kvfold.hf.passes.mode import Chunk, Mode
from kvfold.progress import progress_bar


@torch.no_grad()
def prefill(
    model: nn.Module,
    input_ids: Tensor,
    cache: Cache,
    *,
    attention_mask: Tensor | None = None,
    chunk_size: int = 512,
    progress: bool = True,
) -> Cache:
    """Adds `input_ids` [batch, tokens] after what `cache` holds, lets the policies finish, and returns it.

    `attention_mask` has the shape of `input_ids` and marks their padding. The progress bar shows only
    on a terminal. If any chunk fails, the cache is as it was before the call.
    """
    if not isinstance(cache, Cache):
        raise InvalidInput(f"prefill needs a kvfold.Cache, not {type(cache).__name__}.")
    outer = outer_model(model)
    cache._check_model(outer)
    input_ids = checked_ids(input_ids, outer).to(input_device(outer))
    mask = _whole_mask(cache, input_ids, attention_mask)
    check_context(cache._config, int(mask.sum(1).max()))
    seen, tokens = cache.get_seq_length(), input_ids.shape[1]
    stops = _chunk_stops(cache, tokens, whole_number("chunk_size", chunk_size, 1))

    if not seen:
        forget_images(outer)
    options = last_logits_only(outer)
    positions = None if mask.all() else (mask.cumsum(1) - 1).clamp(min=0)
    prompt = [row[real.bool()].tolist() for row, real in zip(input_ids, mask[:, seen:], strict=True)]
    with cache._all_or_nothing(), progress_bar(progress) as bar:
        task = bar.add_task("Reading tokens", total=tokens)
        for start, stop in zip([0, *stops], stops, strict=False):
            if positions is not None:
                options["attention_mask"] = mask[:, : seen + stop]
                options["position_ids"] = positions[:, seen + start : seen + stop]
            upcoming = mask[:, seen + stop :].sum(1).cpu().numpy()
            cache._mode = Mode(cache._mode.recording, None, Chunk(start == 0, stop == tokens, upcoming, prompt))
            model(input_ids=input_ids[:, start:stop], cache=cache, use_cache=True, **options)
            if cache.get_seq_length() != seen + stop:
                raise UnsupportedModel(
                    "The model adds tokens to every pass, as prompt tuning does. Use generate() alone."
                )
            bar.update(task, completed=stop)
    return cache


def _whole_mask(cache: Cache, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """[batch, cached and new tokens]"""
    if attention_mask is not None:
        check_tensor("attention_mask", attention_mask, input_ids.shape)
    new = torch.ones_like(input_ids) if attention_mask is None else attention_mask.bool().to(input_ids)
    state = cache._state
    if not state.seen:
        return new
    past = torch.from_numpy(state.mask()).to(new)
    return torch.cat([past.repeat_interleave(state.repeats_for(len(new)), 0), new], 1)


def _chunk_stops(cache: Cache, tokens: int, chunk_size: int) -> list[int]:
    # Long RoPE picks its frequencies by the longest position of a pass, so the first has to reach past it.
    switch = rope_switch(cache._config)
    first = max(chunk_size, switch + 1) if switch is not None and tokens > switch else chunk_size
    return [*range(first, tokens, chunk_size), tokens] if tokens else []
