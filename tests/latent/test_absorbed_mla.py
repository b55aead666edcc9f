"""Models with real multi-head latent attention. tests/hf/test_modes.py checks their logits in every mode."""

import copy
import warnings

import pytest
import torch
from models import assert_close, assert_same, build, generate, logits, pair, prompt
from oracle import FORMATS
from torch import nn

import kvfold

MODELS = ["deepseek_v2", "deepseek_v3", "kimi_linear"]


def attention_modules(model):
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")]


class Doubled(nn.Module):
    """Like an adapter, it has the inner weight and gives another result."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.weight = inner, inner.weight

    def forward(self, x):
        return 2 * self.inner(x)


def altered(family, change):
    stock = build(family)
    for module in attention_modules(stock):
        if change == "wrapped":
            module.kv_b_proj = Doubled(module.kv_b_proj)
        else:
            module.kv_b_proj.register_forward_hook(lambda module, args, output: 2 * output)
    return stock, kvfold.attach(copy.deepcopy(stock))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", MODELS)
def test_only_the_first_pass_expands_anything(family, format, monkeypatch):
    model, expanded, linear = pair(family)[1], [], nn.functional.linear
    weights = [module.kv_b_proj.weight for module in attention_modules(model)]

    def watched(x, weight, bias=None):  # a hook on the module would stop it from being absorbed
        if any(weight is other for other in weights):
            expanded.append(x.shape[-2])
        return linear(x, weight, bias)

    monkeypatch.setenv("KVFOLD_NO_LINEAR", "1")
    monkeypatch.setattr(nn.functional, "linear", watched)
    monkeypatch.setattr("kvfold.cache.history.History.decode", None)
    cache = kvfold.Cache(model, format, backend="cpu")
    generate(model, prompt(90), cache, num_beams=2, prefill_chunk_size=40)
    assert (expanded, cache.get_seq_length()) == ([40] * len(weights), 95)


@pytest.mark.parametrize("mode", ["greedy", "padded beams"])
@pytest.mark.parametrize("change", ["wrapped", "hooked"])
@pytest.mark.parametrize("family", MODELS)
def test_a_projection_that_cannot_be_absorbed_is_right_and_warns_once(family, change, mode):
    (stock, model), ids = altered(family, change), prompt(70, 1 if mode == "greedy" else 2)
    mask, options = torch.ones_like(ids), {} if mode == "greedy" else {"num_beams": 2}
    mask[1:, :45] = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = generate(model, ids, kvfold.Cache(model, "exact"), mask, prefill_chunk_size=30, **options)
    assert_same(actual, generate(stock, ids, None, mask, **options), 2e-4)
    assert sum("kv_b_proj" in str(warning.message) for warning in caught) == 1


def test_eviction_is_refused_where_the_projection_cannot_be_absorbed():
    model = altered("deepseek_v3", "wrapped")[1]
    cache = kvfold.Cache(model, evict=kvfold.SnapKV(0.5))
    with pytest.raises(kvfold.InvalidInput, match="Leave out evict="):
        logits(model, prompt(200), cache)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("policy", [kvfold.SnapKV, kvfold.H2O, kvfold.KeyDiff, kvfold.StreamingLLM])
@pytest.mark.parametrize("family", MODELS[:2])
def test_evicted_latents_equal_a_stock_cache_of_the_same_tokens(family, policy):
    (stock, model), ids = pair(family), prompt(301)
    cache, whole = kvfold.Cache(model, "exact", policy(0.5)), kvfold.Cache(model, "exact")
    for each in (cache, whole):
        kvfold.prefill(model, ids[:, :300], each)
    with torch.no_grad():
        dense = stock(ids[:, :300]).cache
    for index, layer in enumerate(dense.layers):
        (kept,) = cache.held_positions(index)
        assert len(kept) == 150
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    assert cache.nbytes < 0.65 * whole.nbytes
    expected = logits(stock, ids[:, 300:], dense, position_ids=torch.tensor([[300]]))
    assert_close(logits(model, ids[:, 300:], cache), expected)


def test_int8_latents_hold_1_9_times_fewer_bytes_than_bfloat16():
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = kvfold.attach(build("deepseek_v2", num_hidden_layers=1, **sizes).bfloat16())
    cache = kvfold.Cache(model, "int8")
    logits(model, prompt(8192), cache, logits_to_keep=1)
    assert cache.stats().uncompressed_nbytes == 8192 * (512 + 64) * 2 >= 1.9 * cache.nbytes
