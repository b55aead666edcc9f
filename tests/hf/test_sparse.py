"""Sparse attention under a model. A random model has no sparsity to find, so these tests are about all the rest."""

import random
from functools import partial

import interrupts
import models
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import assert_close, assert_same, generate, logits, pair, prompt
from oracle import ALL_FORMATS, assert_no_leaks, histories, relative_error

import kvfold
from kvfold import Cache, Engine, InvalidInput, Request, Sampling
from kvfold.cache.bundling import bundled
from kvfold.cache.clusters import Clusters
from kvfold.calibration.fit import fit_projections
from kvfold.calibration.moments import measure_moments
from kvfold.setting import Setting
from kvfold.storage.projections import serialise_projections

IDS = prompt(2400)
FIRST_BUNDLE = 16 + 1024 + 128  # tokens, in an integer format


def read(model, setting, ids=IDS, **options):
    return kvfold.prefill(model, ids, Cache.from_setting(model, setting, **options))


def bundles(cache, row=0):
    return [history.clusters.bundles if history.clusters else 0 for history in histories(cache, row)]


@pytest.fixture(scope="module")
def model():
    return kvfold.attach(models.build("llama"))


@pytest.fixture(scope="module")
def cache(model):
    return read(model, "int4+sparse")


def test_settings_are_spelled_and_checked(model):
    for text in ("int4+sparse", "int8,int4+sparse:0.1", "exact+sparse:0.0"):
        assert str(Setting.parse(text)) == text
    assert Setting.parse("Sparse:0.3") == Setting.parse("int8+sparse")
    assert [Cache(model, sparse=x).stats().sparse for x in (True, False, 1, 0)] == [0.3, None, 1.0, 0.0]
    for wrong in (
        "sparse:-1",
        "sparse:nan",
        "sparse:inf",
        "sparse:x",
        "sparse+sparse:1",
        "sparse+h2o:0.5",
        "think:0.4+sparse",
    ):
        with pytest.raises(InvalidInput, match=r"[sS]parse"):
            Setting.parse(wrong)
    with pytest.raises(InvalidInput, match=r"format .spares"):
        Setting.parse("int4+spares")
    with pytest.raises(InvalidInput, match="rules out eviction"):
        Cache(model, evict=kvfold.H2O(0.5), sparse=True)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_threshold_of_0_reads_everything_and_another_does_not(model, format):
    caches = plain, everything, sparse = [Cache.from_setting(model, format + x) for x in ("", "+sparse:0", "+sparse:1")]
    for cache in caches:
        logits(model, IDS[:, :1300], cache)  # one pass is exact, so that all hold the same codes
    expected, actual, rough = (logits(model, IDS[:, -1:], cache) for cache in caches)
    assert relative_error(actual, expected) < (0.03 if format in ("int4", "int2") else 1e-3)  # 8-bit arithmetic
    assert 0 < relative_error(rough, expected) < 0.5
    assert plain.stats().read_fraction == everything.stats().read_fraction == 1
    assert (1300 - 1024) / 1300 - 1e-6 <= sparse.stats().read_fraction < 1
    assert sparse.stats().tokens_held == 1301
    assert plain.nbytes < sparse.nbytes < 1.2 * plain.nbytes


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text", "deepseek_v3", "gpt_oss"])
def test_other_kinds_of_layer_agree_with_the_reference(family):
    model, ids = pair(family)[1], IDS[:, :1300]
    ours, reference = (read(model, "exact+sparse:1", ids, backend=name) for name in ("cpu", "torch"))
    assert bundles(ours) == bundles(reference) == [int(not x.spec.window) for x in histories(ours)]
    expected = logits(model, ids[:, :5], read(model, "exact", ids))
    assert_close(logits(model, ids[:, :5], read(model, "exact+sparse:0", ids)), expected)
    assert_close(logits(model, ids[:, :5], ours), logits(model, ids[:, :5], reference), 0.05)
    assert ours.stats().read_fraction == pytest.approx(reference.stats().read_fraction, abs=0.1)
    assert ours.stats().read_fraction < 1


def test_generate_reads_a_long_prompt_sparsely_and_in_padded_batches(model, monkeypatch):
    ids, mask = prompt(2000, 2), torch.ones(2, 2000, dtype=torch.long)
    mask[1, :1500] = 0
    assert_same(
        generate(model, ids, Cache(model, "exact", sparse=0), mask), generate(model, ids, Cache(model, "exact"), mask)
    )
    thresholds, span = [], Clusters.span
    monkeypatch.setattr(Clusters, "span", lambda self, x, *rest: thresholds.append(x) or span(self, x, *rest))
    together = generate(model, ids, cache := Cache(model, "exact", sparse=True), mask)
    assert min(thresholds) < max(thresholds) == 0.3
    assert (bundles(cache, 0), bundles(cache, 1)) == ([1, 1], [0, 0])
    assert_close(together[1][:, :1], generate(model, ids[:1], Cache(model, "exact", sparse=True))[1], 1e-3)
    assert generate(model, ids[:1], Cache(model, sparse=True), num_beams=2)[0].shape == (1, 2006)


def test_a_history_that_is_short_for_its_model_gets_a_lower_threshold(monkeypatch):
    wide, thresholds, span = kvfold.attach(models.build("llama", hidden_size=256)), [], Clusters.span
    caches = [read(wide, "int4+sparse", IDS[:, :tokens]) for tokens in (1300, 2400)]
    monkeypatch.setattr(Clusters, "span", lambda self, x, *rest: thresholds.append(x) or span(self, x, *rest))
    for cache, expected in zip(caches, (0.3 * 1024 / (6 * 256), 0.3), strict=True):
        for count, share in ((1, 1), (2, 0.9)):
            logits(wide, IDS[:, :count], cache)
            assert thresholds[-1] == pytest.approx(expected * share)


@settings(max_examples=10)
@given(st.sampled_from([1, 16, 500, 1040, 1100, FIRST_BUNDLE - 1, FIRST_BUNDLE, 2064, 2191, 2192, 2399]))
def test_a_crop_keeps_the_very_codes_and_leaves_forks_alone(model, cache, kept):
    before, cropped, plain = [x.decode() for x in histories(cache)], cache.fork(), cache.fork()
    plain.state.rows = plain.state.rows._replace(
        sequences=[
            x._replace(histories=tuple(bundled(h.with_bundles(0).crop(kept)) for h in x.histories))
            for x in plain.state.rows.sequences
        ]
    )
    for each in (cropped, plain):
        each.crop(kept - 2400)
    for ours, theirs in zip(histories(cropped), histories(plain), strict=True):
        assert all(map(torch.equal, ours.decode(), theirs.decode()))
    assert torch.equal(logits(model, IDS[:, :1], cropped), logits(model, IDS[:, :1], plain))
    assert bundles(cropped) == [max(kept + 1 - 144, 0) // 1024] * 2
    for ours, theirs in zip(histories(cache), before, strict=True):
        assert all(map(torch.equal, ours.decode(), theirs))


@pytest.mark.parametrize("kept", [2400, 1500])
def test_a_saved_cache_goes_on_alike_and_its_rows_still_share(model, cache, tmp_path, kept):
    ours = cache.fork()
    ours.crop(kept - 2400)
    ours.batch_repeat_interleave(2)
    ours.save(tmp_path / "file")
    loaded = Cache.load(tmp_path / "file", model)
    assert loaded.nbytes < 1.1 * ours.nbytes
    assert (loaded.stats().sparse, loaded.stats().read_fraction) == (0.3, 1)
    assert torch.equal(logits(model, prompt(3, 2), loaded), logits(model, prompt(3, 2), ours))
    assert_no_leaks(loaded.state.settings.pools, loaded)


def test_a_file_holds_the_same_pages_as_without(model, tmp_path):
    from safetensors.torch import load_file

    for name in ("int4", "int4+sparse"):
        logits(model, IDS, cache := Cache.from_setting(model, name))  # in one pass, which is exact
        cache.save(tmp_path / name)
    assert bundles(cache) == [2, 2]
    plain, sparse = (load_file(tmp_path / name) for name in ("int4", "int4+sparse"))
    assert all(torch.equal(plain[name], sparse[name]) for name in plain if name.startswith("layers"))


def test_a_stored_prefix_is_reused_only_under_its_own_setting(model, tmp_path):
    store = kvfold.PrefixStore(tmp_path)
    first, second, other = (store.prefill(model, IDS, setting=x) for x in ("int8+sparse", "int8+sparse", "int8"))
    assert [x.stats().reused_tokens for x in (first, second, other)] == [0, 2399, 0]
    assert torch.equal(logits(model, IDS[:, :1], first.fork()), logits(model, IDS[:, :1], second))
    shorter = kvfold.PrefixStore(tmp_path).prefill(model, IDS[:, :1700], sparse=True)
    first.crop(-700)
    assert shorter.stats().reused_tokens == 1699
    assert torch.equal(logits(model, IDS[:, :1], first), logits(model, IDS[:, :1], shorter))


def test_a_question_that_is_cropped_off_leaves_no_trace(model):
    cache = read(model, "int4+sparse", IDS[:, : 1024 + FIRST_BUNDLE - 5])
    first = logits(model, IDS[:, :20], cache)
    assert bundles(cache) == [2, 2]
    cache.crop(-20)
    assert torch.equal(logits(model, IDS[:, :20], cache), first)


def test_any_run_of_reads_crops_and_forks_holds_the_right_tokens(model):
    rng, pairs = random.Random(0), [(Cache(model, "exact"), Cache(model, "exact", sparse=0))]
    for step in range(40):
        both = rng.choice(pairs)
        length = both[0].get_seq_length()
        if rng.random() < 0.2:
            pairs.append(tuple(cache.fork() for cache in both))
        elif length > 2000 or (length and rng.random() < 0.2):
            for cache in both if (count := rng.choice([1, 130, 900, 1500])) < length else ():
                cache.crop(-count)
        else:
            ids = prompt(rng.choice([1, 60, 600, 1100]), seed=step)
            assert_close(*(logits(model, ids, cache) for cache in both))
    assert any(bundles(sparse)[0] for _, sparse in pairs)
    assert_no_leaks(pairs[0][1].state.settings.pools, *(sparse for _, sparse in pairs))


@pytest.mark.parametrize("cropped", [0, 1300])
def test_an_interrupt_while_clusters_change_loses_nothing(model, cropped):
    cache = read(model, "int8+sparse", IDS[:, : 1024 + FIRST_BUNDLE - 1])
    cache.crop(-cropped)
    expected = logits(model, IDS[:, :2], cache.fork())
    lines = interrupts.at_line(partial(logits, model, IDS[:, :2], cache.fork()))[1]
    points = [x for x in interrupts.every_point(lines) if lines[x][0].endswith(("clusters.py", "history.py"))]
    for point in points[::4]:
        if interrupts.at_line(partial(logits, model, IDS[:, :2], fork := cache.fork()), point)[0]:
            assert torch.equal(logits(model, IDS[:, :2], fork), expected)


def test_fitted_latents_are_clustered_by_their_narrow_keys(model, tmp_path):
    (path := tmp_path / "file").write_bytes(
        serialise_projections(fit_projections(measure_moments(model, prompt(90, 3).tolist()), 0.5))
    )
    results = []
    for options in ({}, {"sparse": 0}, {"sparse": 1}, {"sparse": 1, "backend": "torch"}):
        logits(model, IDS[:, :1300], cache := Cache(model, "exact", latent=path, **options))
        results.append(logits(model, IDS[:, :1], cache))
    assert_close(results[1], results[0])
    with Engine(model, None, f"int8+sparse+latent:{path}") as engine:  # drafts would change its last bits
        engine.generate(Request([70] * 90, 9, Sampling(logit_bias={70: 100})))
        assert engine.stats().drafted_tokens == 0
    assert relative_error(results[2], results[3]) < 0.2 * relative_error(results[2], results[0])


@pytest.mark.parametrize(("length", "kept"), [(2400, 2400), (2150, 2150), (2200, 2150)])
def test_forks_share_their_clusters_even_if_those_come_later(model, length, kept):
    whole = read(model, "int4+sparse", IDS[:, :length])
    (base := whole.fork()).crop(kept - length)
    forks = [base.fork() for _ in range(4)]
    results = [logits(model, IDS[:, :50], fork) for fork in forks]
    assert all(torch.equal(x, results[0]) for x in results)
    assert bundles(forks[-1]) == [2, 2]
    assert len({fork.state.rows.sequences[0].histories[0].clusters.pages.table for fork in forks}) == 1
    base.crop(1950 - kept)
    logits(model, IDS[:, :300], base)
    assert not torch.equal(*(histories(x)[0].decode()[0][:, :2060] for x in (base, forks[0])))


@pytest.mark.parametrize("made", [0, 1])
def test_without_room_for_a_bundle_its_tokens_are_read_whole(model, tmp_path, made):
    logits(model, IDS, plain := Cache(model))
    logits(model, IDS, whole := Cache(model, sparse=0))
    limit = plain.nbytes + (whole.nbytes - plain.nbytes) * (1 + 2 * made) // 4
    logits(model, IDS, tight := Cache(model, max_bytes=limit, sparse=0))
    tight.save(tmp_path / "file")
    expected = logits(model, IDS[:, :1], plain)
    for cache in (tight, Cache.load(tmp_path / "file", model, max_bytes=limit)):
        assert_close(logits(model, IDS[:, :1], cache), expected, 0.01)
        assert bundles(cache) == [made] * 2
    tight.state.settings.pools.budget.limit = None
    assert_close(logits(model, IDS[:, :1], tight), logits(model, IDS[:, :1], plain), 0.01)
    assert bundles(tight) == [2, 2]
    assert_no_leaks(tight.state.settings.pools, tight)


def test_the_engine_drops_idle_prefixes_for_a_bundle_and_never_an_answer(model, cache):
    def answer(engine, seed):
        return engine.generate(Request(prompt(2180, seed=seed)[0].tolist(), 30, min_new_tokens=30, logprobs=0)).choices

    with Engine(model, None, "int4+sparse") as engine:
        expected = answer(engine, 1)
    with Engine(model, None, "int4+sparse", max_bytes=2 * cache.nbytes) as engine:
        assert [answer(engine, seed) for seed in (0, 1)][1] == expected
    with Engine(model, None, "int4+sparse", max_bytes=cache.nbytes * 11 // 10) as engine:
        assert len(answer(engine, 1)[0].token_ids) == 30


def test_a_backend_without_it_reads_everything_and_says_so(model, monkeypatch):
    monkeypatch.setattr("kvfold.backends.cpu.NativeBackend.has_sparse", False)
    plain, sparse = (read(model, setting, IDS[:, :1300]) for setting in ("int8", "int8+sparse"))
    assert torch.equal(logits(model, IDS[:, :1], sparse), logits(model, IDS[:, :1], plain))
    assert sparse.stats().read_fraction == 1
    assert "cpu has no sparse attention" in sparse.stats().sparse_fallback in repr(sparse)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_engine_drafts_across_a_new_bundle_and_changes_no_answer(family):
    model, few = pair(family)[1], dict.fromkeys((70, 71, 72), 9)
    tokens = IDS[0, : 1024 + FIRST_BUNDLE - 50].tolist() + [70, 71, 72, 70, 71, 70] * 5
    requests, results = (
        [Request(x, 40, Sampling(logit_bias=few), logprobs=1) for x in (tokens, tokens[:1500] + tokens[-30:])],
        [],
    )
    for draft in (True, False):
        with Engine(model, None, "int4+sparse", draft=draft) as engine:
            results.append([engine.generate(request).choices for request in requests])
            assert engine.stats().accepted_tokens > 10 or not draft
    assert results[0] == results[1]
