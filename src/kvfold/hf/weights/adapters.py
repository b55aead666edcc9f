"""Loads an adapter that PEFT saved, such as a LoRA, on top of the model that it was trained on."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from kvfold.errors import InvalidInput, UnsupportedModel, first_line
from kvfold.models.files.sources import find_source
from kvfold.storage.checkpoints.reading import INDEX, WEIGHTS, open_shard, read_json

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Adapter(NamedTuple):
    folder: Path
    base: str  # the model's name or folder

    @property
    def weights(self) -> Path:
        return self.folder / _WEIGHTS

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
        with open_shard(self.weights) as shard:
            names = list(shard.keys())
        return any(part_of_name in name for name in names)


def find_adapter(name: str) -> Adapter | None:
    """None if the name is that of a whole model. One that has an adapter beside its own weights is that one's base."""
    source = find_source(name)
    if source.gguf or _CONFIG not in source.sizes:
        return None
    if _WEIGHTS not in source.sizes:
        raise InvalidInput(f"The adapter {name} has no {_WEIGHTS}. Save it as safetensors: pickles are never read.")
    config = read_json(source.file(_CONFIG))
    base = name if {WEIGHTS, INDEX} & source.sizes.keys() else config.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise InvalidInput(f"The adapter {name} names no model. Set base_model_name_or_path in its {_CONFIG}.")
    if config.get("megatron_config") or config.get("peft_type") == "XLORA":
        raise UnsupportedModel(f"The adapter {name} names a module to import or other adapters. Load it with PEFT.")
    if not find_spec("peft"):
        raise InvalidInput(
            f'{name} is an adapter, which needs the adapters extra: pip install ".[adapters]" in a clone.'
        )
    for file in source.sizes:
        if "/" not in file and file.endswith((".json", ".jinja", ".txt", ".model")):
            source.file(file)
    return Adapter(source.file(_WEIGHTS).parent, base)
