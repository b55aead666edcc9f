"""What a sequence remembers of a model's inputs: an id for each token, and the shifts of its positions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kvfold.cache.ragged import Mask
from kvfold.cache.sequence import UNKNOWN, Sequence
from kvfold.hf import internals
from kvfold.hf.model import pretrained_modules
from kvfold.hf.steps import Attachment
from kvfold.storage.container import bytes_of

_GRIDS = ("image_grid_thw", "video_grid_thw")


def placeholder_ids(config: Any) -> list[int]:
    names = (f"{kind}_token_{suffix}" for kind in ("image", "video", "audio") for suffix in ("id", "index"))
    return sorted({value for name in names if isinstance(value := getattr(config, name, None), int)})


def media_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    media = {name: inputs[name] for name in internals.MEDIA_INPUTS if inputs.get(name) is not None}
    return {name: value for name, value in media.items() if not isinstance(value, Mapping) or value}


def media_id(inputs: Mapping[str, Any]) -> int | None:
    """Stands for the content of all the images, video and audio among a model's inputs."""
    if not (media := media_of(inputs)):
        return None
    digest = xxhash.xxh3_64()

    def add(value: Any) -> None:
        if isinstance(value, Tensor):
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(bytes_of(value) if value.numel() else b"")
        elif isinstance(value, Mapping | list | tuple):
            for part in value.values() if isinstance(value, Mapping) else value:
                add(part)
        else:
            digest.update(repr(value).encode())

    add([media, [inputs.get(name) for name in _GRIDS]])
    return digest.intdigest()


def token_ids(attachment: Attachment, inputs: Mapping[str, Any], media: int | None) -> NDArray[np.int32]:
    """[rows, tokens]. An embedding, or a placeholder of some `media`, gets a negative id from its content."""
    if (embeddings := inputs.get("inputs_embeds")) is not None:
        vectors = embeddings.detach().flatten(0, 1).flatten(1).cpu().contiguous().view(torch.uint8).numpy()
        digests = np.array([xxhash.xxh3_64_intdigest(vector) for vector in vectors], np.uint64)
        return _as_ids(digests).reshape(embeddings.shape[:2])
    ids: NDArray[np.int32] = inputs["input_ids"].cpu().numpy().astype(np.int32)
    if media is not None:
        is_media = np.isin(ids, attachment.placeholders)
        # Alternate tokens carry the two halves of the digest.
        ids[is_media] = _as_ids(np.uint64(media) >> (is_media.cumsum(1)[is_media] % 2 * 32).astype(np.uint64))
        if not attachment.placeholders:  # then any token may have seen them
            ids[:] = UNKNOWN
    return ids


def image_positions(model: Any, sequences: list[Sequence], inputs: Mapping[str, Any], real: Mask) -> Tensor:
    """[3, rows, tokens], for a model that would go by the images of whichever cache it ran last."""
    given = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
    mask = torch.from_numpy(real).to(given.device, torch.long)
    positions = (mask.cumsum(1) - 1).clamp(min=0).expand(3, -1, -1)
    if inputs.get("mm_token_type_ids") is not None and any(inputs.get(name) is not None for name in _GRIDS):
        owner: Any = next(filter(internals.has_image_positions, pretrained_modules(model)))
        options = {name: inputs.get(name) for name in (*_GRIDS, "mm_token_type_ids")}
        positions, _ = owner.get_rope_index(given, attention_mask=mask, **options)
    return positions + torch.tensor([[x.length + x.position_shift] for x in sequences], device=given.device)


def new_shifts(sequence: Sequence, positions: NDArray[np.int64]) -> tuple[tuple[int, int], ...]:
    """From the positions [axes, tokens] of the sequence's next tokens. Text goes on from the highest so far."""
    lengths = sequence.length + 1 + np.arange(positions.shape[1])
    shifts = np.maximum.accumulate(positions[-3:].max(0)) + 1 - lengths
    is_steady = np.diff(shifts, append=shifts[-1:]) == 0
    lengths, shifts = lengths[is_steady], shifts[is_steady]
    is_new = np.diff(shifts, prepend=sequence.position_shift) != 0
    return tuple(zip(lengths[is_new].tolist(), shifts[is_new].tolist(), strict=True))


def _as_ids(digests: NDArray[np.uint64]) -> NDArray[np.int32]:
    return (UNKNOWN - 1 - (digests % np.uint64(2**31 - 2)).astype(np.int64)).astype(np.int32)


def first_invocation(ids: NDArray[np.int32], invocation: list[int]) -> int:
    """Where it first occurs; the length if it does not."""
    if len(ids) < len(invocation):
        return len(ids)
    matches = (np.lib.stride_tricks.sliding_window_view(ids, len(invocation)) == invocation).all(1)
    return int(matches.argmax()) if matches.any() else len(ids)
