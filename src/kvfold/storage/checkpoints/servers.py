"""What TGI, vLLM and SGLang do with each scheme of FP8 scales. `docs/fp8.md` says how that is known."""

from typing import Any, Literal, NamedTuple

from kvfold.errors import InvalidInput
from kvfold.storage.checkpoints.schemes import COMPRESSED_TENSORS, KV_SCALE, SEPARATE, Scheme, quantization_method

NAMES = {"tgi": "TGI", "vllm": "vLLM", "sglang": "SGLang"}

_FLAGS = {"tgi": "--kv-cache-dtype fp8_e4m3fn", "vllm": "--kv-cache-dtype fp8", "sglang": "--kv-cache-dtype fp8_e4m3"}
# Methods of weight quantisation under which vLLM and SGLang give attention layers a place for scales.
_METHODS_WITH_SCALES = ("fp8", "quark")
_METHODS_WITHOUT_SCALES = ("awq", "gptq", "bitsandbytes")
# Each of SGLang's models has a loader of its own.
_SGLANG_READS = ("llama", "mistral", "phi3", "gemma2", "gemma3_text", "cohere", "exaone4", "apertus", "arcee", "phimoe")
_SGLANG_DROPS = ("qwen2", "qwen3", "qwen3_moe", "mixtral", "phi", "olmo2", "granite")


class Support(NamedTuple):
    outcome: Literal["uses", "ignores", "fails", "unknown"]
    flag: str | None  # that turns the FP8 cache on, where the scales may be used
    text: str  # a sentence for people


def support(server: str, scheme: Scheme, config: dict[str, Any]) -> Support:
    """For a copy of the checkpoint whose config is `config`."""
    name, flag, method, family = NAMES[server], _FLAGS[server], quantization_method(config), config.get("model_type")
    if server == "tgi":
        if scheme.per_head:
            return Support("fails", None, "TGI cannot load it: it takes no scales per head.")
    elif server == "sglang" and scheme.per_head:
        return Support("ignores", None, "SGLang ignores the scales: it takes none per head.")
    elif server == "sglang" and family in _SGLANG_DROPS:
        return Support("ignores", None, f"SGLang ignores the scales: its loader for {family} models reads none.")
    elif scheme.name != COMPRESSED_TENSORS and method not in _METHODS_WITH_SCALES:
        remedy = f"Calibrate with --for {server}."
        if method is None and server == "vllm":
            return Support("fails", None, f"vLLM cannot load it. {remedy}")
        if method in (None, COMPRESSED_TENSORS):
            return Support("ignores", None, f"{name} does not take the scales in this form. {remedy}")
        if method in _METHODS_WITHOUT_SCALES:
            return Support("ignores", None, f"{name} ignores the scales: it reads none beside {method} weights.")
        return Support("unknown", flag, f"{name} may use the scales, with {flag}. {method} weights were not checked.")
    elif server == "sglang" and family not in _SGLANG_READS:
        return Support("unknown", flag, f"SGLang may use the scales, with {flag}. Its {family} loader was not checked.")
    return Support("uses", flag, f"{name} uses the scales, with {flag}.")


def check_server(server: object) -> None:
    if server is not None and server not in tuple(NAMES):
        raise InvalidInput(f"Unknown server {server!r}. Use one of {', '.join(NAMES)}.")


def scheme_for(server: str, name: str | None, per_head: bool, config: dict[str, Any]) -> Scheme:
    """The scheme that the server takes, or the one named. It refuses one whose scales would not be used."""
    if name is None and server == "tgi" and not per_head:
        name = KV_SCALE
    elif name is None:
        name = COMPRESSED_TENSORS if per_head or quantization_method(config) in (None, COMPRESSED_TENSORS) else SEPARATE
    found = support(server, scheme := Scheme(name, per_head), config)
    if found.outcome in ("ignores", "fails"):
        cause = found.text.partition(" Calibrate with")[0]
        raise InvalidInput(f"{name} does not suit --for {server}. {cause} Leave out --scheme, --per-head or --for.")
    return scheme
