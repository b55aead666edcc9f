"""`kvfold ask --server`."""

import json
import socket
import subprocess
import sys

import pytest
from models import save_chat_model, save_vision_model
from PIL import Image
from servers import scripted_service, serving

from kvfold.errors import OutOfPages
from kvfold.hf.loading import load_model, load_processor, load_tokenizer
from kvfold.server.service import Service
from kvfold.serving.engine import Engine
from kvfold.serving.requests import QueueFull, Sampling

TEXT = "The harbour opens at six. Boats leave every hour. " * 25


@pytest.fixture(scope="module")
def running():
    with serving(scripted_service(), api_key="secret") as running:
        yield running


@pytest.fixture
def server(running, monkeypatch):
    running.engine.reset()
    monkeypatch.setenv("KVFOLD_API_KEY", "secret")
    return running


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_server_gives_the_local_answers_and_reads_the_text_once(cli, tmp_path, family):
    folder = save_chat_model(tmp_path / "model", family)
    (tmp_path / "harbour.txt").write_text(TEXT)
    model, tokenizer = load_model(folder), load_tokenizer(folder)
    command = "ask", tmp_path / "harbour.txt", "--system", "Be brief.", "--max-new-tokens", 5, "--json"
    with serving(Service(Engine(model, tokenizer, "exact"), model, tokenizer, "tiny")) as server:
        for flags, typed in ((["-q", "When?", "-q", "How often?"], ""), ([], "Where?\nAnd then?\n")):
            here, there = (
                [json.loads(line) for line in cli(*command, *flags, *where, stdin=typed)[1].splitlines()]
                for where in (["--model", folder, "-s", "exact"], ["--server", server.url])
            )
            assert [(x["answer"], x["new_tokens"]) for x in there] == [(x["answer"], x["new_tokens"]) for x in here]
            assert there[1]["cache"]["reused_tokens"] >= len(f"system: Be brief.|user: {TEXT.strip()}")


def test_it_imports_no_torch_and_keeps_reasoning_apart(server):
    server.engine.script = "So.\n</think>\n\nAt \x1b six. "
    flags = "--server", f"127.0.0.1:{server.port}/v1/", "--thinking", "--top-k=3", "--seed=1", "-q", "When?"
    command = [sys.executable, "-X", "importtime", "-m", "kvfold", "ask", *flags]
    done = subprocess.run(command, input=TEXT, capture_output=True, text=True)
    assert (done.stdout, "Thinking: So.\n" in done.stderr) == ("At \\x1b six.\n", True)
    assert not [name for name in ("torch", "transformers", "numpy") if f" {name}" in done.stderr]
    assert server.engine.requests[0].sampling == Sampling(temperature=1.0, top_k=3, seed=1)


def test_every_failure_is_one_line(cli, server):
    def failure(*flags, url=server.url):
        code, _, err = cli("ask", "--server", url, "-q", "When?", *flags, stdin=TEXT)
        assert (code, err.splitlines()[-1][:7]) == (1, "error: ")
        return err

    assert "wants its API key" in failure("--api-key", "wrong")
    assert "printable ASCII" in failure("--api-key", "a\nb")
    assert "has tiny, and not other" in failure("--model", "other")
    assert "(404)" in failure(url=f"{server.url}/elsewhere")
    for url in ("", "ftp://127.0.0.1", "http://127.0.0.1:port", f"http://me:secret@127.0.0.1:{server.port}"):
        assert "plain address" in failure(url=url)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Check that kvfold serve is running" in failure(url=f"127.0.0.1:{closed.getsockname()[1]}")
    server.engine.ending = OutOfPages("No room.")
    assert "The server failed: No room." in failure()
    server.engine.refusal = QueueFull("Too many.")
    assert "(429): Too many." in failure()


def test_images_get_the_local_answer(cli, tmp_path):
    folder, picture = save_vision_model(tmp_path / "model"), tmp_path / "gradient.png"
    Image.radial_gradient("L").save(picture)
    model, tokenizer = load_model(folder), load_tokenizer(folder)
    service = Service(Engine(model, tokenizer, "exact"), model, tokenizer, "tiny", processor=load_processor(folder))
    command = "ask", "-", picture, "-q", "What?", "--max-new-tokens", 6
    with serving(service) as server:
        there = cli(*command, "--server", server.url, stdin="A picture.")
    assert there[:2] == (0, cli(*command, "--model", folder, "-s", "exact", stdin="A picture.")[1])
    assert there[1].strip()
