"""Loads an adapter that PEFT saved, such as a LoRA, on top of the model that it was trained on."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from transformers.utils.peft_utils import find_adapter_config_file

from kvfold.errors import InvalidInput, UnsupportedModel, first_line
from kvfold.hf.weights.checkpoint import model_folder
from kvfold.storage.checkpoints.reading import INDEX, WEIGHTS, open_shard, read_json

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Adapter(NamedTuple):
    folder: Path
    base: str  # the model's name or folder

    @property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer_config.json").is_file()

    def is_for_a_wrapper(self) -> bool:
        """Whether it was trained on a multimodal model with its vision tower, whose layers have other names."""
        return self._has_tensor(".language_model.")

    def apply(self, model: Any, merge: bool) -> Any:
        """Returns `model`, changed. Merging rounds the adapter into the weights, so it is done only when asked."""
        import peft

        if self.has_tokenizer:  # training may have added tokens
            tokens = len(AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False))
            if tokens > model.get_input_embeddings().num_embeddings and self._has_tensor("embed"):
                model.resize_token_embeddings(tokens, mean_resizing=False)
        is_tied = getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight
        try:
            wrapped = peft.PeftModel.from_pretrained(
                model, self.folder, torch_device="cpu", strict_adapter_check="error"
            )
        except Exception as error:  # PEFT raises many kinds
            raise InvalidInput(
                f"The adapter in {self.folder} does not fit {self.base}: {first_line(error):.300}. "
                f"Check base_model_name_or_path in its {_CONFIG}."
            ) from error
        config = wrapped.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedModel(
                f"The adapter in {self.folder} adds to the prompt or depends on it, and the commands run only "
                "adapters that change the weights. Load it with PEFT in Python."
            )
        if not merge:
            return wrapped.get_base_model().eval()
        if is_tied and any(
            hasattr(x, "base_layer") for x in (model.get_input_embeddings(), model.get_output_embeddings())
        ):
            raise UnsupportedModel(
                "An adapter on tied embeddings cannot be merged for quantising. Leave out --weights."
            )
        return wrapped.merge_and_unload().eval()

    def _has_tensor(self, part_of_name: str) -> bool:
        with open_shard(self.folder / _WEIGHTS) as shard:
            names = list(shard.keys())
        return any(part_of_name in name for name in names)


def find_adapter(name: str) -> Adapter | None:
    """None if the name or folder is that of a whole model."""
    folder = model_folder(name) or _download(name)
    if folder is None or not (folder / _CONFIG).is_file() or (folder / WEIGHTS).exists() or (folder / INDEX).exists():
        return None
    if not (folder / _WEIGHTS).is_file():
        raise InvalidInput(f"The adapter {name} has no {_WEIGHTS}. Save it as safetensors: pickles are never read.")
    base = read_json(folder / _CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise InvalidInput(f"The adapter {name} names no model. Set base_model_name_or_path in its {_CONFIG}.")
    if not find_spec("peft"):
        raise InvalidInput(
            f'{name} is an adapter, which needs the adapters extra: pip install ".[adapters]" in a clone.'
        )
    return Adapter(folder, base)


def _download(name: str) -> Path | None:
    try:
        if os.path.exists(name) or not find_adapter_config_file(name):
            return None
        wanted = [_WEIGHTS, "*.json", "*.jinja", "*.txt", "*.model"]
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))
    except (OSError, ValueError):  # loading it as a model says what is wrong with the name
        return None
