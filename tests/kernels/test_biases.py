"""Logit biases and fitted values, from `refit` to attention, against float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ALL_FORMATS, FORMATS, dense_attention, relative_error

import kvfold
from kvfold.backends.base import Asking, AttentionJob, Plan, RowPlan, Softmax
from kvfold.cache.compaction import begin_turn, compact, rebuild, refit
from kvfold.cache.history import History
from kvfold.cache.pools import Pools
from kvfold.cache.ragged import first
from kvfold.cache.spec import Geometry, LayerSpec

WIDTH, HEADS = 20, 2


def empty(pools, format, **options):
    geometry = Geometry(HEADS, WIDTH, WIDTH, torch.float32, torch.float32, torch.device("cpu"))
    return History.empty(LayerSpec.build(pools, geometry, format, fixed_centres=True, **options), (0,))


def step(history, count, softcap=0.0):
    """Appends random tokens. Also returns the error of their attention."""
    queries, (keys, values) = torch.randn(1, 2 * HEADS, count, WIDTH), torch.randn(2, 1, HEADS, count, WIDTH)
    output, (grown, slots) = torch.empty(1, count, 2 * HEADS, WIDTH), history.reserve(count)
    prepared = history.spec.body.backend.prepare(Plan([count], [RowPlan(0, (0,), history.spans(), slots)]))
    prepared.run(0, keys, values, True, Asking(queries, output, None, Softmax(HEADS, False, 0.3, softcap)))
    (old_keys, old_values), biases, expected = history.decode(), history.dense_biases(), []
    for head, held in enumerate(history.held):
        k, v = torch.cat([old_keys[head, :held], keys[0, head]]), torch.cat([old_values[head, :held], values[0, head]])
        b = torch.cat([biases[head, :held], torch.zeros(count)])
        expected.append(
            dense_attention(queries[0, 2 * head : 2 * head + 2], k[None], v[None], 0.3, None, softcap, None, b)
        )
    return grown, relative_error(output[0].transpose(0, 1), torch.cat(expected))


def fitted(backend, format, tokens=300):
    """A ragged history with random biases and some new values, its pools, and those biases."""
    pools = Pools(backend)
    history = compact(
        step(empty(pools, format), tokens)[0], np.random.default_rng(0).random((HEADS, tokens)) < [[0.9], [0.3]]
    )
    present = first(history.held)
    biases = (2 * torch.randn(present.shape)).half().float() * torch.from_numpy(present)
    return (
        refit(history, pools, biases, torch.randn(*present.shape, WIDTH), present & (biases > 0).numpy())[0],
        pools,
        biases,
    )


def check_attention(backend, format, queries, softcap):
    history, _, biases = fitted(backend, format)
    assert torch.equal(history.dense_biases(), biases)
    # The crop frees slots that had biases, and the tokens that take them must have none.
    history, error = step(history.crop(290), queries, softcap)
    assert error < (3e-2 if history.spec.recent_tokens else 2e-3)
    assert not history.dense_biases()[history.dense_positions() >= 290].any()


@settings(max_examples=8)
@given(st.tuples(*[st.sampled_from(ALL_FORMATS)] * 2), st.sampled_from([1, 3, 70]), st.sampled_from([0.0, 2.0]))
def test_attention_adds_the_biases(backend, format, queries, softcap):
    check_attention(backend, format, queries, softcap)


def test_webgpu_adds_the_biases():
    pytest.importorskip("wgpu")
    try:
        check_attention("webgpu", ("int8", "int2"), 3, 2.0)
    except kvfold.BackendUnavailable as error:
        pytest.skip(str(error))


def test_scores_include_the_biases(backend):
    history, _, biases = fitted(backend, ("int8", "int8"))
    queries, weights = torch.randn(1, HEADS, 1, WIDTH), torch.zeros(1, HEADS, 1, biases.shape[1])
    history.spec.body.backend.weigh(AttentionJob(queries, weights, history.spans()), Softmax(HEADS, False, 0.3), False)
    logits = 0.3 * (history.decode()[0] @ queries[0].mT)[..., 0] + biases
    expected = logits.masked_fill(torch.from_numpy(~first(history.held)), -torch.inf).softmax(-1)
    assert relative_error(weights[0, :, 0], expected) < 1e-3


@pytest.mark.parametrize("format", FORMATS)
def test_a_refit_replaces_only_the_chosen_values(format):
    pools = Pools()
    history = step(empty(pools, (format, format)), 150)[0]
    before, values, chosen = (
        history.decode(),
        torch.randn(HEADS, 150, WIDTH),
        np.arange(2 * 150).reshape(2, -1) % 3 == 0,
    )
    biases = torch.zeros(HEADS, 150).index_fill(1, torch.tensor([40]), 1.5)
    changed, _ = refit(history, pools, biases, values, chosen)
    after = changed.decode()
    assert torch.equal(after[0], before[0])
    assert torch.equal(after[1][~chosen], before[1][~chosen])
    assert relative_error(after[1][chosen], values[chosen]) < 0.1
    assert all(map(torch.equal, history.decode(), before)), "a fork keeps its own tokens"
    assert changed.spec.precise is history.spec.precise, "only the body has biases, so only it pays for them"
    assert changed.spec.body.allocator.page_bytes == history.spec.body.allocator.page_bytes + 128


def test_biases_follow_their_tokens():
    history, pools, biases = fitted("cpu", ("int4", "int4"))
    keep = first(history.held) & (np.arange(biases.shape[1]) % 3 > 0)
    blank = empty(pools, ("int4", "int4"))
    rebuilt, _ = rebuild(history, keep, blank.in_spec(blank.spec.with_biases(pools, True, True)), *history.decode())
    for later in (compact(history, keep), begin_turn(compact(history, keep)), rebuilt):
        assert torch.equal(later.dense_biases()[first(later.held)], biases[keep])


def test_a_fit_that_cannot_be_stored_is_refused():
    pools = Pools()
    history, zeros = step(empty(pools, ("int8", "int8")), 30)[0], torch.zeros(HEADS, 30)
    for biases, message in ((zeros + 1e6, "finite"), (zeros + torch.nan, "finite"), (zeros[:, 1:], "each of")):
        with pytest.raises(kvfold.InvalidInput, match=message):
            refit(history, pools, biases)
