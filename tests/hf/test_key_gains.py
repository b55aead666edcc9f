"""Key channels with large gains cost the integer formats nothing, and other models are stored as before."""

import numpy as np
import pytest
import torch
from models import FAMILIES, assert_close, build, logits, pair, prompt, with_outlying_keys
from oracle import relative_error

import kvfold
from kvfold.formats.gains import Energies, choose_gains
from kvfold.hf.weights.gains import key_gains

PAIRS = [1, 9, 6, 14]
# The options of each family, and whole RoPE pairs of its 16 channels.
CASES = {
    "llama": ({"attention_bias": True}, PAIRS),
    "qwen3": ({}, PAIRS),
    "gemma3_text": ({"sliding_window": 100}, PAIRS),
    "qwen3_5_text": ({}, [0, 2, 11]),  # it turns four channels only
    "cohere": ({"num_key_value_heads": 2}, [2, 3, 10, 11]),  # its pairs are neighbours
}


def outlying(family="llama", gain=16.0):
    options, channels = CASES[family]
    return kvfold.attach(with_outlying_keys(build(family, **options), channels, gain))


def decoded(model, cache):
    """Logits after a prompt: of a chunk, and then of single tokens."""
    return torch.cat([logits(model, part, cache) for part in prompt(150).split([130, 18, 1, 1], 1)][1:], 1)


@pytest.mark.parametrize("family", CASES)
def test_gains_that_are_powers_of_two_are_undone_exactly(family):
    plain, model = outlying(family, 1.0), outlying(family)
    assert_close(decoded(model, kvfold.Cache(model, "int4")), decoded(plain, kvfold.Cache(plain, "int4")), 1e-5)


@pytest.mark.parametrize("gain", [0.05, 3.0, 45.0, 1000.0])
def test_any_gain_costs_little(gain):
    plain, model = outlying(gain=1.0), outlying(gain=gain)
    before, after = prompt(200, 8).split(100, 1)
    ours, usual, exact = (
        logits(x, after, kvfold.prefill(x, before, kvfold.Cache(x, (format, "exact"))))
        for x, format in ((model, "int4"), (plain, "int4"), (plain, "exact"))
    )
    assert relative_error(ours, exact) ** 2 < 1.5 * relative_error(usual, exact) ** 2


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "torch"}, {"evict": kvfold.SnapKV(0.5), "prune": kvfold.ThinK(0.25)}],
    ids=["cpu", "torch", "policies"],
)
@pytest.mark.parametrize("own_code", "01")
def test_every_runner_and_policy_applies_them(options, own_code, monkeypatch):
    monkeypatch.setenv("KVFOLD_NO_LINEAR", own_code)
    plain, model = outlying(gain=1.0), outlying()
    cache = kvfold.Cache(model, "int8", **options)
    assert_close(decoded(model, cache), decoded(plain, kvfold.Cache(plain, "int8", **options)), 1e-5)
    assert (cache.stats().runner == "native") == (own_code == "0" and "backend" not in options)


def test_ordinary_models_have_none():
    assert [family for family in FAMILIES if key_gains(pair(family)[0], range(4))] == []


def test_fused_and_quantised_projections_are_read():
    phi, neox = build("phi3", num_key_value_heads=2), build("gpt_neox")
    with torch.no_grad():
        phi.model.layers[1].self_attn.qkv_proj.weight[[64 + 16 + 3, 64 + 16 + 11]] *= 256
        neox.gpt_neox.layers[1].attention.query_key_value.weight[48 + 16 + 11] *= 256
    for model, expected in ((phi, [[1, 3], [1, 11]]), (neox, [[1, 11]])):
        ((layer, gains),) = key_gains(model, range(2)).arrays.items()
        assert (layer, np.argwhere(gains != 1).tolist(), gains.max()) == (1, expected, 16)
    assert key_gains(kvfold.quantize_weights(outlying(), "int4"), range(2)) == key_gains(outlying(), range(2))


def test_a_bias_or_a_dead_channel_is_no_gain():
    flat = np.ones((1, 16))
    small, large, dead = (np.where(np.arange(16) == 3, x, flat) for x in (1e-4, 1e5, 0))
    assert choose_gains(Energies(flat, flat), Energies(flat, large)) is None
    assert choose_gains(Energies(small, flat), Energies(flat, flat)) is None
    assert choose_gains(Energies(flat, flat), Energies(dead, dead)) is None


def test_a_change_of_weights_is_seen_by_the_next_cache():
    model = outlying(gain=1.0)
    expected = decoded(model, kvfold.Cache(model, "int4"))
    assert_close(decoded(with_outlying_keys(model, PAIRS), kvfold.Cache(model, "int4")), expected, 1e-5)


def test_files_and_the_store_keep_them(tmp_path):
    model, ids = outlying(), prompt(101)
    first = kvfold.PrefixStore(tmp_path / "store").prefill(model, ids, format="int4")
    again = kvfold.PrefixStore(tmp_path / "store").prefill(model, ids, format="int4")
    first.save(tmp_path / "file")
    assert again.stats().reused_tokens == 100
    loaded = kvfold.Cache.load(tmp_path / "file", model)
    expected = logits(model, ids[:, -1:], first)
    assert torch.equal(logits(model, ids[:, -1:], loaded), expected)
    assert torch.equal(logits(model, ids[:, -1:], again), expected)


def test_a_file_without_them_is_read_without_them(tmp_path, monkeypatch):
    model = outlying()
    with monkeypatch.context() as patch:
        patch.setattr("kvfold.hf.caching.cache.key_gains", lambda *_: None)
        cache = kvfold.prefill(model, prompt(100), kvfold.Cache(model, "int8"))
    cache.save(tmp_path / "file")
    assert torch.equal(
        logits(model, prompt(1), kvfold.Cache.load(tmp_path / "file", model)), logits(model, prompt(1), cache)
    )
