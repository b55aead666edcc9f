"""Jupyter notebooks: the cells, and the text of their outputs."""

import json
import re
from typing import Any

from kvfold.documents.converters.notation import counted

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def convert(data: bytes, unread: list[str]) -> str:
    notebook = json.loads(data)
    if "cells" not in notebook:
        raise ValueError("it is not a notebook of version 4")
    language = notebook.get("metadata", {}).get("language_info", {}).get("name", "")
    parts, pictures = [], 0
    for cell in notebook["cells"]:
        if source := _text(cell["source"]):
            parts.append(f"```{language}\n{source}\n```" if cell["cell_type"] == "code" else source)
        pictures += len(cell.get("attachments") or ())
        for output in cell.get("outputs", ()):
            forms = output.get("data", {})
            if any(form.startswith("image/") for form in forms):
                pictures += 1
            elif text := _text(_shown(output, forms)):
                parts.append(f"Output:\n```\n{_COLOUR.sub('', text)}\n```")
    if pictures:
        unread.append(f"{counted(pictures, 'picture')}, from which nothing is read")
    return re.sub(r"data:image/[\w+.-]+;base64,[\w+/=]+", "", "\n\n".join(parts))


def _shown(output: dict[str, Any], forms: dict[str, Any]) -> str | list[str]:
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}"
    plain = _text(forms.get("text/plain", ""))
    if "text/html" in forms and (not plain or re.fullmatch(r"<[^\n]*>", plain)):  # it only names the object
        from kvfold.documents.converters import html  # here, because most notebooks need no extra

        return html.convert(_text(forms["text/html"]).encode(errors="replace"), [])
    return output.get("text") or forms.get("text/markdown") or forms.get("text/latex") or plain


def _text(lines: str | list[str]) -> str:
    return "".join(lines).rstrip().lstrip("\n")
