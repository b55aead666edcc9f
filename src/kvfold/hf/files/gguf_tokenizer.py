"""The tokenizer, chat template and end tokens of a GGUF file.

transformers' own builder lacks the splitting rules of SmolLM2, Granite, GLM-4, DeepSeek and Kimi, respells control
tokens such as DeepSeek's, and adds tokens that the model does not have.
"""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import TokenizersBackend
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from kvfold.errors import UnsupportedModel

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _SHORT_FORM = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# A file only names the patterns that cut text into words. These are the ones that llama.cpp has for each name.
_SPLITS = {name: [pattern] for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()} | {
    **{name: [_GPT2] for name in ("gpt-2", "phi-2", "mpt", "olmo", "granite-docling")},
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "starcoder", "refact", "minerva-7b")},
    **{name: [GGUF_PRE_TOKENIZER_SPLITS["llama3"]] for name in ("glm4", "glm5", "chatglm-bpe")},
    "pixtral": [GGUF_PRE_TOKENIZER_SPLITS["tekken"]],
    "default": [r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ],
    "kimi-k2": [
        rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SHORT_FORM}|{_LEAD}{_UPPER}+{_LOWER}*{_SHORT_FORM}"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ],
}
_STARTED = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "tekken", "pixtral")  # with a first token
_WHOLE_WORDS = (*_STARTED, "glm4", "glm5", "gpt-4o", "kimi-k2", "smaug-bpe")  # a word that is a token skips the merges
_COMPOSED = ("qwen2", "qwen35", "deepseek-r1-qwen")  # Unicode's NFC
# A file has room for three end tokens, and often names one. llama.cpp knows the others by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "[EOT]"),
    *("<|return|>", "<|call|>", "<|tool_response>", "<|observation|>"),
}
_SPACE = "\u2581"


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    tokens, types = _vocabulary(metadata)
    named = {token: n for n, token in enumerate(tokens) if token in _ENDS and types[n] != TokenType.NORMAL}
    if "<|return|>" in named:  # in gpt-oss's format, the reply goes on after <|end|>
        named.pop("<|end|>", None)
    stated = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    return list(dict.fromkeys(n for n in (*stated, *named.values()) if n is not None and n < len(tokens)))


def build_tokenizer(metadata: Mapping[str, Any], name: str) -> Any:
    def setting(key: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}", default)

    (tokens, types), kind, pre = _vocabulary(metadata), setting("model"), setting("pre", "default")
    merges = [tuple(merge.split(" ")) for merge in setting("merges", ())]
    is_phi = metadata["general.architecture"] == "phi3" and kind == "llama"
    if kind == "gpt2":
        core = _byte_level(tokens, merges, pre)
    elif kind in ("llama", "gemma4"):
        # The converter writes runs of spaces as they are, and Gemma's scores do not follow the order of its merges.
        tokens = [token.replace(" ", _SPACE) if not token.strip(" ") else token for token in tokens]
        scores = None if metadata["general.architecture"].startswith("gemma") else setting("scores")
        has_prefix = setting("add_space_prefix", kind == "llama")
        core = _sentencepiece(tokens, merges, scores, tokens[setting("unknown_token_id", 0)], has_prefix, is_phi)
    else:
        raise UnsupportedModel(f"its tokenizer is of the kind {kind!r:.40}")

    # Phi-3's markers swallow the white space after them, which the file does not say.
    core.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=role != TokenType.USER_DEFINED,
                rstrip=is_phi and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, role in zip(tokens, types, strict=True)
            if role in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED) and token.strip(_SPACE)
        ]
    )
    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    ids = {role: setting(f"{key}_token_id", len(tokens)) for role, key in roles.items()}
    special = {role: tokens[n] for role, n in ids.items() if n < len(tokens) and types[n] != TokenType.NORMAL}
    prefix = "tokenizer.chat_template"
    templates = {
        key[len(prefix) + 1 :] or "default": x for key, x in metadata.items() if f"{key}.".startswith(f"{prefix}.")
    }
    tokenizer = TokenizersBackend(
        tokenizer_object=core,
        chat_template=templates if len(templates) > 1 else templates.get("default"),
        add_bos_token=setting("add_bos_token", kind != "gpt2" or pre in _STARTED) and "bos_token" in special,
        add_eos_token=setting("add_eos_token", False) and "eos_token" in special,
        model_input_names=["input_ids", "attention_mask"],
        **special,
    )
    # Given a name and a large vocabulary, the constructor would ask the Hub about that name, and fail when offline.
    tokenizer.name_or_path = name
    return tokenizer


def _vocabulary(metadata: Mapping[str, Any]) -> tuple[list[str], list[int]]:
    tokens = metadata["tokenizer.ggml.tokens"]
    return tokens, metadata.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)


def _byte_level(tokens: list[str], merges: list[Any], pre: str) -> Tokenizer:
    if pre not in _SPLITS:
        raise UnsupportedModel(f"its tokenizer splits text by the rule {pre!r:.40}, which kvfold does not know")
    core = Tokenizer(models.BPE({x: n for n, x in enumerate(tokens)}, merges, ignore_merges=pre in _WHOLE_WORDS))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[pre]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    if pre in _COMPOSED:
        core.normalizer = normalizers.NFC()
    return core


def _sentencepiece(
    tokens: list[str], merges: list[Any], scores: list[float] | None, unknown: str, has_prefix: bool, is_phi: bool
) -> Tokenizer:
    vocabulary = {token: n for n, token in enumerate(tokens)}
    if not merges:
        has_scores = scores is not None and len(set(scores)) > 2  # a file made from tokenizer.json has none
        merges = generate_merges(vocabulary, dict(zip(tokens, scores or (), strict=True)) if has_scores else None)
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    if is_phi:
        core.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first" if has_prefix else "never", split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if has_prefix else steps)
    return core
