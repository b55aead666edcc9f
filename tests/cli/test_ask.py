import json
import os
import re
import subprocess
import sys
from datetime import datetime

import pytest
import torch
import transformers as hf
from models import save_chat_model

from kvfold.cache.sequence import TOKEN_BYTES
from kvfold.runtime import step
from kvfold.text import prompts

TEXT = "The harbour opens at six. Boats leave every hour. " * 5


@pytest.fixture
def document(tmp_path):
    (tmp_path / "harbour.txt").write_text(TEXT)
    return tmp_path / "harbour.txt"


def stock_answer(folder, turns):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(folder), hf.AutoModelForCausalLM.from_pretrained(folder)
    turns = [f"{TEXT.strip()}\n\n--- End of the documents ---\n\n{turns[0]}", *turns[1:]]
    messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(output, skip_special_tokens=True).strip()


def test_each_question_gets_the_stock_models_answer(cli, chat_model, document):
    options = "--model", chat_model, "--format", "exact", "--max-new-tokens", 8, "-q", "When?", "-q", "How often?"
    expected = [stock_answer(chat_model, [question]) for question in ("When?", "How often?")]
    for source in ([document], ["-"], []):
        code, out, err = cli("ask", *source, *options, stdin=TEXT)
        assert (code, out) == (0, f"{expected[0]}\n{expected[1]}\n")
        assert err.count("Read the text") == 1
        assert "tokens/s" in err
        assert "kB held" in err


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_chat_remembers_its_turns(cli, tmp_path, document, family):
    folder = save_chat_model(tmp_path / "model", family)
    options = "--model", folder, "--format", "exact", "--max-new-tokens", 8, "--json"
    code, out, _ = cli("ask", document, *options, stdin="When?\n\n/help\nAnd then?\n/exit\nUnasked\n")
    first, second = map(json.loads, out.splitlines())
    assert code == 0
    assert second["answer"] == stock_answer(folder, ["When?", first["answer"], "And then?"])
    assert second["cache"]["tokens_seen"] > first["cache"]["tokens_seen"]


def test_several_files_and_a_pair_of_formats(cli, chat_model, document):
    options = "--model", chat_model, "--format", "int8,int4", "--max-new-tokens", 1, "--json", "-q", "When?"
    cache = json.loads(cli("ask", document, document, *options)[1])["cache"]
    assert cache["tokens_seen"] > 2 * len(TEXT)
    assert cache["format"] == "int8 keys and int4 values"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "empty"),
        (b"\0\1\2\3\4", [], "binary"),
        (b"x" * 3000, [], "context is 2,048"),
        (b"x" * 3_000_000, [], "context of 2,048"),
        (b"x", ["-q", "y" * 3000], "context is 2,048"),
        (b"x", ["-q", " "], "question is empty"),
        (b"x", ["--format", "int3"], "Unknown format"),
        (b"x", ["--dtype", "int8"], "Unknown dtype"),
        (b"x", ["--store", "x", "--no-store"], "contradict"),
        (b"x", ["--store", "nonesuch://x"], "Cannot use the store"),
        (b"x", ["--device", "abacus"], "not available"),
        (b"x", ["--model", "./nowhere"], "not a folder"),
        (b"x", ["--model", "not a/model/name"], "Cannot load the model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gives_one_line(cli, chat_model, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    code, out, err = cli("ask", tmp_path / "file", "--model", chat_model, "-q", "Why?", *options)
    assert (code, out) == (1, "")
    assert err.startswith("error: ")
    assert err.count("\n") == 1
    assert message in err


def test_pickled_weights_are_refused(cli, tmp_path, document):
    folder = save_chat_model(tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    torch.save({}, tmp_path / "model/pytorch_model.bin")
    code, _, err = cli("ask", document, "--model", folder, "-q", "Why?")
    assert code == 1
    assert "safetensors" in err


def test_help_imports_nothing_heavy():
    commands = ["", "ask", "batch", "calibrate", "eval", "store"]
    program = f"""
import contextlib, kvfold.cli
for command in {commands}:
    with contextlib.suppress(SystemExit):
        kvfold.cli.main([*command.split(), "-h"])
"""
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", program], capture_output=True, text=True)
    assert re.findall(r"Usage: kvfold ([a-z]*)", done.stdout) == commands
    assert not [name for name in ("torch", "numpy", "pydantic", "rich") if f" {name}" in done.stderr]


@pytest.mark.parametrize("options", [[], ["--format", "int4"], ["--evict", "kvzip", "--compression-ratio", 0.5]])
def test_a_second_run_reads_nothing(cli, chat_model, document, options):
    command = "ask", document, "--model", chat_model, "--max-new-tokens", 4, "--json", "-q", "When?", *options
    cold, warm, unstored = (cli(*command, *more) for more in ([], [], ["--no-store"]))
    results = [json.loads(out) for _, out, _ in (cold, warm, unstored)]
    assert [result["cache"].pop("reused_tokens") for result in results] == [0, len(f"user: {TEXT.strip()}\n\n"), 0]
    assert all((result["answer"], result["cache"]) == (results[0]["answer"], results[0]["cache"]) for result in results)
    assert os.environ["KVFOLD_STORE"] in cold[2]
    assert "--no-store" in cold[2]
    assert "Keeping" not in unstored[2]


@pytest.mark.parametrize(
    ("family", "setting"), [("llama", "int4+kvzip:0.5"), ("mistral", "int8"), ("qwen3_5_text", "int8")]
)
def test_a_second_question_computes_only_its_own_tokens(cli, tmp_path, document, monkeypatch, family, setting):
    command = (
        "ask",
        document,
        "--model",
        save_chat_model(tmp_path / "model", family),
        "-s",
        setting,
        "--max-new-tokens",
        1,
    )
    computed, plan = [], step.Step.__init__

    def counting(self, feeds, *others):
        if feeds[0].sequence.length:  # attach() tries two tokens of its own
            computed.append(len(feeds[0].ids) // TOKEN_BYTES)
        plan(self, feeds, *others)

    monkeypatch.setattr(step.Step, "__init__", counting)
    cli(*command, "-q", "When?", "-q", "How often?")
    assert computed[-1] == len(f"{prompts.END_OF_DOCUMENTS}How often?|assistant: ")
    computed.clear()
    assert json.loads(cli(*command, "--json", "-q", "Why?")[1])["cache"]["reused_tokens"] > len(TEXT)
    assert computed == [len(f"{prompts.END_OF_DOCUMENTS}Why?|assistant: ")]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not move their cache folder")
def test_the_default_store_is_bounded_and_in_the_cache_folder(cli, chat_model, document, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("KVFOLD_STORE")
    _, _, err = cli("ask", document, "--model", chat_model, "--max-new-tokens", 1, "-q", "When?")
    assert f"{tmp_path / 'cache/kvfold'}, up to 5.0 GB" in err
    assert list((tmp_path / "cache/kvfold").rglob("*.block"))


def reused_tokens(cli, model, *files):
    code, out, _ = cli("ask", *files, "--model", model, "--max-new-tokens", 1, "--json", "-q", "When?")
    assert code == 0
    return json.loads(out)["cache"]["reused_tokens"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_adding_a_file_reuses_what_was_read(cli, tmp_path, document, family):
    model, folder = save_chat_model(tmp_path / "model", family), tmp_path / "papers"
    folder.mkdir()
    assert reused_tokens(cli, model, document) == 0
    for count, name in enumerate(("m.txt", "a.txt", "z.txt"), 1):
        (folder / name).write_text(name + TEXT)
        assert reused_tokens(cli, model, document, folder) > count * len(TEXT)


def test_another_day_reuses_what_was_read(cli, tmp_path, document, monkeypatch):
    model, template = save_chat_model(tmp_path / "model"), tmp_path / "model/chat_template.jinja"
    template.write_text("Today is {{ strftime_now('%d %b %Y') }}. " + template.read_text())
    assert reused_tokens(cli, model, document) == 0
    monkeypatch.setattr(prompts, "_now", lambda: datetime(2099, 1, 1))
    assert reused_tokens(cli, model, document) > len(TEXT)


def test_a_text_beyond_the_context_is_refused_before_the_weights_load(cli, tmp_path):
    model = save_chat_model(tmp_path / "model", max_position_embeddings=2048)
    (tmp_path / "model/model.safetensors").unlink()
    for name, length in (("small.txt", 1000), ("large.txt", 2996)):
        (tmp_path / name).write_text("x" * length)
    code, _, err = cli("ask", tmp_path / "small.txt", tmp_path / "large.txt", "--model", model, "-q", "Why?")
    assert code == 1
    assert "large.txt 2,996 (75%); small.txt 1,000 (25%); the question 4 (0%)" in err
    (tmp_path / "jobs.csv").write_text("file,question\nlarge.txt,Why?\n")
    code, _, err = cli("batch", tmp_path / "jobs.csv", "--model", model, "-o", tmp_path / "out")
    assert (code, "large.txt 2,996 (100%)" in err) == (0, True)
