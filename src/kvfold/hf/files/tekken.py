"""Mistral's `tekken.json`, for a folder that has no other tokenizer."""

import json
import tempfile
from pathlib import Path
from typing import Any

from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from kvfold.storage.checkpoints.reading import read_json

TEKKEN = "tekken.json"

# Files before version 13 may leave these out, and transformers would then need mistral-common to name them.
_FIRST_MARKERS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def read_tekken(path: Path, template: Any) -> Any:
    """Without a template, mistral-common supplies one if it is installed."""
    content = read_json(path)
    if not content.get("special_tokens"):
        markers = enumerate(_FIRST_MARKERS)
        content["special_tokens"] = [{"rank": n, "token_str": text, "is_control": True} for n, text in markers]
    with tempfile.TemporaryDirectory() as folder:
        (whole := Path(folder, TEKKEN)).write_text(json.dumps(content))
        tokenizer = convert_tekken_tokenizer(str(whole), template)
    tokenizer.vocab_file, tokenizer.add_bos_token = str(path), True
    return tokenizer
