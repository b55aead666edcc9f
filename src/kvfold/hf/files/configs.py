"""Reads a checkpoint's config, without the settings through which it could have code fetched or run."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from kvfold.errors import UnsupportedModel
from kvfold.models.files.shards import check_quantization
from kvfold.storage.checkpoints.reading import CONFIG

_MOST_LAYERS = 10_000


def read_config(name: str) -> tuple[Any, dict[str, Any]]:
    """The config, and how the weights are quantised. transformers is not told that, since kvfold reads them."""
    settings, _ = PreTrainedConfig.get_config_dict(name)
    for part in (settings, *(x for x in settings.values() if isinstance(x, dict))):
        if (layers := part.get("num_hidden_layers") or 0) > _MOST_LAYERS:  # a config makes lists of that length
            raise ValueError(f"its {CONFIG} claims {layers:,} layers")
    if settings.get("model_type") == "rwkv":  # on a GPU, its layers fetch a kernel as they are made
        raise UnsupportedModel("RWKV has no attention, and so no use for a KV cache")
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    quantization = _take_out_code(config)
    check_quantization(quantization)
    return config, quantization


def read_generation_config(folder: Path | str) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(folder)
    except OSError:  # older checkpoints have these settings in their config
        return GenerationConfig.from_pretrained(folder, config_file_name=CONFIG, _from_model_config=True)


def _take_out_code(config: Any) -> dict[str, Any]:
    """Attention and experts can be named by a repository on the Hub, or by a kernel that is fetched from one."""
    config._attn_implementation = config._experts_implementation = None
    quantization = vars(config).pop("quantization_config", None) or {}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            quantization = _take_out_code(part) | quantization
    return quantization
