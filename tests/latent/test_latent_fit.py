from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import FAMILIES, assert_same, generate, logits, pair, prompt
from oracle import FORMATS, relative_error
from safetensors.torch import load, save

import kvfold
from kvfold.calibration.fit import fit_projections, key_basis, share_ranks
from kvfold.calibration.moments import measure_moments
from kvfold.storage.projections import load_projections, serialise_projections

ORDINARY = [family for family, config in FAMILIES.items() if "kv_lora_rank" not in config]
MODES = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "sampled": {"do_sample": True, "num_return_sequences": 2},
    "chunked": {"prefill_chunk_size": 23},
    "lookup": {"prompt_lookup_num_tokens": 4},
}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    @cache
    def fit(family, ratio):
        path, moments = (
            tmp_path_factory.mktemp("fit") / "file",
            measure_moments(pair(family)[1], prompt(90, 3).tolist()),
        )
        path.write_bytes(serialise_projections(fit_projections(moments, ratio)))
        return path

    return fit


def stepwise(model, ids, cache):
    logits(model, ids[:, :-8], cache)
    return torch.cat([logits(model, token, cache) for token in ids[:, -8:].split(1, 1)], 1)


@pytest.mark.parametrize("family", ORDINARY)
@pytest.mark.parametrize("mode", [*MODES, "padded beams", "warm beams"])
@pytest.mark.thinned(2)
def test_full_rank_gives_the_stock_logits(fitted, family, mode):
    (stock, model), options = pair(family), MODES[mode.split()[-1]]
    ids = prompt(10, 2 if "padded" in mode else 1, seed=0).repeat(1, 9)
    mask, cache = torch.ones_like(ids), kvfold.Cache(model, "exact", latent=fitted(family, 0))
    mask[1:, :31] = 0
    if "warm" in mode:
        kvfold.prefill(model, ids[:, :70], cache, chunk_size=16)
    plain = {} if mode in ("chunked", "lookup") else options
    assert_same(generate(model, ids, cache, mask, new=4, **options), generate(stock, ids, None, mask, new=4, **plain))


def test_narrow_latents_equal_dense_attention_over_projected_history(fitted):
    """The oracle projects a stock cache: all values, and the keys between the first 16 and the recent ones."""
    (stock, model), ids, path = pair("llama"), prompt(129, seed=3), fitted("llama", 0.4)
    cache = kvfold.Cache(model, "exact", latent=path)
    logits(model, ids[:, :128], cache)
    dense = stock(ids[:, :128]).cache

    def narrowing(layer, fit):
        layer.keys, update = layer.keys.detach().clone(), layer.update
        rank = fit.key_rank
        layer.keys[:, :, 16:96] = layer.keys[:, :, 16:96] @ fit.key_basis[..., :rank] @ fit.query_basis[..., :rank].mT

        def narrowed(*args, **options):
            keys, values = update(*args, **options)
            return keys, values @ fit.value_down @ fit.value_up

        layer.update = narrowed

    for index, fit in load_projections(path).items():
        narrowing(dense.layers[index], fit)
    actual = logits(model, ids[:, 128:], cache)
    assert relative_error(actual, logits(stock, ids[:, 128:], dense)) < 1e-4
    assert relative_error(actual, logits(stock, ids)[:, 128:]) > 1e-2


def test_a_higher_ratio_saves_real_bytes_and_loses_more(fitted):
    (stock, model), ids = pair("llama"), prompt(2000, seed=4)
    expected, errors = logits(stock, ids)[:, -8:], []
    for ratio in (0, 0.25, 0.5):
        cache = kvfold.Cache(model, "exact", latent=fitted("llama", ratio))
        errors.append(relative_error(stepwise(model, ids, cache), expected))
        assert cache.nbytes / cache.stats().uncompressed_nbytes == pytest.approx(1.03 - ratio, abs=0.03)
    assert errors[0] < 1e-4 < errors[1] < errors[2]


@pytest.mark.parametrize("format", FORMATS[1:])
def test_latents_take_every_format(fitted, format):
    model, ids = pair("llama")[1], prompt(400, seed=6)
    exact, small = (kvfold.Cache(model, name, latent=fitted("llama", 0.25)) for name in ("exact", format))
    error = relative_error(stepwise(model, ids, small), stepwise(model, ids, exact))
    assert 0 < error < (0.06 if format == "int8" else 0.6)
    assert small.nbytes < 0.45 * exact.nbytes


@pytest.mark.parametrize("policy", [kvfold.SnapKV, kvfold.H2O, kvfold.StreamingLLM, kvfold.PyramidKV])
def test_eviction_at_full_rank_equals_eviction_alone(fitted, policy):
    model, ids = pair("llama")[1], prompt(400, seed=7)
    caches = [kvfold.Cache(model, "exact", policy(0.5), latent=path) for path in (fitted("llama", 0), None)]
    assert relative_error(*(stepwise(model, ids, cache) for cache in caches)) < 1e-4
    assert caches[0].stats().tokens_held == caches[1].stats().tokens_held < 220


@pytest.mark.parametrize("policy", [kvfold.SnapKV, kvfold.H2O, kvfold.KeyDiff])
def test_narrow_latents_quantisation_and_eviction_compose(fitted, policy):
    model, ids, path = pair("llama")[1], prompt(900, seed=8), fitted("llama", 0.5)
    settings = (
        ("int8", policy(0.5), path),
        ("exact", policy(0.5), path),
        ("int8", policy(0.5), None),
        ("int8", None, path),
    )
    caches = [kvfold.Cache(model, format, evict, latent=latent) for format, evict, latent in settings]
    results = [stepwise(model, ids, cache) for cache in caches]
    assert relative_error(results[0], results[1]) < 0.15
    assert all(caches[0].nbytes < other.nbytes for other in caches[1:])


@given(st.integers(0, 1000), st.integers(1, 11))
def test_the_key_basis_is_complete_and_beats_pca_on_logits(seed, rank):
    torch.manual_seed(seed)
    queries, keys = (torch.randn(200, 12).mul(torch.rand(12) * 9).double() @ torch.randn(12, 12).double() for _ in "qk")
    queries[:, 0] = keys[:, 1] = 0
    forth, back, _ = (x[0] for x in key_basis((queries.T @ queries)[None], (keys.T @ keys)[None]))
    exact, leading = queries @ keys.T, torch.linalg.svd(keys).Vh[:rank].T
    assert relative_error(queries @ back @ (keys @ forth).T, exact) < 1e-10
    assert torch.linalg.cond(forth) < 120
    error = relative_error(queries @ back[:, :rank] @ (keys @ forth[:, :rank]).T, exact)
    assert error < relative_error(queries @ leading @ (keys @ leading).T, exact) + 2e-3


def test_rank_goes_where_it_removes_the_most_error():
    flat, steep = torch.ones(2, 16), 0.1 ** torch.arange(16.0).expand(2, -1)
    assert share_ranks([flat, steep, flat / 2], 1 / 3) == [16, 4, 12]
    assert share_ranks([flat, steep[:, :6]], 0) == [16, 6]
    with pytest.raises(kvfold.InvalidInput, match=r"at most 0\.75"):
        share_ranks([flat, steep], 0.8)


def test_samples_are_spread_over_the_context():
    model, firsts = pair("llama")[1], []
    with model.model.rotary_emb.register_forward_hook(
        lambda _, args, options, out: firsts.append(int(options.get("position_ids", args[-1])[0, 0])), with_kwargs=True
    ):
        measure_moments(model, prompt(8, 3).tolist())
    assert firsts == [0, 16380, 32760]


def test_wrong_and_damaged_files_are_refused(fitted, tmp_path):
    model, data = pair("llama")[1], fitted("llama", 0.5).read_bytes()
    tensors, marks = load(data), {"kvfold": "latent", "version": "1"}
    contents = {
        "Cannot read": data[:-9],
        "another kind": save(tensors),
        "newer": save(tensors, marks | {"version": "3"}),
        "out of range": save(tensors | {"layers.0.key_rank": torch.tensor(99)}, marks),
        "do not match": save(tensors | {"layers.1.key_basis": 2 * tensors["layers.1.key_basis"]}, marks),
        "not finite": save(tensors | {"layers.1.value_up": tensors["layers.1.value_up"] / 0}, marks),
        "other layers": fitted("qwen3_5_text", 0).read_bytes(),
        "KV heads": fitted("gpt2", 0).read_bytes(),
    }
    for message, content in contents.items():
        (tmp_path / "latent.safetensors").write_bytes(content)
        with pytest.raises(kvfold.InvalidInput, match=message):
            logits(model, prompt(4), kvfold.Cache(model, latent=tmp_path))
