"""Conversations on models that cannot go back to any token: every caller reads only from the message that changed."""

import models
import pytest
import torch

import kvfold
from kvfold import Engine, Request
from kvfold.hf.loading import load_model, load_tokenizer

END, THINK, HEADER = 96, 95, [94, 93]


def text(count, seed):
    return [token % 90 + 1 for token in models.prompt(count, seed=seed)[0].tolist()]


def rendered(messages):
    """The prompt, and where its messages end. As in Qwen's template, only the newest answer has reasoning."""
    prompt, ends = [], []
    for message in messages:
        prompt += [*HEADER, *message, END]
        ends.append(len(prompt))
    return [*prompt, *HEADER, THINK], [*ends, len(prompt) + len(HEADER)]


@pytest.fixture(params=["engine", "engine with no boundaries", "restarted engine", "generate", "store"])
def caller(request, tmp_path):
    """Makes a function that answers a conversation, and returns the answer and the tokens that were reused."""
    engines, kind = [], request.param

    def start(family):
        model = models.build(family)
        model.generation_config.eos_token_id = END
        model.generation_config.suppress_tokens = [END]
        kvfold.attach(model, **({"setting": "exact", "snapshot_bytes": 0} if kind == "generate" else {}))
        if "engine" in kind:
            engines.append(Engine(model, setting="exact", store=tmp_path if "restarted" in kind else None))

        def answer(messages):
            prompt, ends = rendered(messages)
            if engines:
                if "restarted" in kind:
                    engines[0].forget()
                result = engines[0].generate(Request(prompt, 3, boundaries=() if "no" in kind else ends))
                return result.choices[0].token_ids, result.usage.reused_tokens
            ids, options = torch.tensor([prompt]), {}
            if kind == "store":
                options["cache"] = kvfold.PrefixStore(tmp_path).prefill(model, ids, format="exact", snapshot_bytes=0)
            output = model.generate(ids, max_new_tokens=3, return_dict_in_generate=True, **options)
            return output.sequences[0, len(prompt) :].tolist(), output.past_key_values.stats().reused_tokens

        return answer

    yield start
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_editing_or_regenerating_a_message_reads_only_from_there(caller, family):
    answer, messages = caller(family), [text(70, seed) for seed in range(5)]
    first, ends = answer(messages)[0], rendered(messages)[1]
    again, reused = answer(messages)
    assert (again, reused >= ends[4]) == (first, True)
    for place in (3, 1):
        edited = [*messages[:place], text(9, 77)]
        prompt = rendered(edited)[0]
        expected = models.generate(models.pair(family)[0], torch.tensor([prompt]), new=3, suppress_tokens=[END])[0]
        tokens, reused = answer(edited)
        assert (tokens, reused >= ends[place - 1]) == (expected[0, len(prompt) :].tolist(), True)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("caller", ["engine", "generate"], indirect=True)
def test_each_turn_of_an_agent_reuses_the_last_prompt_though_its_reasoning_is_dropped(caller, family):
    answer, messages, previous = caller(family), [text(80, 0), text(10, 1)], 0
    for turn in range(10):
        tokens, reused = answer(messages)
        assert reused >= 0.95 * previous
        previous = len(rendered(messages)[0])
        messages += [tokens[1:], text(12, turn + 2)]


def test_a_conversations_checkpoints_stay_within_their_budget():
    model, messages = models.pair("qwen3_5_text")[1], [text(2, seed) for seed in range(30)]
    state = kvfold.Cache(model).state.settings.snapshots.row_bytes
    with Engine(model, max_bytes=4 * 10 * state) as engine:
        for turn, count in enumerate((24, 26, 28, 30)):
            prompt, ends = rendered(messages[:count])
            engine.generate(Request(prompt, 1, boundaries=ends))
            assert engine.stats().prefixes <= 10 + turn  # the earlier answers lie beside the conversation
        prompt, ends = rendered([*messages[:29], text(5, 99)])
        assert engine.generate(Request(prompt, 1, boundaries=ends)).usage.reused_tokens >= ends[28]


def test_every_caller_finds_the_document_that_two_prompts_share(chat_model, tmp_path):
    model, tokenizer, setting = load_model(chat_model), load_tokenizer(chat_model), "int8+kvzip:0.5"
    prompts, store = [text(260, 0) + [question] * 5 for question in (1, 2, 3)], kvfold.PrefixStore(tmp_path)
    caches = (store.prefill(model, torch.tensor([x]), setting=setting, tokenizer=tokenizer) for x in prompts)
    with Engine(model, tokenizer, setting) as engine:
        reused = [engine.generate(Request(x, 1)).usage.reused_tokens for x in prompts]
    assert reused == [cache.stats().reused_tokens for cache in caches] == [0, 0, 260]


def test_a_hook_that_comes_while_the_engine_runs_shares_nothing(tmp_path):
    model, request = models.build("llama"), Request(text(70, 0), 4)
    with Engine(model, setting="exact", store=tmp_path) as engine:
        with model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: output + 2):
            steered = engine.generate(request)
        engine.flush()
        plain = engine.generate(request)
    assert (plain.usage.reused_tokens, plain.choices != steered.choices) == (0, True)
