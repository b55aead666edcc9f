"""Tiny models on the GPU backends, against the same models on the reference."""

import pytest
import torch
from gpu_helpers import BACKENDS, target_for
from models import build, prompt
from oracle import relative_error

import kvfold


def next_logits(model, cache, ids):
    with torch.no_grad():
        return model(ids.to(model.device), cache=cache).logits[:, -1].cpu()


def tiny(family, device):
    return kvfold.attach(build(family, num_hidden_layers=1).to(device))


@pytest.mark.parametrize("name", ["triton", "webgpu"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_prompt_and_a_step(name, family):
    results = []
    for target in map(target_for, (name, "torch")):
        model = tiny(family, target.device)
        cache = kvfold.Cache(model, "int8", backend=target.backend.name)
        results.append(torch.cat([next_logits(model, cache, ids) for ids in prompt(25).split(24, 1)]))
        assert cache.stats().backend == target.backend.name
    assert relative_error(*results) < 2e-3


@pytest.mark.parametrize("name", ["triton", "webgpu"])
def test_evicted_and_pruned_heads(name):
    results = []
    for target in map(target_for, (name, "torch")):
        model, (head, last) = tiny("llama", target.device), prompt(65).split(64, 1)
        options = {"evict": kvfold.KeyDiff(compression_ratio=0.3), "prune": kvfold.ThinK(compression_ratio=0.25)}
        cache = kvfold.Cache(model, "int8", backend=target.backend.name, **options)
        kvfold.prefill(model, head.to(target.device), cache)
        results.append(next_logits(model, cache, last))
        assert cache.stats().tokens_held < 60
    assert relative_error(*results) < 2e-3


def test_a_saved_cache_loads_on_every_other_backend(target, tmp_path):
    model, (head, last) = tiny("llama", target.device), prompt(57).split(56, 1)
    cache = kvfold.Cache(model, "int4", backend=target.backend.name)
    next_logits(model, cache, head)
    cache.save(tmp_path / "cache.safetensors")
    expected = next_logits(model, cache, last)
    for other in (target_for(name) for name in BACKENDS if name != target.backend.name):
        model = tiny("llama", other.device)
        loaded = kvfold.Cache.load(tmp_path / "cache.safetensors", model, backend=other.backend.name)
        assert loaded.stats().backend == other.backend.name
        assert relative_error(next_logits(model, loaded, last), expected) < 2e-3
