"""What the arguments of a generate() say about its prompt."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from kvfold.cache.ragged import Mask
from kvfold.cache.settings import Settings
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.identity import has_hooked_layers
from kvfold.hf.images.media import MediaPrompt
from kvfold.hf.model import check_context, checked_ids, input_device, text_config

_ARGUMENTS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]
_NOT_FOR_THE_MODEL = {*_ARGUMENTS, "tokenizer", "assistant_tokenizer", "logits_to_keep", "trust_remote_code"}
# With one of these, generate() changes the prompt, feeds all of it anyway, or returns something for each of its tokens.
_NEED_THE_WHOLE_PROMPT = (
    *("token_healing", "assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"),
    *("output_hidden_states", "output_attentions"),
)


class Prompts(NamedTuple):
    ids: Tensor
    real: Mask
    media: MediaPrompt | None


def by_name(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in (*zip(_ARGUMENTS, args, strict=False), *kwargs.items()) if x is not None}


def option(model: Any, given: Mapping[str, Any], name: str) -> Any:
    configs = given.get("generation_config"), model.generation_config
    values = given.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def readable_ahead(model: Any, settings: Settings, given: Mapping[str, Any]) -> Prompts | None:
    """The prompts, if all but their last tokens may be read before generate() begins."""
    ids, mask = given.get("inputs", given.get("input_ids")), given.get("attention_mask")
    adapter = getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)
    if getattr(adapter, "is_prompt_learning", False) or any(option(model, given, x) for x in _NEED_THE_WHOLE_PROMPT):
        return None
    if not (isinstance(ids, Tensor) and ids.ndim == 2 and ids.numel()) or has_hooked_layers(model):
        return None
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == ids.shape):
        return None
    rows, width = ids.shape
    real = inferred_mask(model, ids.cpu().numpy(), given) if mask is None else mask.bool().cpu().numpy()
    if not real[:, -1].all() or real.sum(1).min() < 2:
        return None
    if not settings.model.can_continue(width - 1 if real.all() else 0, width):
        return None
    check_context(text_config(model), int(real.sum(1).max()))
    options = vars(GenerationConfig()).keys() | _NOT_FOR_THE_MODEL
    try:
        ids = checked_ids(ids, model).to(input_device(model))
        media = MediaPrompt.checked(model, ids, {name: x for name, x in given.items() if name not in options})
    except (InvalidInput, UnsupportedModel):
        return None
    if media is None or (rows == 1 and real.all()):
        return Prompts(ids, real, media)
    return Prompts(ids, real, None) if media.is_plain_text and "token_type_ids" not in given else None


def inferred_mask(model: Any, ids: NDArray[np.int32], options: Mapping[str, Any]) -> Mask:
    """generate() takes the pad token for padding, unless it also ends a text."""
    configs = options.get("generation_config"), model.generation_config
    pad, end = (
        next((x for x in (options.get(name), *(getattr(c, name, None) for c in configs)) if x is not None), None)
        for name in ("pad_token_id", "eos_token_id")
    )
    is_pad = pad is not None and (end is None or int(pad) not in torch.as_tensor(end))
    mask: Mask = ids != int(pad) if is_pad and pad is not None else np.ones(ids.shape, np.bool_)
    return mask
