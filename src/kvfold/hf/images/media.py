"""A prompt with images: ids that stand for their content, and the model's inputs for any stretch of it.

A placeholder is a token whose embedding the model replaces with a feature of an image. In a sequence it has a
negative id that comes from that image alone, so prompts share a prefix exactly as far as they share their images.
Video and audio are treated alike.
"""

import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kvfold.cache.ragged import Mask
from kvfold.cache.sequence import TOKEN_BYTES, UNKNOWN, Sequence
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf import internals
from kvfold.hf.caching.tokens import GRIDS, content_ids, image_positions, media_of, new_shifts, placeholder_ids
from kvfold.hf.identity import describe_wrapper
from kvfold.hf.model import checked_ids, input_device, outer_model, pretrained_modules
from kvfold.runtime.feed import Feed
from kvfold.storage.container import bytes_of

FEATURES = "mm_encoder_outputs"
_PER_TOKEN = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_DESCRIPTIONS = (*GRIDS, "second_per_grid_ts")


class _Piece(NamedTuple):
    """What the encoder can take alone: one image or tile where the layout is known, and else all of one kind."""

    kind: str
    inputs: dict[str, Any]
    content: Any  # the same, without any padding that its neighbours caused
    places: NDArray[np.intp]  # of its placeholders, among those of all rows laid end to end


class MediaPrompt:
    """`input_ids` [rows, tokens] and a processor's other outputs. An image is encoded only when a pass needs it.

    To run one through `Model.run`, make it with `checked`, match prefixes against `ids[0]`, cut feeds from
    `ids[0]` at any points, and pass each through `complete`. One thread uses it at a time.
    """

    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        inputs: Mapping[str, Any],
        real: Mask | None = None,
        before: list[Sequence] | None = None,
        start: int = 0,
    ) -> None:
        """It follows the sequences `before`, which take `start` columns. `real` is False at its padding."""
        self._model, self.start = outer_model(model), start
        self._offsets = [x.length + x.position_shift for x in before or ()]  # not the sequences, which hold pages
        self._input_ids, self._inputs = input_ids, dict(inputs)
        self._real = np.ones(input_ids.shape, np.bool_) if real is None else real
        self._features: dict[int, Any] = {}
        self._tokens = input_ids.cpu().numpy()
        self.ids: NDArray[np.int32] = self._tokens.astype(np.int32)
        self._pieces = _pieces(self._model, self._tokens, inputs) if media_of(inputs) else []
        self.can_be_cut = all(piece.kind for piece in self._pieces)
        salt = [describe_wrapper(self._model), inputs.get("mm_token_type_ids") is None] if self._pieces else []
        for piece in self._pieces:
            count = len(piece.places)
            self.ids.flat[piece.places] = content_ids(_digest([salt, count, piece.content]), count)
        if self._pieces and not placeholder_ids(self._model.config):  # then any token may have seen them
            self.ids[:] = UNKNOWN

    @classmethod
    def checked(
        cls,
        model: Any,
        input_ids: Tensor,
        model_inputs: Mapping[str, Any] | None,
        real: Mask | None = None,
        before: list[Sequence] | None = None,
        start: int = 0,
    ) -> "MediaPrompt | None":
        """Refuses placeholders with no image, and inputs that cannot be read in chunks. Plain text gives None."""
        outer, inputs = outer_model(model), {} if model_inputs is None else model_inputs
        if not isinstance(inputs, Mapping):
            raise InvalidInput(f"model_inputs takes a dict such as a processor returns, not {type(inputs).__name__}.")
        inputs = {k: x for k, x in inputs.items() if x is not None and k not in ("input_ids", "attention_mask")}
        if not (placeholders := placeholder_ids(outer.config)):
            if inputs:
                raise InvalidInput(f"{type(outer).__name__} reads no images, so it takes no {min(inputs)} here.")
            return None
        input_ids = checked_ids(input_ids, outer)
        known = {*_PER_TOKEN, *_DESCRIPTIONS, *internals.MEDIA_INPUTS}
        if unknown := inputs.keys() - known.union(*(_encoder_names(outer, kind) for kind in ("image", "video"))):
            raise InvalidInput(f"model_inputs takes what a processor gives for images, and not {min(unknown)}.")
        for name in inputs.keys() & _PER_TOKEN:
            shape = list(getattr(inputs[name], "shape", ()))
            if len(shape) != 2 or shape[0] != len(input_ids) or shape[1] < input_ids.shape[1]:
                raise InvalidInput(f"{name} needs a tensor with a value for each of input_ids {list(input_ids.shape)}.")
            inputs[name] = inputs[name][:, : input_ids.shape[1]]
        prompt = cls(outer, input_ids, inputs, real, before, start)
        if not prompt.can_be_cut:
            raise UnsupportedModel(
                f"{type(outer).__name__} cannot read {', '.join(media_of(inputs))} in chunks, or they do not match the "
                "prompt's placeholders. Give them to generate() with the whole prompt."
            )
        if (np.isin(prompt.ids, placeholders) & prompt._real).any():
            raise InvalidInput(
                "The prompt has placeholders for images or video that were not given. Pass the processor's "
                "pixel_values and its other outputs as model_inputs."
            )
        if prompt._pieces and prompt._has_positions and "mm_token_type_ids" not in inputs:
            raise InvalidInput("This model places images by mm_token_type_ids. Put the processor's in model_inputs.")
        return prompt if inputs else None

    @property
    def stop(self) -> int:
        return self.start + int(self.ids.shape[1])

    @property
    def is_plain_text(self) -> bool:
        """Some processors mark the kind of every token, even where there is no image."""
        return not (self._pieces or any(self._inputs[name].any() for name in self._inputs.keys() & _PER_TOKEN))

    def complete(self, feed: Feed) -> Feed:
        """The feed, ready for `Model.run`. Its sequence and ids begin as the first row does, and may go on past it."""
        start = feed.sequence.length
        if start >= self.stop:
            return feed
        stop, sequence = start + len(feed.ids) // TOKEN_BYTES, self.placed(feed.sequence)
        shifts = tuple(shift for shift in self._shifts if start < shift[0] <= stop)
        return feed._replace(sequence=sequence, shifts=shifts, media=self)

    def placed(self, prefix: Sequence) -> Sequence:
        """With the shifts of its positions, which stored pages do not record."""
        return prefix._replace(shifts=tuple(shift for shift in self._shifts if shift[0] <= prefix.length))

    def label(self, ids: NDArray[np.int32], column: int) -> None:
        """Gives the placeholders of a pass, whose rows may be repeated for beams, the ids of their content."""
        own = np.repeat(self.ids[:, column - self.start :][:, : ids.shape[1]], len(ids) // len(self.ids), 0)
        np.copyto(ids[:, : own.shape[1]], own, where=own < 0)

    def pass_inputs(self, column: int, tokens: int, rows: int, given: Mapping[str, Any]) -> dict[str, Any]:
        """What a pass from that column needs besides what it is `given`."""
        first, device, repeats = column - self.start, input_device(self._model), rows // len(self.ids)
        inputs: dict[str, Any] = {}
        for name in self._inputs.keys() & _PER_TOKEN:
            if given.get(name) is None:
                part = self._inputs[name][:, first : first + tokens].to(device).repeat_interleave(repeats, 0)
                inputs[name] = torch.nn.functional.pad(part, (0, tokens - part.shape[1]))
        if self._has_positions and given.get("position_ids") is None:
            part = self._positions[:, :, first : first + tokens]
            later = self._positions.amax((0, 2))[:, None] + torch.arange(1, tokens - part.shape[2] + 1)
            inputs["position_ids"] = (
                torch.cat([part, later.expand(3, -1, -1)], 2).repeat_interleave(repeats, 1).to(device)
            )
        if self.can_be_cut and not media_of(given) and (features := self._encoded(first, tokens, repeats)):
            inputs[FEATURES] = features
        return inputs

    @cached_property
    def _has_positions(self) -> bool:
        return any(map(internals.has_image_positions, pretrained_modules(self._model)))

    @cached_property
    def _positions(self) -> Tensor:
        inputs = self._inputs | {"input_ids": self._input_ids}
        on_host = {
            name: x.cpu() if isinstance(x, Tensor) else x for name, x in inputs.items() if name not in media_of(inputs)
        }
        return image_positions(self._model, self._offsets, on_host, self._real)

    @cached_property
    def _shifts(self) -> tuple[tuple[int, int], ...]:
        return new_shifts(0, 0, self._positions[:, 0].numpy()) if self._has_positions else ()

    def _encoded(self, first: int, tokens: int, repeats: int) -> dict[str, Any]:
        """The features of the placeholders in those columns. The last image's are kept for the next pass."""
        parts: dict[str, list[Any]] = {}
        features, width = {}, self.ids.shape[1]
        for row in np.repeat(np.arange(len(self.ids)), repeats):
            span = row * width + first, row * width + min(first + tokens, width)
            for index, piece in enumerate(self._pieces):
                begin, end = np.searchsorted(piece.places, span).tolist()
                if begin < end:
                    if index not in features:
                        features[index] = self._features.get(index) or self._encode(piece)
                    parts.setdefault(piece.kind, []).append(internals.some_features(features[index], begin, end))
        self._features = {k: x for k, x in features.items() if (self._pieces[k].places % width >= first + tokens).any()}
        return {kind: internals.joined_features(some) for kind, some in parts.items()}

    @torch.no_grad()
    def _encode(self, piece: _Piece) -> Any:
        device = input_device(self._model)
        inputs = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in piece.inputs.items()}
        output = _encoder(self._model, piece.kind)(**inputs, return_dict=True)
        if (count := internals.count_features(output)) != len(piece.places):
            raise InvalidInput(
                f"The prompt has {len(piece.places):,} placeholders where its {piece.kind} gives {count:,} features. "
                "Use the model's own processor, and pass just the images of these tokens."
            )
        return output


def add_media(inputs: dict[str, Any], feeds: list[Feed], firsts: list[int]) -> None:
    """Completes the inputs of a pass that has the feeds end to end in one row."""
    parts: dict[str, list[Any]] = {}
    for feed, first, end in zip(feeds, firsts, firsts[1:], strict=False):
        if (prompt := feed.media) is None:
            continue
        start, ids = feed.sequence.length, inputs["input_ids"]
        own = torch.from_numpy(prompt._tokens[0, start : start + end - first])
        ids[0, first : first + len(own)] = own.to(ids)
        for name, value in prompt.pass_inputs(start, end - first, 1, {}).items():
            if name == FEATURES:
                for kind, features in value.items():
                    parts.setdefault(kind, []).append(features)
                continue
            if name == "position_ids" and inputs[name].ndim == 2:
                inputs[name] = inputs[name].repeat(3, 1, 1)
            inputs.setdefault(name, torch.zeros_like(ids))[..., first:end] = value
    if parts:
        inputs[FEATURES] = {kind: internals.joined_features(some) for kind, some in parts.items()}


def _encoder(model: Any, kind: str) -> Any:
    takes_features = FEATURES in inspect.signature(model.forward).parameters
    return getattr(model.base_model, f"get_{kind}_features", None) if takes_features else None


def _encoder_names(model: Any, kind: str) -> set[str]:
    return set(inspect.signature(encoder).parameters) - {"kwargs"} if (encoder := _encoder(model, kind)) else set()


def _pieces(model: Any, ids: NDArray[np.integer], inputs: Mapping[str, Any]) -> list[_Piece]:
    """Media that the model has to be given whole make one piece, which has no kind."""
    pieces, media, everything = list[_Piece](), media_of(inputs), placeholder_ids(model.config)
    left = set(media)
    for kind in ("image", "video"):
        own = {name: inputs[name] for name in sorted(_encoder_names(model, kind)) if inputs.get(name) is not None}
        places = np.flatnonzero(np.isin(ids, placeholder_ids(model.config, (kind,))))
        if any(name.startswith("pixel_values") for name in own) and len(places):
            left -= own.keys()
            parts = list(_images(own)) if kind == "image" else []
            total = sum(share for *_, share in parts)
            if not total or any(share * len(places) % total for *_, share in parts):
                parts, total = [(own, [own, inputs.get("second_per_grid_ts")], 1)], 1
            ends = np.cumsum([share * len(places) // total for *_, share in parts])
            pieces += [_Piece(kind, *x[:2], at) for x, at in zip(parts, np.split(places, ends[:-1]), strict=True)]
    if left:
        content = [media, [inputs.get(name) for name in _DESCRIPTIONS]]
        return [_Piece("", {}, content, np.flatnonzero(np.isin(ids, everything)))]
    return pieces


def _images(inputs: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Any, int]]:
    """For each: the encoder's inputs, its content, and its share of the placeholders. Unknown layouts give none."""
    pixels, others = inputs.get("pixel_values"), inputs.keys() - {"pixel_values"}
    if not isinstance(pixels, Tensor) or not all(isinstance(x, Tensor) and x.ndim for x in inputs.values()):
        return
    if others == {"image_grid_thw"}:  # Qwen: the patches of all images, end to end
        grids = inputs["image_grid_thw"].reshape(-1, 3)
        if sum(counts := grids.prod(1).tolist()) == len(pixels):
            for patches, grid in zip(pixels.split(counts), grids, strict=True):
                yield (own := {"pixel_values": patches, "image_grid_thw": grid[None]}), own, len(patches)
    elif pixels.ndim == 5 and others <= {"pixel_attention_mask"}:  # Idefics: tiles, and all-zero ones as padding
        for row, tile in pixels.flatten(2).any(2).nonzero().tolist():
            yield (own := {name: x[row : row + 1, tile : tile + 1] for name, x in inputs.items()}), own, 1
    elif pixels.ndim == 4 and not others:  # LLaVA: images of one size
        yield from (({"pixel_values": x}, x, 1) for x in pixels.split(1))
    elif pixels.ndim == 4 and others == {"image_sizes"} and inputs["image_sizes"].shape == (len(pixels), 2):
        for x, size in zip(pixels.split(1), inputs["image_sizes"].split(1), strict=True):  # Mistral: padded images
            height, width = size[0].tolist()
            yield {"pixel_values": x, "image_sizes": size}, x[..., :height, :width], height * width


def _digest(content: Any) -> int:
    digest = xxhash.xxh3_128()

    def add(value: Any) -> None:
        if isinstance(value, Tensor):
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(bytes_of(value) if value.numel() else b"")
        elif isinstance(value, Mapping | list | tuple):
            for part in value.values() if isinstance(value, Mapping) else value:
                add(part)
        else:
            digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())

    add(content)
    return digest.intdigest()
