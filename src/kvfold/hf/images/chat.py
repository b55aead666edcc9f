"""Turns a chat with images into a model's inputs."""

import copy
import io
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf import internals
from kvfold.text.tokens import TooLong, encode_chat

MOST_IMAGES = 32
MOST_PIXELS = 100_000_000  # of all the images of one chat together
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

_tokenizers: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def encode_image_chat(
    processor: Any,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Any] | None = None,
    *,
    context: int | None = None,
    **options: Any,
) -> tuple[list[int], dict[str, Any]]:
    """The token ids, and the `model_inputs` for `prefill`, a store, `MediaPrompt.checked` or `generate(**...)`.

    An image is a part `{"type": "image", "image": X}` of a message's content, where X is a PIL image or the bytes of
    a file. Nothing is fetched or opened by name. `MOST_IMAGES`, `MOST_PIXELS` and `context` are checked before any
    image is decoded. Users' text stays text, and `options` are those of `encode_chat`. No weights are needed.
    """
    chat, sources = _without_images(messages)
    if len(sources) > MOST_IMAGES:
        raise InvalidInput(f"The chat has {len(sources):,} images, and the limit is {MOST_IMAGES}. Send fewer.")
    if sources and not (getattr(processor, "image_token", None) and getattr(processor, "image_processor", None)):
        raise UnsupportedModel("This model does not read images. Leave them out, or use a vision model.")
    images = [_opened(source, number) for number, source in enumerate(sources, 1)]
    if (pixels := sum(image.width * image.height for image in images)) > MOST_PIXELS:
        raise InvalidInput(f"The images have {pixels:,} pixels, and the limit is {MOST_PIXELS:,}. Scale them down.")
    tokenizer = _chat_tokenizer(processor)
    ids = encode_chat(tokenizer, chat, tools, context=context, **options)
    if not images:
        return ids, {}
    mark = tokenizer.convert_tokens_to_ids(str(processor.image_token))
    if ids.count(mark) != len(images):
        raise InvalidInput("The model's chat template leaves some images out. Put them in the user's messages.")
    if context is not None and (count := internals.image_tokens(processor, images)) > context:
        message = f"The images take {count:,} tokens, and the model's context is {context:,}. Send fewer."
        raise TooLong(message, count, context)
    return _expanded(processor, ids, mark, [_decoded(image, number) for number, image in enumerate(images, 1)])


def image_faults(processor: Any, sources: Sequence[Any]) -> list[str | None]:
    """Why each of a chat's images cannot be read, or None. One that would pass a limit is not decoded."""
    faults: list[str | None] = []
    count = pixels = 0
    for number, source in enumerate(sources, 1):
        try:
            if count == MOST_IMAGES:
                raise InvalidInput(f"The chat already has {MOST_IMAGES} images, which is the limit.")
            image = _opened(source, number)
            if (total := pixels + image.width * image.height) > MOST_PIXELS:
                raise InvalidInput(f"With it, the chat's images would pass the limit of {MOST_PIXELS:,} pixels.")
            count, pixels = count + 1, total
            _processed(processor, [_decoded(image, number)])
            faults.append(None)
        except InvalidInput as error:
            faults.append(str(error))
    return faults


def _without_images(messages: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], list[Any]]:
    """The templates of vision models expect every message's content as a list of parts."""
    chat, sources = [dict(message) for message in messages], []
    for message in chat:
        if isinstance(content := message.get("content"), str):
            message["content"] = [{"type": "text", "text": content}]
        elif isinstance(content, list | tuple):
            message["content"] = parts = []
            for part in content:
                kind = part.get("type") if isinstance(part, Mapping) else None
                if kind == "image":
                    sources.append(part.get("image"))
                    parts.append({"type": "image"})
                elif kind == "text" and isinstance(part.get("text"), str):
                    parts.append({"type": "text", "text": part["text"]})
                else:
                    raise InvalidInput(f"A message's parts are text and images, not {kind or part!r:.80}.")
    return chat, sources


def _chat_tokenizer(processor: Any) -> Any:
    """A processor may have a template that its tokenizer lacks."""
    tokenizer, template = getattr(processor, "tokenizer", processor), processor.chat_template
    if not template or template == tokenizer.chat_template:
        return tokenizer
    if (twin := _tokenizers.get(processor)) is None:
        twin = copy.copy(tokenizer)
    twin.chat_template, _tokenizers[processor] = template, twin
    return twin


def _opened(source: Any, number: int) -> Any:
    """Only its header is read."""
    from PIL import Image  # a processor of images cannot be loaded without it

    if isinstance(source, Image.Image):
        return source
    if not isinstance(source, bytes | bytearray):
        raise InvalidInput(f"Image {number} is a {type(source).__name__}. Give a PIL image, or the bytes of a file.")
    try:
        return Image.open(io.BytesIO(source), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise InvalidInput(f"Image {number} has more than {MOST_PIXELS:,} pixels. Scale it down.") from error
    except Exception as error:  # each format's reader raises its own
        raise InvalidInput(f"Image {number} is damaged, or is none of {', '.join(FORMATS)}.") from error


def _decoded(image: Any, number: int) -> Any:
    """As a viewer shows it: upright, and on white."""
    from PIL import Image, ImageOps

    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # converting would clip it at 255
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:
        raise InvalidInput(f"Image {number} is damaged: {str(error).rstrip('.')}.") from error


def _processed(processor: Any, images: list[Any]) -> dict[str, Any]:
    """The processor sees no user's text: only the images' marks, each followed by the end token."""
    try:
        text = f"{processor.image_token}{processor.tokenizer.eos_token}" * len(images)
        return dict(processor(images=[images], text=[text], add_special_tokens=False, return_tensors="pt"))
    except Exception as error:
        raise InvalidInput(f"The model's processor refuses the images: {str(error).rstrip('.')}.") from error


def _expanded(processor: Any, ids: list[int], mark: int, images: list[Any]) -> tuple[list[int], dict[str, Any]]:
    tokenizer, inputs = processor.tokenizer, _processed(processor, images)
    made = inputs.pop("input_ids")[0]
    inputs.pop("attention_mask", None)
    ends = (made == tokenizer.eos_token_id).nonzero()[:, 0].tolist()
    if len(ends) != len(images):
        raise UnsupportedModel(f"{type(processor).__name__} writes more than placeholders for an image.")
    spans = map(range, [0, *(end + 1 for end in ends)], ends)
    # For each token of the result, its place among what the processor made, or -1 for the chat's own.
    places = torch.tensor([place for token in ids for place in (next(spans) if token == mark else (-1,))])
    whole = made[places]
    whole[places < 0] = torch.tensor([token for token in ids if token != mark], dtype=whole.dtype)
    for name, value in inputs.items():
        if name.endswith("token_type_ids"):
            inputs[name] = value[:, places] * (places >= 0)
    return whole.tolist(), inputs
