"""generate() with a `Cache`. It skips as many tokens of its prompt as the cache has seen, whichever they are, so the
cache first goes back to where the two agree."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.cache.ragged import Mask
from kvfold.cache.sequence import UNKNOWN, Sequence, encode_ids
from kvfold.errors import InvalidInput
from kvfold.formats import BUNDLE_TOKENS
from kvfold.hf import internals
from kvfold.hf.attaching.overrides import Method
from kvfold.hf.attaching.steps import ATTACHMENT, attachment_of, first_values
from kvfold.hf.caching.arguments import by_name, inferred_mask, option, readable_ahead
from kvfold.hf.caching.cache import Cache
from kvfold.hf.caching.forward import find_cache
from kvfold.hf.caching.padding import crop_rows, mask_of, resume_column, select_rows
from kvfold.hf.caching.prefill import read_prompt
from kvfold.hf.caching.tokens import first_invocation, media_of, token_ids
from kvfold.hf.images.media import MediaPrompt
from kvfold.hf.model import invocations, refuse_prefix_tuning
from kvfold.storage.cache_file import Rows

_SAME_VALUE = 0.45  # relative error: int4 stays far below it, and another token's value far above


def generate(model: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    if (cache := find_cache(args, kwargs)) is None:
        automatic = getattr(vars(model).get(ATTACHMENT), "automatic", None)
        return stock(*args, **kwargs) if automatic is None else automatic.generate(model, stock, args, kwargs)
    cache.state.check_model(model)
    refuse_prefix_tuning(getattr(model.prepare_inputs_for_generation, "__self__", None))
    # A checkpoint may be saved with use_cache=False, under which every step would read the whole prompt.
    if (config := kwargs.get("generation_config")) is not None and "use_cache" not in kwargs:
        kwargs["generation_config"] = config = copy.copy(config)
        config.use_cache = True
    else:
        kwargs["use_cache"] = True
    drafting = cache.state.drafting  # assisted decoding announces drafts, and never their end
    try:
        prompt = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        cache.state.undo, cache.state.media = cache.state.rows, media_prompt(model, prompt, kwargs)
        _rewind(model, cache, prompt, kwargs)
        if cache.state.settings.sparse is not None and cache.state.backend.has_sparse:
            _read_in_chunks(model, cache, by_name(args, kwargs))
        given = next(
            (x for x in (kwargs.get("attention_mask"), kwargs.get("inputs_embeds"), prompt) if x is not None), None
        )
        is_stock_loop = isinstance(given, Tensor) and given.ndim > 1 and kwargs.get("custom_generate") is None
        cache.state.prompt_columns = given.shape[1] if is_stock_loop and given is not None else 0
        output = stock(*args, **kwargs)
        cache.state.prompt_columns = 0
        cache.state.rows = cache.state.rows._replace(sequences=[x.with_ids_read() for x in cache.state.rows.sequences])
        cache.state.undo, cache.state.media, cache.state.drafting = None, None, drafting
    except BaseException:
        cache.state.prompt_columns = 0
        cache.state.rows, cache.state.undo, cache.state.media, cache.state.drafting = (
            cache.state.undo or cache.state.rows,
            None,
            None,
            drafting,
        )
        raise
    return output


def media_prompt(model: Any, prompt: Any, options: Mapping[str, Any]) -> MediaPrompt | None:
    """If the call has images, and all of its prompt as token ids."""
    mask = options.get("attention_mask")
    if not (media_of(options) and isinstance(prompt, Tensor) and prompt.ndim == 2):
        return None
    is_whole = options.get("inputs_embeds") is None and (mask is None or getattr(mask, "shape", None) == prompt.shape)
    return MediaPrompt(model, prompt, {name: x for name, x in options.items() if name != "cache"}) if is_whole else None


def keep_cache(model: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    """Phi-3 drops the caller's cache where long RoPE begins, and feeds every token again. Ours starts over."""
    inputs, cache = stock(*args, **kwargs), find_cache(args, kwargs)
    return inputs if cache is None else inputs | {"cache": cache}


def shifted_positions(model: Any, stock: Method, inputs: Tensor, options: dict[str, Any]) -> Tensor:
    """The model would shift them by the images of whichever cache it ran last."""
    cache = find_cache((), options)
    if cache is not None and cache.state.media is not None:
        cache, options = None, options | {"cache": None}
    if cache is None or not cache.state.rows.columns or media_of(options):
        positions: Tensor = stock(inputs, options)
        return positions
    text = internals.text_positions(model, inputs, options)
    shifts = torch.tensor([[sequence.position_shift] for sequence in cache.state.rows.sequences], device=text.device)
    return (text + shifts[torch.arange(len(text)) * len(shifts) // len(text)])[None]


def _rewind(model: Any, cache: Cache, prompt: Any, options: dict[str, Any]) -> None:
    """Leaves in the cache what a cold run of the prompt would also have. Images leave `options` if it holds some."""
    rows, attachment = cache.state.rows, attachment_of(model)
    given = prompt if options.get("inputs_embeds") is None else options["inputs_embeds"]
    mask = options.get("attention_mask")
    if not (rows.columns and isinstance(given, Tensor) and given.ndim > 1 and len(given)):
        return
    if mask is not None and getattr(mask, "shape", None) != given.shape[:2]:
        return  # only the new tokens are given
    ids = token_ids({"input_ids" if given is prompt else "inputs_embeds": given})
    if (media := cache.state.media) is not None:
        ids = media.ids
    elif media_of(options):  # they replace some of the embeddings
        ids[:] = UNKNOWN
    real = inferred_mask(model, ids, options) if mask is None else mask.bool().cpu().numpy()
    if len(ids) != len(rows.sequences):
        rows = select_rows(rows, [row * len(rows.sequences) // len(ids) for row in range(len(ids))])
    if given is prompt and ids.shape[1] >= rows.columns:
        known = (
            _identified(model, x, row[: rows.columns][held])
            for x, row, held in zip(rows.sequences, ids, mask_of(rows), strict=True)
        )
        rows = rows._replace(sequences=list(known))

    is_placeholder = np.isin(ids, attachment.placeholders) & real  # of an image that the caller does not pass again
    columns = resume_column(rows, _shared_columns(model, rows, ids, real, is_placeholder))
    if media is not None:
        first = int(np.append((ids < 0).any(0), True).argmax())
        if not media.can_be_cut or options.get("assistant_model") is not None:  # an assistant needs them too
            columns = resume_column(rows, min(columns, first))
        elif columns > first:  # each pass is then given the images that it needs
            for name in media_of(options):
                del options[name]
    elif _drops_images(rows, columns, is_placeholder):
        raise InvalidInput("The cache has to read this prompt's images again. Pass them with it, as in a cold run.")
    cache.state.rows = rows if columns == rows.columns else crop_rows(rows, columns)


def _read_in_chunks(model: Any, cache: Cache, given: dict[str, Any]) -> None:
    """All of a long prompt but its last token. The tokens of one pass would attend to all of each other."""
    seen, undo, media = cache.state.rows.columns, cache.state.undo, cache.state.media
    given = {name: x for name, x in given.items() if x is not cache}
    if media or invocations(model) or option(model, given, "prefill_chunk_size"):
        return
    if (prompts := readable_ahead(model, cache.state.settings, given)) and prompts.ids.shape[1] - seen > BUNDLE_TOKENS:
        mask = torch.from_numpy(prompts.real[:, :-1]).to(prompts.ids)
        try:
            read_prompt(model, prompts.ids[:, seen:-1], cache, None, mask)
        finally:
            cache.state.undo = undo


def _shared_columns(model: Any, rows: Rows, ids: NDArray[np.int32], real: Mask, is_placeholder: Mask) -> int:
    held, width, settings = mask_of(rows), min(rows.columns, ids.shape[1]), rows.sequences[0].settings
    cached, held = _cached_rows(rows)[:, :width], held[:, :width]
    same = ((cached == ids[:, :width]) & (cached != UNKNOWN)) | ((cached < UNKNOWN) & is_placeholder[:, :width])
    agrees = ((held == real[:, :width]) & (same | ~held)).all(0)
    shared = width if agrees.all() else int(agrees.argmin())
    longest, reach = int(real.sum(1).max()), max(sequence.reach for sequence in rows.sequences)
    is_next_step = shared == rows.columns == ids.shape[1] - 1 and settings.model.rope_base and reach == longest - 1
    if not (is_next_step or settings.model.can_continue(reach, longest)):
        return 0
    if shared == rows.columns == ids.shape[1]:
        return 0  # so that a prompt which is repeated gives the same logits, bit for bit
    for invocation in invocations(model):
        shared = min(shared, *(first_invocation(x, invocation) for x in (*ids, *_cached_rows(rows))))
    return min(shared, ids.shape[1] - 1)


def _cached_rows(rows: Rows) -> NDArray[np.int32]:
    cached = np.zeros((len(rows.sequences), rows.columns), np.int32)
    cached[mask_of(rows)] = np.concatenate([sequence.token_ids for sequence in rows.sequences])
    return cached


def _drops_images(rows: Rows, columns: int, is_placeholder: Mask) -> bool:
    width = min(rows.columns, is_placeholder.shape[1])
    return bool((is_placeholder[:, columns:width] & (_cached_rows(rows)[:, columns:width] < 0)).any())


def _identified(model: Any, sequence: Sequence, ids: NDArray[np.int32]) -> Sequence:
    """A file of version 1 has no ids. They are the prompt's if that gives the values which its first layer holds."""
    unknown = sequence.token_ids == UNKNOWN
    if not unknown.any() or (ids < 0).any() or not sequence.histories or (sequence.token_ids != ids)[~unknown].any():
        return sequence
    layer, values = first_values(model, ids)
    history, projections = sequence.history(layer), sequence.settings.projections
    assert history is not None
    values = values.float().cpu() if projections is None else values.float().cpu() @ projections[layer].value_down
    positions = torch.from_numpy(history.dense_positions()).long()
    expected = values.take_along_dim(positions.clamp(min=0)[..., None], 1)
    error = (history.decode()[1].cpu()[:, -positions.shape[1] :] - expected).norm(dim=-1)
    is_same = (error <= _SAME_VALUE * expected.norm(dim=-1)) | (positions < 0)
    return sequence._replace(ids=encode_ids(ids)) if is_same.all() else sequence
