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
# Mistral's format, for text. Version 3 has no marker for the system's message, and puts it in the last question.
_TEMPLATE = """
{%- if tools %}{{ raise_exception("tools need the model's chat_template.jinja, or mistral-common") }}{% endif %}
{{- bos_token }}
{%- set questions = messages | selectattr("role", "eq", "user") | list %}
{%- for message in messages %}
    {%- if message.role == "user" %}[INST]
        {%- if is_early and message is sameas questions[-1] %}
            {%- for each in messages if each.role == "system" %}{{ each.content + "\\n\\n" }}{% endfor %}
        {%- endif %}
        {{- message.content }}[/INST]
    {%- elif message.role == "assistant" %}{{ message.content + eos_token }}
    {%- elif message.role != "system" %}{{ raise_exception("the role " + message.role + " needs a chat template") }}
    {%- elif not is_early %}[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]
    {%- endif %}
{%- endfor %}"""


def read_tekken(path: Path, template: Any) -> Any:
    """Without a template, it has mistral-common's if that is installed, and else one for plain chats."""
    content = read_json(path)
    if not content.get("special_tokens"):
        markers = enumerate(_FIRST_MARKERS)
        content["special_tokens"] = [{"rank": n, "token_str": text, "is_control": True} for n, text in markers]
    with tempfile.TemporaryDirectory() as folder:
        (whole := Path(folder, TEKKEN)).write_text(json.dumps(content))
        tokenizer: Any = convert_tekken_tokenizer(str(whole), template)
    tokenizer.vocab_file, tokenizer.add_bos_token = str(path), True
    is_early = str(content["config"].get("version") == "v3").lower()
    tokenizer.chat_template = tokenizer.chat_template or f"{{% set is_early = {is_early} %}}{_TEMPLATE}"
    return tokenizer
