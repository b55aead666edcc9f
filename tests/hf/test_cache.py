"""Cropping, forking, reordering, limits and failures of a model's cache."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import assert_close, assert_same, generate, logits, pair, prompt
from oracle import FORMATS, assert_no_leaks, histories

import kvfold


@pytest.fixture
def model():
    return pair("llama")[1]


def warm(model, tokens, format="exact", rows=1, **options):
    return kvfold.prefill(model, prompt(tokens, rows), kvfold.Cache(model, format, **options))


def check_pages(*caches):
    assert_no_leaks(caches[0].state.settings.pools, *caches)


@pytest.mark.parametrize("format", ["exact", "int4"])
@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["model.layers.1.mlp", "lm_head"])
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.thinned(2)
def test_a_pass_that_raises_changes_nothing(model, format, failure, place, tokens):
    cache, ids = warm(model, 70, format), prompt(tokens, seed=1)
    before = cache.stats()

    def fail(*_):
        raise failure

    with model.get_submodule(place).register_forward_hook(fail), pytest.raises(failure):
        logits(model, ids, cache)
    assert cache.stats() == before
    gc.collect()
    check_pages(cache)
    assert torch.equal(logits(model, ids, cache), logits(model, ids, warm(model, 70, format)))


@pytest.mark.parametrize("feed", [logits, lambda model, ids, cache: kvfold.prefill(model, ids, cache, chunk_size=20)])
def test_running_out_of_pages_in_the_second_layer(model, feed):
    size = warm(model, 60).nbytes
    cache = warm(model, 60, max_bytes=int(1.6 * size))
    with pytest.raises(kvfold.OutOfPages):
        feed(model, prompt(40), cache)
    assert (cache.get_seq_length(), cache.nbytes) == (60, size)
    check_pages(cache)
    assert torch.equal(logits(model, prompt(4), cache), logits(model, prompt(4), warm(model, 60)))


def test_rows_follow_a_reorder_and_stay_apart(model):
    cache, step = warm(model, 100, "int4", rows=3), torch.full((3, 1), 5)
    expected = logits(model, step, cache.fork())[[2, 0, 0]]
    cache.reorder_cache(torch.tensor([2, 0, 0]))
    assert_close(logits(model, step, cache.fork()), expected, 1e-5)
    only_row_1 = torch.cat([torch.ones(3, 100), torch.tensor([[0.0], [1], [0]]).expand(3, 9)], 1)
    before = [history.decode() for history in histories(cache, 2)]
    cache.activate_past_recording()  # keeps the recent tokens in view
    logits(model, prompt(9, 3), cache, attention_mask=only_row_1)
    assert [sequence.length for sequence in cache.state.rows.sequences] == [100, 109, 100]
    for history, content in zip(histories(cache, 2), before, strict=True):
        assert torch.equal(torch.stack(history.decode()), torch.stack(content))
    del history
    check_pages(cache)


def test_repeated_rows_share_pages(model):
    cache = warm(model, 640)
    size = cache.nbytes
    cache.batch_repeat_interleave(4)
    assert cache.batch_size == 4
    assert cache.nbytes < 1.01 * size
    cache.batch_select_indices(torch.tensor([False, True, False, False]))
    assert cache.nbytes == size
    with pytest.raises(kvfold.InvalidInput, match="rows"):
        cache.reorder_cache(torch.tensor([1]))


@pytest.mark.parametrize("format", ["exact", "int8"])
@pytest.mark.parametrize("count", [0, 1, 64, 65, 190, 200])
def test_crop(model, format, count):
    cache, ids = warm(model, 200, format), prompt(200)
    cache.crop(-count)
    cold = kvfold.prefill(model, ids[:, : 200 - count], kvfold.Cache(model, format))
    assert (cache.get_seq_length(), cache.nbytes) == (200 - count, cold.nbytes)
    assert_close(logits(model, ids[:, :3], cache), logits(model, ids[:, :3], cold), 1e-4 if format == "exact" else 0.05)
    check_pages(cache)


@pytest.mark.parametrize("count", [-201, 1, 0.5])
def test_a_bad_crop_is_an_error(model, count):
    cache = warm(model, 200)
    with pytest.raises(kvfold.InvalidInput, match="crop"):
        cache.crop(count)
    assert cache.get_seq_length() == 200


def test_crop_counts_padding(model):
    ids, mask = prompt(30, 2), torch.ones(2, 30, dtype=torch.long)
    mask[1, 18:26] = 0
    cache = kvfold.prefill(model, ids, kvfold.Cache(model, "exact"), attention_mask=mask)
    cache.crop(-8)
    assert_same(generate(model, ids, cache, mask), generate(pair("llama")[0], ids, None, mask))


@pytest.mark.parametrize("format", FORMATS)
def test_ask_roll_back_and_ask_again(model, format):
    cache, answers = warm(model, 100, format), []
    for seed in (1, 2, 1):
        answers.append(generate(model, torch.cat([prompt(100), prompt(9, seed=seed)], 1), cache, new=50))
        cache.crop(100 - cache.get_seq_length())
    assert_same(answers[2], answers[0], 0)


@pytest.mark.parametrize("format", ["exact", "int4"])
@pytest.mark.parametrize("tokens", [63, 64, 65])
def test_the_same_prompt_twice(model, format, tokens):
    cold = generate(model, prompt(tokens), kvfold.Cache(model, format))
    assert_same(generate(model, prompt(tokens), warm(model, tokens, format)), cold, 0)


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 8}])
@pytest.mark.parametrize("tokens", [10, 30])
def test_a_prompt_shorter_than_the_cache_equals_a_cold_run(model, tokens, options):
    assert_same(
        generate(model, prompt(40)[:, :tokens], warm(model, 40), **options), generate(model, prompt(40)[:, :tokens])
    )


def test_a_sliding_window_frees_pages_and_bounds_recording():
    stock, model = pair("mistral")
    cache = warm(model, 2000)
    assert cache.stats().tokens_held < 12 + 64
    with pytest.raises(kvfold.InvalidInput, match="sliding window"):
        cache.crop(-100)
    ids, cache = prompt(9).repeat(1, 9), kvfold.Cache(model, "exact")
    drafted = generate(model, ids, cache, new=120, prompt_lookup_num_tokens=5)
    assert_same(drafted, generate(stock, ids, new=120))
    cache.activate_past_recording()
    kvfold.prefill(model, prompt(3000), cache)
    assert cache.stats().tokens_held < 1200


@pytest.mark.parametrize("duplicate", [kvfold.Cache.fork, copy.deepcopy, copy.copy])
def test_forks_are_independent(model, duplicate):
    cache = warm(model, 90, "int4")
    fork = duplicate(cache)
    assert cache.state.settings.pools.budget.used == cache.nbytes
    logits(model, prompt(50, seed=1), fork)
    fork.crop(-100)
    assert torch.equal(logits(model, prompt(1), cache), logits(model, prompt(1), warm(model, 90, "int4")))
    check_pages(cache, fork)
    del fork
    check_pages(cache)
    cache.reset()
    assert cache.nbytes == cache.state.settings.pools.budget.used == cache.get_seq_length() == 0


def test_threads_on_separate_forks(model):
    cache = warm(model, 90, "int4")

    def answer(seed):
        return generate(model, torch.cat([prompt(90), prompt(5, seed=seed)], 1), cache.fork(), new=40)

    with ThreadPoolExecutor(4) as pool:
        for seed, result in enumerate(list(pool.map(answer, range(6)))):
            assert_same(result, answer(seed))
    check_pages(cache)


def test_stats(model):
    cache = warm(model, 1040, "int8")
    stats = cache.stats()
    assert (stats.tokens_seen, stats.tokens_held, stats.backend) == (1040, 1040, "cpu")
    assert stats.uncompressed_nbytes == 1040 * 2 * 2 * 2 * 16 * 4
    assert "1,040 tokens seen" in str(stats)
    assert f"{stats.uncompressed_nbytes / cache.nbytes:.1f}x smaller" in str(stats)
    with pytest.raises(kvfold.InvalidInput, match="pickle"):
        pickle.dumps(cache)
