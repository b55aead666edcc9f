"""What a sequence remembers of a model's inputs: an id for each token, and the shifts of its positions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kvfold.cache.ragged import Mask
from kvfold.cache.sequence import UNKNOWN
from kvfold.errors import InvalidInput
from kvfold.hf import internals
from kvfold.hf.model import pretrained_modules

GRIDS = ("image_grid_thw", "video_grid_thw")


def placeholder_ids(config: Any, kinds: tuple[str, ...] = ("image", "video", "audio")) -> list[int]:
    names = (f"{kind}_token_{suffix}" for kind in kinds for suffix in ("id", "index"))
    return sorted({value for name in names if isinstance(value := getattr(config, name, None), int)})


def media_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    media = {name: inputs[name] for name in internals.MEDIA_INPUTS if inputs.get(name) is not None}
    return {name: value for name, value in media.items() if not isinstance(value, Mapping) or value}


def content_ids(digest: int, count: int) -> NDArray[np.int32]:
    """For the placeholders of one image, from its digest of 128 bits."""
    first, stride = map(np.uint64, divmod(digest | 1, 2**64))
    return _as_ids(first + np.arange(count, dtype=np.uint64) * stride)


def token_ids(inputs: Mapping[str, Any]) -> NDArray[np.int32]:
    """[rows, tokens]. An embedding gets a negative id from its content."""
    if (embeddings := inputs.get("inputs_embeds")) is not None:
        vectors = embeddings.detach().flatten(0, 1).flatten(1).cpu().contiguous().view(torch.uint8).numpy()
        digests = np.array([xxhash.xxh3_64_intdigest(vector) for vector in vectors], np.uint64)
        return _as_ids(digests).reshape(embeddings.shape[:2])
    ids: NDArray[np.int32] = inputs["input_ids"].cpu().numpy().astype(np.int32)
    return ids


def image_positions(model: Any, starts: list[int], inputs: Mapping[str, Any], real: Mask) -> Tensor:
    """[3, rows, tokens] from `starts` on, for a model that would go by the images of whichever cache it ran last."""
    given = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
    mask = torch.from_numpy(real).to(given.device, torch.long)
    positions = (mask.cumsum(1) - 1).clamp(min=0).expand(3, -1, -1)
    if inputs.get("mm_token_type_ids") is not None and any(inputs.get(name) is not None for name in GRIDS):
        owner: Any = next(filter(internals.has_image_positions, pretrained_modules(model)))
        options = {name: inputs.get(name) for name in (*GRIDS, "mm_token_type_ids")}
        options |= {name: inputs[name] for name in ("second_per_grid_ts",) if name in inputs}
        try:
            positions, _ = owner.get_rope_index(given, attention_mask=mask, **options)
        except (RuntimeError, StopIteration, TypeError, IndexError) as error:
            raise InvalidInput(
                "The prompt's placeholders do not match the sizes of its images. Use the model's own processor, and "
                "pass just the images of these tokens."
            ) from error
    return positions + torch.tensor([[start] for start in starts] or 0, device=given.device)


def new_shifts(length: int, shift: int, positions: NDArray[np.int64]) -> tuple[tuple[int, int], ...]:
    """From the positions [axes, tokens] of what follows so many tokens. Text goes on from the highest so far."""
    lengths = length + 1 + np.arange(positions.shape[1])
    shifts = np.maximum.accumulate(positions[-3:].max(0)) + 1 - lengths
    is_steady = np.diff(shifts, append=shifts[-1:]) == 0
    lengths, shifts = lengths[is_steady], shifts[is_steady]
    is_new = np.diff(shifts, prepend=shift) != 0
    return tuple(zip(lengths[is_new].tolist(), shifts[is_new].tolist(), strict=True))


def _as_ids(digests: NDArray[np.uint64]) -> NDArray[np.int32]:
    return (UNKNOWN - 1 - (digests % np.uint64(2**31 - 2)).astype(np.int64)).astype(np.int32)


def first_invocation(ids: NDArray[np.int32], invocation: list[int]) -> int:
    """Where it first occurs; the length if it does not."""
    if len(ids) < len(invocation):
        return len(ids)
    matches = (np.lib.stride_tricks.sliding_window_view(ids, len(invocation)) == invocation).all(1)
    return int(matches.argmax()) if matches.any() else len(ids)
