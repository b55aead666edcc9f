"""The docs' Python examples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
from servers import serving
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvfold
from kvfold.cli.options import DEFAULT_MODEL
from kvfold.server.service import Service

SERVER = "http://127.0.0.1:8000"
ROOT = Path(__file__).parent.parent
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, chat_model, vision_model, tmp_path, monkeypatch):
    """A page may take `model`, `tokenizer` and `inputs` as given. A tiny model stands in for the default one."""
    monkeypatch.chdir(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    names = {
        "__name__": __name__,
        "kvfold": kvfold,
        "torch": torch,
        "tokenizer": tokenizer,
        "model": kvfold.attach(AutoModelForCausalLM.from_pretrained(chat_model)),
        "inputs": tokenizer("Once upon a time", return_tensors="pt"),
    }
    given = set(names)
    for example in examples(page):
        if SERVER in example:
            engine = kvfold.Engine(names["model"], tokenizer)
            with serving(Service(engine, names["model"], tokenizer, "tiny")) as server:
                exec(example.replace(SERVER, server.url), names)
        elif '"cuda"' not in example or torch.cuda.is_available():
            example = example.replace(DEFAULT_MODEL, chat_model).replace(SMALL_MODEL, chat_model)
            exec(example.replace(VISION_MODEL, vision_model), names)
    assert set(names) - given - {"__builtins__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_export_exists_and_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert set(kvfold._HOMES) <= set(kvfold.__all__)
    for name in kvfold.__all__:
        assert getattr(kvfold, name).__name__ == name
        assert re.search(rf"\b{name}\b", text), name
