"""Recurrent state beside attention pages."""

import copy

import pytest
import torch
from models import HYBRIDS, assert_close, assert_same, build, generate, logits, pair, prompt

import kvfold
from kvfold.cache.sequence import unpaged_bytes
from kvfold.hf.attaching import recurrent as delta
from kvfold.hf.model import architecture

pytestmark = pytest.mark.parametrize("family", HYBRIDS)


def states(cache):
    snapshots = [sequence.recurrent.now for sequence in cache.state.rows.sequences]
    return torch.cat([x.flatten() for now in snapshots for state in now.layers.values() for x in state.row(now.row)])


def fed(model, ids, **options):
    cache = kvfold.Cache(model, "exact", **options)
    logits(model, ids, cache)
    return cache


@pytest.mark.parametrize("pieces", [[130], [64, 66], [63, 1, 66], [1] * 130], ids=len)
def test_any_split_gives_the_same_logits_and_states(family, pieces):
    (stock, model), ids = pair(family), prompt(130)
    cache = kvfold.Cache(model, "exact")
    actual, expected = torch.cat([logits(model, part, cache) for part in ids.split(pieces, 1)], 1), logits(stock, ids)
    assert (actual - expected).abs().mean() < 1e-5  # a small error in every logit would pass the next bound
    assert_close(actual, expected, 2e-4)
    assert_close(states(cache), states(fed(model, ids, snapshot_bytes=0)), 2e-4)


@pytest.mark.parametrize("accepted", range(6))
@pytest.mark.parametrize("prefix", [1, 61])
def test_drafts_roll_back(family, accepted, prefix):
    model, ids = pair(family)[1], prompt(prefix + 5)
    cache = fed(model, ids[:, :prefix], snapshot_bytes=0 if prefix == 1 else None)
    cache.activate_past_recording(recurrent_states_to_keep=5)
    logits(model, ids[:, prefix:], cache)
    cache.crop(accepted - 5)
    clean = fed(model, ids[:, : prefix + accepted])
    assert_close(states(cache), states(clean))
    assert_close(logits(model, prompt(3), cache), logits(model, prompt(3), clean))


def test_a_crop_needs_a_snapshot_and_otherwise_changes_nothing(family):
    model, ids = pair(family)[1], prompt(100)
    cache = fed(model, ids, snapshot_interval=32)
    before = cache.stats(), states(cache)
    with pytest.raises(kvfold.InvalidInput, match="last snapshot before that is at 64"):
        cache.crop(-30)
    assert cache.stats() == before[0]
    assert torch.equal(states(cache), before[1])
    cache.crop(-36)
    assert_close(logits(model, ids[:, 64:], cache), logits(pair(family)[0], ids)[:, 64:], 2e-4)


def test_snapshots_are_counted_and_stay_under_their_budget(family):
    model = pair(family)[1]
    size, bare = (
        sum(shape.nbytes for shape in architecture(model).recurrent.values()),
        fed(model, prompt(500), snapshot_bytes=0),
    )
    assert unpaged_bytes(bare.state.rows.sequences) == size
    cache = kvfold.Cache(model, "exact", snapshot_interval=8, snapshot_bytes=4 * size)
    for part in prompt(500).split(50, 1):
        logits(model, part, cache)
        assert unpaged_bytes(cache.state.rows.sequences) <= 5 * size
    assert cache.nbytes == bare.nbytes + 4 * size
    with pytest.raises(kvfold.OutOfPages):
        fed(model, prompt(500), max_bytes=bare.nbytes - 1, snapshot_bytes=0)


def test_ask_roll_back_and_ask_again(family):
    model = pair(family)[1]
    cache, answers = kvfold.prefill(model, prompt(70), kvfold.Cache(model, "int4")), []
    for seed in (1, 2, 1):
        answers.append(generate(model, torch.cat([prompt(70), prompt(9, seed=seed)], 1), cache))
        cache.crop(70 - cache.get_seq_length())
    assert_same(answers[2], answers[0], 0)


def test_snapshots_follow_rows_and_forks_and_a_reset(family):
    model, ids = pair(family)[1], prompt(70, 3)
    cache = fed(model, ids)
    before, fork = states(cache), cache.fork()
    fork.reorder_cache(torch.tensor([2, 0, 0]))
    fork.batch_select_indices(torch.tensor([1, 0]))
    fork.crop(-6)
    assert_close(states(fork), states(fed(model, ids[[0, 2], :64])))
    assert torch.equal(states(cache), before)
    cache.reset()
    assert cache.nbytes == 0
    assert_close(logits(model, ids, cache), logits(pair(family)[0], ids), 2e-4)


def test_a_pass_that_raises_leaves_the_state_alone(family):
    model = pair(family)[1]
    cache = fed(model, prompt(20))
    before = states(cache)
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        logits(model, prompt(1), cache)
    assert torch.equal(states(cache), before)


def test_the_kernel_is_in_this_model_alone_and_not_in_training(family, monkeypatch):
    calls, kernel = [], delta.gated_delta_rule
    monkeypatch.setattr(delta, "gated_delta_rule", lambda *args, **options: calls.append(1) or kernel(*args, **options))
    model, other = kvfold.attach(build(family)), build(family)

    def count(model):
        calls.clear()
        logits(model, prompt(9))
        return len(calls)

    rules = 0 if family == "lfm2" else 2
    assert (count(model), count(copy.deepcopy(model)), count(other)) == (rules, rules, 0)
    for each in (model, other):
        each(prompt(9), use_cache=False).logits.square().mean().backward()
    assert_close(*(each.get_input_embeddings().weight.grad for each in (model, other)))
    assert count(kvfold.detach(model)) == 0
