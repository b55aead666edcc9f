"""Loads a model and its tokenizer by name or from a folder."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from kvfold.checks import resolve_device
from kvfold.errors import InvalidInput
from kvfold.hf.attach import attach
from kvfold.hf.model import context_length
from kvfold.hf.weights import check_weights, replace_weights

DTYPES = ("auto", "float32", "bfloat16", "float16")


def quieten_transformers() -> None:
    logging.set_verbosity_error()


def load_tokenizer(name: str) -> Any:
    tokenizer = _from_pretrained(AutoTokenizer, name)
    if not tokenizer("a b", add_special_tokens=False).input_ids:
        raise InvalidInput(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def load_context_length(name: str) -> int | None:
    """From the config alone, so that a text can be refused before the weights load."""
    return context_length(_from_pretrained(AutoConfig, name).get_text_config(decoder=True))


def load_model(name: str, dtype: str = "auto", device: str = "auto", weights: str | None = None) -> Any:
    """The model, attached. It runs no remote code and reads no pickled weights."""
    if dtype not in DTYPES:
        raise InvalidInput(f"Unknown dtype {dtype!r}. Use one of {', '.join(DTYPES)}.")
    if weights is not None:
        check_weights(weights)
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    target = resolve_device(device)
    options = {"dtype": dtype, "use_safetensors": True, "output_loading_info": True}
    was_showing = logging.is_progress_bar_enabled()
    previous = logging.set_tqdm_hook(_downloads_only) if was_showing else None
    try:
        model, report = _from_pretrained(AutoModelForCausalLM, name, **options)
    finally:
        if was_showing:
            logging.set_tqdm_hook(previous)
    if missing := sorted(report["missing_keys"]):
        raise InvalidInput(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}. Use a whole causal language model."
        )
    if weights is not None:
        replace_weights(model, weights, is_disposable=True)
    return attach(model.to(target))


def _downloads_only(factory: Any, args: Any, kwargs: Any) -> Any:
    """Hides the bar for reading weights. Downloads have bars of their own."""
    return factory(*args, **kwargs | {"disable": True})


def _from_pretrained(kind: Any, name: str, **options: Any) -> Any:
    path = Path(name).expanduser()
    if not path.is_dir() and (path.exists() or path.is_absolute() or name.startswith(".")):
        raise InvalidInput(
            f"The model {name} is not a folder. Give a model's folder, or its name on the Hugging Face Hub."
        )
    if path.is_dir() and not (path / "config.json").is_file():
        raise InvalidInput(f"The folder {name} has no config.json. Give a folder that save_pretrained wrote.")
    try:
        return kind.from_pretrained(str(path) if path.is_dir() else name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, the tokenizer and the weight readers each raise their own
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__).strip()
        raise InvalidInput(
            f"Cannot load the model {name}: {cause.rstrip('.')}. Check its name and your connection. It needs "
            "safetensors weights and must not need remote code."
        ) from error
