"""A pass borrows faster kernels for the model's linear layers, and leaves no trace."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import assert_close, build, logits, prompt

import kvfold
from kvfold import _native
from kvfold.backends.cpu.linear import MAX_ROWS, is_faster
from kvfold.hf.overrides import own_forward

pytestmark = pytest.mark.skipif(not is_faster(1), reason="this processor's build leaves linear layers to PyTorch")
LAYERS = 15


@pytest.fixture
def model():
    return kvfold.attach(build("llama"))


@pytest.fixture
def calls(model, monkeypatch):
    made, kernel = [], _native.linear
    monkeypatch.setattr(_native, "linear", lambda *arguments: made.append(kernel(*arguments)))
    return made


def replaced(model):
    return [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear) and own_forward(layer)]


def test_only_a_short_pass_on_the_cpu_backend_uses_the_native_one(model, calls, monkeypatch):
    expected = logits(model, prompt(5))
    logits(model, prompt(5), kvfold.Cache(model, backend="torch"))
    logits(model, prompt(MAX_ROWS, 2), kvfold.Cache(model))
    with monkeypatch.context() as patch:
        patch.setenv("KVFOLD_NO_LINEAR", "1")
        logits(model, prompt(5), kvfold.Cache(model))
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Linear, "forward", lambda layer, x: x @ layer.weight.T)
        logits(model, prompt(5), kvfold.Cache(model))
    assert not calls
    assert_close(logits(model, prompt(5), kvfold.Cache(model)), expected)
    assert len(calls) == LAYERS
    assert not replaced(model)


def test_a_failed_pass_gives_the_layers_back(model, calls):
    def interrupt(*_):
        raise KeyboardInterrupt

    model.lm_head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        logits(model, prompt(5), kvfold.Cache(model))
    assert len(calls) == LAYERS
    assert not replaced(model)


def test_changes_to_the_layers_are_honoured(model, calls):
    mlp = model.model.layers[0].mlp
    own = mlp.up_proj.forward = lambda x: 2 * x
    mlp.down_proj = torch.nn.Linear(64, 64)
    mlp.gate_proj.weight = torch.nn.Parameter(torch.randn(64, 64))
    torch.nn.utils.parametrizations.weight_norm(model.lm_head)
    assert_close(logits(model, prompt(5), kvfold.Cache(model)), logits(model, prompt(5)))
    assert calls
    assert replaced(model) == [mlp.up_proj]
    assert mlp.up_proj.forward is own


def test_passes_of_other_threads_meanwhile(model, calls):
    def meanwhile(*_):
        hook.remove()
        before = len(calls)
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(logits, model, prompt(5)).result(), expected)
            assert len(calls) == before
            assert_close(pool.submit(logits, model, prompt(5), kvfold.Cache(model)).result(), expected)

    expected, hook = logits(model, prompt(5)), model.model.layers[0].register_forward_hook(meanwhile)
    assert_close(logits(model, prompt(5), kvfold.Cache(model)), expected)
    assert len(calls) == 2 * LAYERS
    assert not replaced(model)


def test_a_compiled_part_stays_one_graph(model, calls):
    expected = logits(model, prompt(5))
    model.model.layers[0].mlp.compile(backend="eager", fullgraph=True)
    for _ in range(2):
        assert_close(logits(model, prompt(5), kvfold.Cache(model)), expected)
    assert len(calls) == 2 * (LAYERS - 3)
