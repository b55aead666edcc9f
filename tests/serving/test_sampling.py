"""How the engine chooses tokens, and the text and scores that it reports."""

import json
from itertools import chain

import models
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopPLogitsWarper

import kvfold
from kvfold import Engine, Request, Sampling
from kvfold.hf.loading import load_model, load_tokenizer
from kvfold.runtime.sampler import narrowed
from kvfold.text.stream import TextStream

PROMPT = models.prompt(20)


@pytest.fixture(scope="module")
def engine():
    with Engine(models.pair("llama")[1], setting="exact", chunk_size=8) as engine:
        yield engine


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return load_tokenizer(chat_model)


@pytest.fixture(scope="module")
def chat(chat_model, tokenizer):
    with Engine(load_model(chat_model), tokenizer, "exact") as engine:
        yield engine


def choices(engine, new=6, n=1, **sampling):
    return [x.token_ids for x in engine.generate(Request(PROMPT[0], new, Sampling(**sampling), n)).choices]


@pytest.mark.parametrize(
    "controls", [{"temperature": 0.7, "top_k": 9}, {"top_p": 0.6, "repetition_penalty": 1.5}, {"min_p": 0.2}]
)
def test_a_seed_draws_what_generate_draws(engine, controls):
    controls = {"temperature": 1.3, "top_k": 0} | controls
    expected = models.generate(models.pair("llama")[0], PROMPT, do_sample=True, **controls)[0][0, 20:].tolist()
    first, second = choices(engine, n=2, seed=2, **controls)
    assert first == expected != second
    assert choices(engine, n=2, seed=2, **controls) == [first, second]


def test_biases_penalties_and_draws_without_a_seed(engine):
    assert choices(engine, logit_bias={7: 100}) == [[7] * 6]
    assert set(chain(*choices(engine, n=8, temperature=100, top_k=2, logit_bias={7: 100, 96: 100}))) == {7, 96}
    [answer] = choices(engine, logit_bias={7: 5}, frequency_penalty=1.5, presence_penalty=0.5)
    scores = models.logits(models.pair("llama")[0], torch.cat([PROMPT, torch.tensor([answer])], 1))[0, 19:-1]
    scores[:, 7] += 5
    counts = (
        torch.nn.functional.one_hot(torch.tensor([0, *answer[:-1]]), 97).index_fill(0, torch.tensor(0), 0).cumsum(0)
    )
    assert answer == (scores - 1.5 * counts - 0.5 * (counts > 0)).argmax(1).tolist() != [7] * 6
    ends = Request([1], 6, Sampling(logit_bias={7: 100}), stop_token_ids=[7], min_new_tokens=2)
    assert [(x.token_ids.index(7), x.finish_reason) for x in engine.generate(ends).choices] == [(2, "stop")]


@given(st.integers(0, 99), st.floats(0, 0.99), st.sampled_from([0.1, 1, 8]))
def test_top_p_keeps_what_a_whole_sort_keeps(seed, top_p, spread):
    scores = torch.randn(1, 300, generator=torch.Generator().manual_seed(seed)) * spread
    assert torch.equal(narrowed(scores[0], Sampling(1, top_p=top_p))[None], TopPLogitsWarper(top_p)(None, scores))


def test_the_checkpoints_own_controls_apply_as_in_generate():
    model, prompt = models.build("llama"), torch.cat([PROMPT, PROMPT[:, :5]], 1)
    answers = [models.generate(model, prompt, new=20)[0][0, 25:].tolist()]
    for name in ("suppress_tokens", "bad_words_ids", "no_repeat_ngram_size"):
        last = answers[-1]
        value = {"suppress_tokens": last[:1], "bad_words_ids": [last[2:4], last[6:7]], "no_repeat_ngram_size": 1}[name]
        setattr(model.generation_config, name, value)
        answers.append(models.generate(model, prompt, new=20)[0][0, 25:].tolist())
        with Engine(model, setting="exact") as engine:
            assert engine.generate(Request(prompt[0], 20)).choices[0].token_ids == answers[-1] != last


@pytest.mark.parametrize("new", [0, 2])
def test_echo_scores_every_token_of_a_prompt_even_if_it_is_cached(engine, new):
    choices(engine, 1)
    result = engine.generate(Request(PROMPT[0], new, n=2, echo=True, logprobs=3))
    reported = result.prompt_logprobs + result.choices[1].logprobs
    ids = torch.tensor([x.token_id for x in reported])
    expected = models.logits(models.pair("llama")[0], ids[None])[0, :-1].log_softmax(1)
    assert (len(ids), ids[:20].tolist(), reported[0].logprob) == (20 + new, PROMPT[0].tolist(), None)
    models.assert_close(torch.tensor([x.logprob for x in reported[1:]]), expected.gather(1, ids[1:, None])[:, 0])
    assert [[token for token, _ in x.top] for x in reported[1:]] == expected.topk(3).indices.tolist()


@given(st.text("ab é語😀", max_size=12), st.lists(st.text("ab語", min_size=1, max_size=3), max_size=2))
def test_streamed_text_is_whole_characters_up_to_the_first_stop(tokenizer, text, stops):
    stream, shown, ids = TextStream(tokenizer, tokenizer.encode("é"), stops, True), "", tokenizer.encode(text)
    for index, token in enumerate(ids):
        shown += stream.add(token, index == len(ids) - 1)
        if stream.stop_string:
            break
    ends = [(text.find(stop) + len(stop), text.find(stop), stop) for stop in stops if stop in text]
    assert (shown, stream.stop_string) == ((text[: min(ends)[1]], min(ends)[2]) if ends else (text, None))


def test_schemas_grammars_and_stop_strings(chat):
    pytest.importorskip("llguidance")
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    request = Request([5], 40, Sampling(temperature=1), 2, json_schema=schema | {"additionalProperties": False})
    for choice in chat.generate(request).choices:
        assert (type(json.loads(choice.text)["ok"]), choice.finish_reason) == (bool, "stop")
    [choice] = chat.generate(Request([5], grammar='start: "één, two"', stop=[", t"])).choices
    assert (choice.text, choice.stop_string, len(choice.token_ids)) == ("één", ", t", 8)
    for wrong in ({"type": "nonsense"}, {"$ref": "#/missing"}, {"title": "x" * 5_000_000}, {"const": object()}):
        with pytest.raises(kvfold.InvalidInput, match="schema"):
            chat.submit(Request([5], json_schema=wrong))
