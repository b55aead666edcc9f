import gc
import io
import os
import signal
import sys
import uuid
from collections import defaultdict

import pytest
import torch
from hypothesis import HealthCheck, settings

from kvfold import _native

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it once, when something first imports it

os.environ["KVFOLD_MODEL"] = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the commands' own default is a large download

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _fresh_models():
    """Asking for attentions or hidden states leaves transformers' hooks on a model, so no two files share one."""
    if models := sys.modules.get("models"):
        models.pair.cache_clear()


@pytest.fixture(autouse=True, scope="module")
def _frozen_libraries():
    """A full collection would take half a second to walk their objects. Some tests unfreeze them again."""
    if gc.get_freeze_count() < 10_000:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def _private_store(monkeypatch, tmp_path_factory):
    """Keeps the commands out of the user's cache folder."""
    monkeypatch.setenv("KVFOLD_STORE", str(tmp_path_factory.getbasetemp() / "stores" / uuid.uuid4().hex))


@pytest.fixture(params=_native.supported_builds())
def build(request):
    """Each native build that this processor runs."""
    before = _native.current_build()
    _native.select_build(request.param)
    yield request.param
    _native.select_build(before)


@pytest.fixture(params=["torch", *_native.supported_builds()])
def backend(request):
    """The reference, and the cpu backend under each build."""
    before = _native.current_build()
    if request.param != "torch":
        _native.select_build(request.param)
    yield "torch" if request.param == "torch" else "cpu"
    _native.select_build(before)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The folder of a tiny model with a tokenizer."""
    from models import save_chat_model

    return save_chat_model(tmp_path_factory.mktemp("chat"), max_position_embeddings=2048)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The folder of a tiny model with a processor of images."""
    from models import save_vision_model

    return save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, and returns its exit code, standard output and standard error."""
    from kvfold.cli import main

    def run(*arguments, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `thinned(n)`, all but one case in n are slow. Those left lie on diagonals of its grid of
    parameters, so that each value of one still meets many values of the others."""
    places = defaultdict(dict)
    for item in items:
        if marker := item.get_closest_marker("thinned"):
            seen = [(places[item.function, name], id(value)) for name, value in item.callspec.params.items()]
            if sum(known.setdefault(value, len(known)) for known, value in seen) % marker.args[0]:
                item.add_marker(pytest.mark.slow)
