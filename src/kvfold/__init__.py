"""A paged, compressed KV cache for long context in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvfold.errors import BackendUnavailable, InvalidInput, KVFoldError, OutOfPages, UnsupportedModel

if TYPE_CHECKING:
    from kvfold.cache.dense import attention
    from kvfold.cache.paged import PagedKVCache
    from kvfold.hf.attach import attach, detach
    from kvfold.hf.cache import Cache
    from kvfold.hf.prefill import prefill
    from kvfold.hf.stats import CacheStats

# Imported on first use: the command line starts without torch, and tensor users skip transformers.
_HOMES = {
    "Cache": "hf.cache",
    "CacheStats": "hf.stats",
    "PagedKVCache": "cache.paged",
    "attach": "hf.attach",
    "attention": "cache.dense",
    "calibrate": "tools.calibrate",
    "detach": "hf.attach",
    "gated_delta_rule": "delta.rule",
    "prefill": "hf.prefill",
    "read_fp8_scales": "storage.scales",
}

__all__ = [
    "BackendUnavailable",
    "Cache",
    "CacheStats",
    "InvalidInput",
    "KVFoldError",
    "OutOfPages",
    "PagedKVCache",
    "UnsupportedModel",
    "attach",
    "attention",
    "detach",
    "prefill",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvfold' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"kvfold.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
