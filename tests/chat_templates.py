"""Real chat templates, read from the installed trl package, each on a tokenizer of bytes and its own markers."""

import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
import transformers as hf
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from kvfold.text.replies import Text

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
# The families whose own form of a call is read.
OWN_FORMS = [
    *("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "gemma4_v10", "gptoss"),
    *("glm4moe", "glm4_7", "lfm2_2_5", "lfm2_v2", "deepseekv3_v3", "deepseekv3_v6"),
]
USUAL = [*OWN_FORMS, "gemma3", "mistral", "lfm2", "smollm2"]
OTHERS = sorted(x.stem for x in FOLDER.glob("*.jinja") if x.stem not in USUAL and "training" not in x.stem)
EVERY = [*USUAL, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]

_SPECIAL = r"""<\|(?:\w+|")\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"""
_PLAIN = r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>"


@cache
def tokenizer_of(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    core = Tokenizer(models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    unspelled = {"<|constrain|>"} if name == "gptoss" else set()
    core.add_special_tokens(["<s>", "</s>", *sorted({*re.findall(_SPECIAL, source), *unspelled})])
    core.add_tokens([AddedToken(x, special=False, normalized=False) for x in sorted({*re.findall(_PLAIN, source)})])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source)


def parsed(parser, pieces, is_whole=True):
    """`pieces` are the arguments of `feed`. Neighbouring texts of one kind are joined."""
    parts = [part for piece in pieces for part in parser.feed(*piece)] + parser.finish(is_whole)
    runs = groupby(parts, lambda part: part.kind if isinstance(part, Text) else id(part))
    return [Text(kind, "".join(x.text for x in run)) if isinstance(kind, str) else next(run) for kind, run in runs]
