"""Loads a model and its tokenizer by name or from a folder."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import logging
from transformers.utils.hub import cached_file

from kvfold.checks import resolve_device
from kvfold.errors import InvalidInput, first_line
from kvfold.hf import internals
from kvfold.hf.attaching.attach import attach
from kvfold.hf.model import context_length
from kvfold.hf.weights.adapters import find_adapter
from kvfold.hf.weights.checkpoint import model_folder
from kvfold.hf.weights.quantize import check_weights, replace_weights
from kvfold.storage.checkpoints.reading import open_shard, read_json, shards

DTYPES = ("auto", "float32", "bfloat16", "float16")

_STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def quieten_transformers() -> None:
    logging.set_verbosity_error()


def load_tokenizer(name: str) -> Any:
    if adapter := find_adapter(name):
        name = str(adapter.folder) if adapter.has_tokenizer else adapter.base
    tokenizer = _from_pretrained(AutoTokenizer, name)
    if not tokenizer("a b", add_special_tokens=False).input_ids:
        raise InvalidInput(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    if not tokenizer.chat_template:  # older multimodal checkpoints keep it where only their processor looks
        tokenizer.chat_template = _processor_template(name)
    return tokenizer


def load_processor(name: str) -> Any:
    """What turns images into the model's inputs. A model that reads none has just its tokenizer."""
    adapter = find_adapter(name)
    if not find_spec("PIL"):
        raise InvalidInput('Reading images needs the images extra: pip install ".[images]" in a clone.')
    kind = None if find_spec("torchvision") else _without_video(type(load_config(name)))
    return _from_pretrained(kind or transformers.AutoProcessor, adapter.base if adapter else name)


def load_config(name: str) -> Any:
    adapter = find_adapter(name)
    return _from_pretrained(AutoConfig, adapter.base if adapter else name)


def load_context_length(name: str) -> int | None:
    """From the config alone, so that a text can be refused before the weights load."""
    return context_length(load_config(name).get_text_config(decoder=True))


def load_model(
    name: str, dtype: str = "auto", device: str = "auto", weights: str | None = None, images: bool = False
) -> Any:
    """The model, attached. It runs no remote code and reads no pickled weights.

    Some multimodal models can be loaded without their vision tower, and are unless `images` is set.
    """
    if dtype not in DTYPES:
        raise InvalidInput(f"Unknown dtype {dtype!r}. Use one of {', '.join(DTYPES)}.")
    if weights is not None:
        check_weights(weights)
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    target = resolve_device(device)
    if adapter := find_adapter(name):
        model = _load_plain(adapter.base, dtype, images or adapter.is_for_a_wrapper())
        model = adapter.apply(model, merge=weights is not None)
        if weights is not None:
            replace_weights(model, weights, is_disposable=True)
    elif weights is not None:
        model = _load_quantized(partial(_load_plain, name, dtype, images), name, weights)
    else:
        model = _load_plain(name, dtype, images)
    return attach(model.to(target))


def _load_plain(name: str, dtype: str, images: bool) -> Any:
    kind = _model_kind(_from_pretrained(AutoConfig, name), images)
    options = {"dtype": dtype, "use_safetensors": True, "output_loading_info": True}
    was_showing = logging.is_progress_bar_enabled()
    previous = logging.set_tqdm_hook(_downloads_only) if was_showing else None
    try:
        model, report = _from_pretrained(kind, name, **options)
    finally:
        if was_showing:
            logging.set_tqdm_hook(previous)
    if missing := sorted(report["missing_keys"]):
        raise InvalidInput(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}. Use a whole causal language model."
        )
    return model


def _model_kind(config: Any, images: bool) -> Any:
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if (images or not has_text_class) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _load_quantized(load: Callable[[], Any], name: str, format: str) -> Any:
    """The model's weights are never all in memory.

    transformers maps a weight from its file, unread, if the empty model expects it in the dtype that it is stored in.
    So the large weights are declared in that dtype, and each is converted a piece at a time as it is quantised.
    """
    wanted: dict[nn.Module, torch.dtype] = {}
    stored = cache(partial(_stored_dtype, name))  # known only once the files are downloaded

    def declare(module: nn.Module, attribute: str, empty: nn.Parameter | None) -> nn.Parameter | None:
        is_large = isinstance(module, nn.Linear | nn.Embedding | transformers.Conv1D) and attribute == "weight"
        if not is_large or empty is None or not empty.is_meta or stored() in (None, empty.dtype):
            return None
        wanted[module] = empty.dtype
        return nn.Parameter(empty.to(stored()))

    with nn.modules.module.register_module_parameter_registration_hook(declare):  # type: ignore[arg-type]
        model = load()
    for module in internals.kept_in_float32(model):
        wanted.pop(module, None)
    replace_weights(model, format, is_disposable=True, dtypes=wanted)
    for module in wanted.keys() & model.modules():  # those that are not quantised, such as a vision tower's
        module.weight.data = module.weight.data.to(wanted[module])
    return model


def _stored_dtype(name: str) -> torch.dtype | None:
    """That of most of the matrices. A config may name another."""
    counts, folder = Counter[str](), model_folder(name)
    for path in shards(folder) if folder else ():
        with open_shard(path) as shard:
            counts.update(x.get_dtype() for x in map(shard.get_slice, shard.keys()) if len(x.get_shape()) == 2)
    return _STORED_DTYPES.get(max(counts, key=counts.__getitem__, default=""))


def _without_video(config_type: type) -> Any:
    """A processor that also takes video, as Qwen's do, loads that part only with torchvision. Images do not need it."""
    kind: Any = transformers.PROCESSOR_MAPPING.get(config_type, None)
    parts = kind.get_attributes() if hasattr(kind, "get_attributes") else []
    if parts[-1:] != ["video_processor"]:
        return None
    return type(kind.__name__, (kind,), {"get_attributes": staticmethod(lambda: parts[:-1]), "video_processor": None})


def _processor_template(name: str) -> Any:
    options = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    path = cached_file(str(Path(name).expanduser()), "chat_template.json", **options)
    return path and read_json(Path(path)).get("chat_template")


def _downloads_only(factory: Any, args: Any, kwargs: Any) -> Any:
    """Hides the bar for reading weights. Downloads have bars of their own."""
    return factory(*args, **kwargs | {"disable": True})


def _from_pretrained(kind: Any, name: str, **options: Any) -> Any:
    path = Path(name).expanduser()
    if not path.is_dir() and (path.exists() or path.is_absolute() or name.startswith(".")):
        raise InvalidInput(
            f"The model {name} is not a folder. Give a model's folder, or its name on the Hugging Face Hub."
        )
    if path.is_dir() and not any((path / file).is_file() for file in ("config.json", "adapter_config.json")):
        raise InvalidInput(f"The folder {name} has no config.json. Give a folder that save_pretrained wrote.")
    try:
        return kind.from_pretrained(str(path) if path.is_dir() else name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, the tokenizer and the weight readers each raise their own
        raise InvalidInput(
            f"Cannot load the model {name}: {first_line(error)}. Check its name and your connection. It needs "
            "safetensors weights and must not need remote code."
        ) from error
