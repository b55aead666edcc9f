"""What a model needs from the checkpoint that it came from: its FP8 scales, and its weights unpacked."""

import os
import weakref
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from kvfold.errors import InvalidInput
from kvfold.hf.model import architecture, is_latent, outer_model
from kvfold.storage.checkpoints.reading import CONFIG, tensor_files
from kvfold.storage.checkpoints.scales import Scales, scales_in

# Read once for each model, so that its caches agree even if the folder changes or goes.
_KNOWN: weakref.WeakKeyDictionary[Any, Scales | None] = weakref.WeakKeyDictionary()


def model_folder(name: str) -> Path | None:
    """A local folder, or the main revision in the Hub's cache. Nothing is downloaded."""
    if not name:
        return None
    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    try:
        config = try_to_load_from_cache(name, CONFIG)
    except (OSError, ValueError):  # not a name that the Hub allows
        return None
    return Path(config).parent if isinstance(config, str) else None


def finish_loading(model: Any) -> None:
    """compressed-tensors unpacks its weights in the first pass, and replaces each layer's `forward` as it does."""
    if hasattr(model, "ct_decompress_hook"):
        model.hf_quantizer.compressor.decompress_model(model)


def checkpoint_scales(model: Any) -> Scales | None:
    """The scales of each layer that stores keys; None if the checkpoint has none, or the model has no folder."""
    outer = outer_model(model)
    if outer not in _KNOWN:
        _KNOWN[outer] = _read(outer)
    return _KNOWN[outer]


def _read(model: Any) -> Scales | None:
    folder = model_folder(str(model.name_or_path or ""))
    if folder is None or not (scales := scales_in(folder, tensor_files(folder))):
        return None
    layers = list(architecture(model).windows)
    if missing := [layer for layer in layers if layer not in scales]:
        raise InvalidInput(
            f"{folder} has FP8 scales, but lacks model.layers.{missing[0]}.self_attn.kv_scale or a k_scale and "
            "v_scale in its place. Run kvfold calibrate, or pass scales='dynamic' to the cache."
        )
    if any(map(is_latent, model.modules())):
        # Writers disagree on which of the latent and the rotary key is the key. The larger scale covers both.
        largest = {layer: torch.maximum(scales[layer][0].max(), scales[layer][1].max()) for layer in layers}
        return {layer: (scale, scale) for layer, scale in largest.items()}
    return {layer: scales[layer] for layer in layers}
