"""Loads a model and its tokenizer by name. Nothing that a model's files say can make it fetch or run code."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer
from transformers.utils import logging

from kvfold.checks import resolve_device
from kvfold.errors import InvalidInput, KVFoldError, UnsupportedModel, first_line
from kvfold.hf.attaching.attach import attach
from kvfold.hf.files.building import Blueprint
from kvfold.hf.files.configs import read_config, read_generation_config
from kvfold.hf.files.gguf_file import GgufFile
from kvfold.hf.files.tekken import TEKKEN, read_tekken
from kvfold.hf.model import context_length
from kvfold.hf.weights.adapters import find_adapter
from kvfold.hf.weights.quantize import check_weights, quantize_weights
from kvfold.models.files.room import check_room, release_heap
from kvfold.models.files.shards import read_shards
from kvfold.models.files.sources import Source, find_source
from kvfold.models.files.stored import Stored
from kvfold.storage.checkpoints.reading import CONFIG, read_json

DTYPES = ("auto", "float32", "bfloat16", "float16")

_CPU = torch.device("cpu")


def load(
    name: str | os.PathLike[str],
    weights: str | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
) -> tuple[Any, Any]:
    """An attached model and its tokenizer.

    `name` is a folder, a GGUF file, or a repository on the Hugging Face Hub, perhaps with a type as in
    "owner/repo:Q4_K_M". `weights` is "int8" or "int4", to round the weights that are wider as they load.
    """
    if not isinstance(name, str | os.PathLike):
        raise InvalidInput(f"A model's name is text or a path, and not a {type(name).__name__}.")
    name, dtype = os.fspath(name), str(dtype or "auto").removeprefix("torch.")
    tokenizer = load_tokenizer(name)
    return load_model(name, dtype, "auto" if device is None else device, weights), tokenizer


def quieten_transformers() -> None:
    logging.set_verbosity_error()


def weight_files(name: str) -> list[Path]:
    """Those of an adapter too. They are downloaded if need be."""
    if adapter := find_adapter(name):
        return [adapter.weights, *find_source(adapter.base).weight_files()]
    return find_source(name).weight_files()


def load_tokenizer(name: str) -> Any:
    if adapter := find_adapter(name):
        name = str(adapter.folder) if adapter.has_tokenizer else adapter.base
    if (source := find_source(name)).gguf:
        return _open_gguf(name, source, with_tokenizer=True).tokenizer()
    with _loading(name, source):
        if TEKKEN in source.sizes and "tokenizer.json" not in source.sizes:
            tokenizer = read_tekken(source.file(TEKKEN), _template(source))
        else:  # mistral-common's tokenizer has no chat template, and does not read markers in text
            tokenizer = AutoTokenizer.from_pretrained(source.place, trust_remote_code=False, mistral_format=False)
        tokenizer.chat_template = tokenizer.chat_template or _template(source)
    if not tokenizer("a b", add_special_tokens=False).input_ids:
        raise InvalidInput(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def load_processor(name: str) -> Any:
    """What turns images into the model's inputs. A model that reads none has just its tokenizer."""
    if not find_spec("PIL"):
        raise InvalidInput('Reading images needs the images extra: pip install ".[images]" in a clone.')
    if (source := find_source(_base(name))).gguf:
        raise UnsupportedModel(f"{name} is a GGUF file, which reads no images here. Use the model's safetensors.")
    kind = None if find_spec("torchvision") else _without_video(type(load_config(name)))
    with _loading(name, source):
        return (kind or transformers.AutoProcessor).from_pretrained(
            source.place, trust_remote_code=False, mistral_format=False
        )


def load_config(name: str) -> Any:
    if (source := find_source(name := _base(name))).gguf:
        return _open_gguf(name, source).config()
    with _loading(name, source):
        return read_config(source.place)[0]


def load_context_length(name: str) -> int | None:
    """From the config alone, so that a text can be refused before the weights load."""
    return context_length(load_config(name).get_text_config(decoder=True))


def load_model(
    name: str, dtype: str = "auto", device: Any = "auto", weights: str | None = None, images: bool = False
) -> Any:
    """The model, attached. With `weights="auto"`, they have 8 bits on a CPU, and elsewhere stay as they are.

    Some multimodal models can be loaded without their vision tower, and are unless `images` is set.
    """
    if dtype not in DTYPES:
        raise InvalidInput(f"Unknown dtype {dtype!r}. Use one of {', '.join(DTYPES)}.")
    target = resolve_device(("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device)
    if weights == "auto":
        weights = "int8" if target.type == "cpu" else None
    if weights is not None:
        check_weights(weights)
    chosen = None if dtype == "auto" else getattr(torch, dtype)
    if adapter := find_adapter(name):
        # The adapter is merged into plain weights, which must fit in the host's memory first.
        model = _build(adapter.base, chosen, _CPU if weights else target, None, images or adapter.is_for_a_wrapper())
        model = adapter.apply(model, merge=weights is not None)
        model = quantize_weights(model, weights) if weights else model
    else:
        model = _build(name, chosen, target, weights, images)
    model = attach(model.to(target))
    release_heap()
    return model


def _build(name: str, dtype: torch.dtype | None, device: torch.device, weights: str | None, images: bool) -> Any:
    source = find_source(name)
    with _loading(name, source), _CPU:
        if source.gguf:
            file = _open_gguf(name, source)
            model = Blueprint(transformers.AutoModelForCausalLM, file.config(), dtype or file.dtype(device))
            tensors, generation = file.weights(model.empty.config, model.shapes), file.generation_config()
        else:
            config, quantization = read_config(source.place)
            kind, dtype = _model_kind(config, images), dtype or config.dtype

            def check_before_download(size: int) -> None:
                """How wide quantised weights are is not known yet, so only the narrowest has to fit."""
                needs = Blueprint(kind, config, dtype or torch.bfloat16).needs({})
                check_room(name, needs | ({weights: min(size, needs["int4"])} if quantization else {}), weights, device)

            tensors = read_shards(source.weight_files(check_before_download), quantization)
            model, generation = (
                Blueprint(kind, config, dtype or _usual_dtype(tensors)),
                read_generation_config(source.place),
            )
        check_room(name, model.needs(tensors), weights, device)
        return model.build(name if source.is_remote or source.gguf else source.place, tensors, weights, generation)


def _base(name: str) -> str:
    adapter = find_adapter(name)
    return adapter.base if adapter else name


def _open_gguf(name: str, source: Source, with_tokenizer: bool = False) -> GgufFile:
    """Before a download, only the size is known. `int4` would leave no less than a quarter of it."""
    return GgufFile(source.weight_files(lambda size: check_room(name, {None: size / 4}, None, _CPU)), with_tokenizer)


def _usual_dtype(tensors: Mapping[str, Stored]) -> torch.dtype:
    counts = Counter[torch.dtype]()
    for tensor in tensors.values():
        if tensor.dtype in (torch.float32, torch.bfloat16, torch.float16):
            counts[tensor.dtype] += tensor.count
    return max(counts, key=counts.__getitem__, default=torch.float32)


def _model_kind(config: Any, images: bool) -> Any:
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if (images or not has_text_class) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _without_video(config_type: type) -> Any:
    """A processor that also takes video, as Qwen's do, loads that part only with torchvision. Images do not need it."""
    kind: Any = transformers.PROCESSOR_MAPPING.get(config_type, None)
    parts = kind.get_attributes() if hasattr(kind, "get_attributes") else []
    if parts[-1:] != ["video_processor"]:
        return None
    return type(kind.__name__, (kind,), {"get_attributes": staticmethod(lambda: parts[:-1]), "video_processor": None})


def _template(source: Source) -> Any:
    """Older multimodal checkpoints keep it where only their processor looks."""
    if "chat_template.jinja" in source.sizes:
        return source.file("chat_template.jinja").read_text("utf-8")
    files = [name for name in ("tokenizer_config.json", "chat_template.json") if name in source.sizes]
    return next(filter(None, (read_json(source.file(name)).get("chat_template") for name in files)), None)


@contextmanager
def _loading(name: str, source: Source) -> Iterator[None]:
    if not (source.gguf or {CONFIG, "adapter_config.json"} & source.sizes.keys()):
        raise InvalidInput(f"{name} has no {CONFIG} and no GGUF file. Give a folder that save_pretrained wrote.")
    try:
        yield
    except KVFoldError as error:
        if any(x in str(error) for x in (name, *(source.gguf or [source.place]))):
            raise
        raise type(error)(f"Cannot load the model {name}: {first_line(error)}.") from error
    except Exception as error:  # the Hub, the tokenizer and the config each raise their own
        raise InvalidInput(
            f"Cannot load the model {name}: {first_line(error)}. Check its files and your connection. It needs "
            "safetensors or GGUF weights and must not need remote code."
        ) from error
