"""Puts a document, images and questions about them into a vision model's chat format."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from kvfold.documents.sources import Image
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.images.chat import encode_image_chat
from kvfold.text.prompts import Prompts
from kvfold.text.tokens import encode_chat


class ImagePrompts(Prompts):
    """The images are processed once. Their tokens and those before them are the same in every conversation."""

    def __init__(self, processor: Any, images: Sequence[Image], *shared: Any) -> None:
        tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        if not tokenizer.chat_template:
            raise UnsupportedModel("The model has no chat template to put images in. Use an instruction model.")
        super().__init__(tokenizer, *shared)
        messages = self._messages(["?"], [{"type": "image", "image": image.data} for image in images])
        try:
            whole, self._inputs = encode_image_chat(processor, messages, **self._options())
        except InvalidInput as error:
            raise InvalidInput(re.sub(r"^Image (\d+)", lambda x: images[int(x[1]) - 1].name, str(error))) from error
        self._marks = [{"type": "image"}] * len(images)
        self._mark = tokenizer.convert_tokens_to_ids(str(processor.image_token))
        self._opening = whole[: len(whole) - len(self._after_images(["?"]))]
        self.images_end = len(self._opening)

    def model_inputs(self, tokens: int) -> dict[str, Any]:
        return {
            name: torch.nn.functional.pad(x, (0, tokens - x.shape[1])) if name.endswith("token_type_ids") else x
            for name, x in self._inputs.items()
        }

    def _encode(self, turns: Sequence[str]) -> list[int]:
        return self._opening + self._after_images(turns)

    def _after_images(self, turns: Sequence[str]) -> list[int]:
        ids = encode_chat(self.tokenizer, self._messages(turns, self._marks), **self._options())
        return ids[len(ids) - ids[::-1].index(self._mark) :]
