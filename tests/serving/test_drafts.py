"""Drafts save steps, and change no answer."""

import random

import models
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvfold
from kvfold import Engine, Request, Sampling
from kvfold.cache.sequence import encode_ids
from kvfold.hf.loading import load_tokenizer
from kvfold.serving.drafts import MOST_DRAFTS, Drafter, least_chance

# With so few likely tokens, a random model repeats itself, though not always.
FEW = dict.fromkeys((70, 71, 72), 9)
PROMPT = [70, 71, 72, 70, 71, 70] * 5


def both_ways(model, requests, tokenizer=None, setting="int4", **options):
    """The stats with drafts and without, once the results have been found equal."""
    results, stats = [], []
    for draft in (True, False):
        with Engine(model, tokenizer, setting, draft=draft, **options) as engine:
            results.append([engine.generate(request).choices for request in requests])
            stats.append(engine.stats())
    assert results[0] == results[1]
    assert (stats[1].drafted_tokens, stats[0].new_tokens, engine.stats().used_bytes) == (0, stats[1].new_tokens, 0)
    return stats


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_the_same_tokens_text_and_scores_come_with_and_without(family, chat_model):
    pytest.importorskip("llguidance")
    tokenizer = load_tokenizer(chat_model)
    model = models.build(family, vocab_size=len(tokenizer)).bfloat16()
    drawn = Sampling(0.7, top_p=0.9, seed=1, logit_bias=FEW)
    penalised = Sampling(
        0.5, repetition_penalty=1.1, frequency_penalty=0.05, presence_penalty=1, seed=2, logit_bias=FEW
    )
    schema = {"const": [tokenizer.decode(PROMPT[:6])] * 4}
    requests = [
        Request(PROMPT, 60, Sampling(logit_bias=FEW), logprobs=2),
        Request(PROMPT, 30, drawn, n=2, logprobs=0),
        Request(PROMPT, 30, penalised),
        Request([70] * 20, 30, Sampling(logit_bias={70: 100}), stop=[tokenizer.decode([70] * 5)]),
        Request([70] * 20, 30, Sampling(logit_bias={70: 100, 71: 99}), stop_token_ids=[71], min_new_tokens=11),
        Request(PROMPT, 60, drawn, json_schema=schema),
    ]
    drafted, plain = both_ways(model, requests, tokenizer)
    assert 10 < drafted.accepted_tokens < drafted.drafted_tokens
    assert drafted.steps < plain.steps


def test_the_next_turn_and_the_limit_on_memory_see_no_draft():
    model, steady = models.pair("llama")[1], Sampling(logit_bias={70: 100})
    requests = [
        Request([70] * 20, 9, steady),
        Request([70] * 28 + [5], 9, logprobs=0),
        Request([70] * 99, None, steady),
    ]
    assert both_ways(model, requests, setting="exact", max_bytes=70_000)[0].accepted_tokens > 20


def test_drafts_stop_at_the_switch_of_long_rope():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = models.build("phi3", original_max_position_embeddings=32, max_position_embeddings=64, rope_parameters=rope)
    both_ways(
        model, [Request([70] * count, None, Sampling(logit_bias={70: 100}), logprobs=1) for count in (20, 24, 27)]
    )


@pytest.mark.parametrize("obstacle", ["a full batch", "a policy", "transformers' code"])
def test_nothing_is_drafted_where_it_would_not_pay_or_might_change_an_answer(obstacle):
    model = kvfold.attach(models.build("llama"))
    if obstacle == "transformers' code":
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: torch.relu(output))
    with Engine(model, setting="int8+h2o:48" if obstacle == "a policy" else "int8") as engine:
        jobs = [Request([70] * 20, 12, Sampling(logit_bias={70: 100}), n=16 if obstacle == "a full batch" else 1)]
        engine.generate(jobs[0])
        assert engine.stats().drafted_tokens <= MOST_DRAFTS * 2 * (obstacle == "a full batch")


@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=30), st.integers(1, 9))
def test_a_guess_is_what_followed_the_longest_earlier_match(tokens, stride):
    drafter = Drafter()
    for length in range(1, len(tokens) + 1, stride):
        ids = tokens[:length]
        matches = [(n, end) for end in range(2, length) for n in range(2, end + 1) if ids[end - n : end] == ids[-n:]]
        best = [(ids[end:] * MOST_DRAFTS)[:MOST_DRAFTS] for n, end in matches if n == max(matches)[0]]
        assert drafter.guess(encode_ids(ids), MOST_DRAFTS, 0) in (best or [[]])


def test_it_backs_off_while_it_is_wrong_and_comes_back():
    dice, drafter = random.Random(0), Drafter()
    noise = dice.choices(range(8), k=900)
    offered = [len(drafter.guess(encode_ids(noise[:x]), 7, least_chance(1))) for x in range(600, 900)]
    assert sum(offered[100:]) < 0.15 * 200
    copied = [len(drafter.guess(encode_ids(noise + noise[:x]), 7, least_chance(1))) for x in range(30)]
    assert copied[-1] == MOST_DRAFTS
