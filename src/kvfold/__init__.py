"""A paged, compressed KV cache for long context in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvfold.errors import BackendUnavailable, CacheFileError, InvalidInput, KVFoldError, OutOfPages, UnsupportedModel

if TYPE_CHECKING:
    from kvfold.backends.webgpu.state import WebGPUState
    from kvfold.cache.delta_rule import gated_delta_rule
    from kvfold.cache.dense import attention
    from kvfold.cache.latent import CompressedKVCache, MultiHeadLatentAttention
    from kvfold.cache.paged import PagedKVCache
    from kvfold.calibration.fp8 import calibrate
    from kvfold.hf.attaching.attach import attach, detach
    from kvfold.hf.caching.cache import Cache
    from kvfold.hf.caching.prefill import prefill
    from kvfold.hf.caching.prefix_store import PrefixStore
    from kvfold.hf.caching.stats import CacheStats
    from kvfold.hf.loading import load
    from kvfold.hf.weights.quantize import quantize_weights
    from kvfold.policies import (
        H2O,
        AttentionMatching,
        HeldTokens,
        KeyDiff,
        KVzip,
        Policy,
        PyramidKV,
        SnapKV,
        StreamingLLM,
        ThinK,
    )
    from kvfold.serving.engine import Engine
    from kvfold.serving.requests import Request, Sampling
    from kvfold.storage.checkpoints.scales import read_fp8_scales

# Imported on first use: the command line starts without torch, and tensor users skip transformers.
_HOMES = {
    "AttentionMatching": "policies",
    "Cache": "hf.caching.cache",
    "CacheStats": "hf.caching.stats",
    "CompressedKVCache": "cache.latent",
    "Engine": "serving.engine",
    "H2O": "policies",
    "HeldTokens": "policies",
    "KVzip": "policies",
    "KeyDiff": "policies",
    "MultiHeadLatentAttention": "cache.latent",
    "PagedKVCache": "cache.paged",
    "Policy": "policies",
    "PrefixStore": "hf.caching.prefix_store",
    "PyramidKV": "policies",
    "Request": "serving.requests",
    "Sampling": "serving.requests",
    "SnapKV": "policies",
    "StreamingLLM": "policies",
    "ThinK": "policies",
    "WebGPUState": "backends.webgpu.state",
    "attach": "hf.attaching.attach",
    "attention": "cache.dense",
    "calibrate": "calibration.fp8",
    "detach": "hf.attaching.attach",
    "gated_delta_rule": "cache.delta_rule",
    "load": "hf.loading",
    "prefill": "hf.caching.prefill",
    "quantize_weights": "hf.weights.quantize",
    "read_fp8_scales": "storage.checkpoints.scales",
}

__all__ = [
    "H2O",
    "AttentionMatching",
    "BackendUnavailable",
    "Cache",
    "CacheFileError",
    "CacheStats",
    "CompressedKVCache",
    "Engine",
    "HeldTokens",
    "InvalidInput",
    "KVFoldError",
    "KVzip",
    "KeyDiff",
    "MultiHeadLatentAttention",
    "OutOfPages",
    "PagedKVCache",
    "Policy",
    "PrefixStore",
    "PyramidKV",
    "Request",
    "Sampling",
    "SnapKV",
    "StreamingLLM",
    "ThinK",
    "UnsupportedModel",
    "WebGPUState",
    "attach",
    "attention",
    "calibrate",
    "detach",
    "gated_delta_rule",
    "load",
    "prefill",
    "quantize_weights",
    "read_fp8_scales",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvfold' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"kvfold.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
