"""Settings by name, and a model that makes its own caches."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as hf
from models import assert_same, build, generate, pair, prompt

import kvfold


def adopted(family="llama", setting="exact", **options):
    return kvfold.attach(copy.deepcopy(pair(family)[0]), setting, **options)


def question(seed, document=200):
    return torch.cat([prompt(document), prompt(9, seed=seed)], 1)


def stats(model, ids, **options):
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1, "return_dict_in_generate": True} | options
    return model.generate(ids, **options).cache.stats()


def test_a_setting_stands_for_the_arguments(tmp_path):
    model, setting, ids = pair("llama")[1], "int8,int4+snapkv:0.5", prompt(200)
    spelled = kvfold.Cache(model, ("int8", "int4"), kvfold.SnapKV(0.5), max_bytes="2MB")
    expected = kvfold.prefill(model, ids[:, :-1], spelled).stats()
    named = kvfold.Cache.from_setting(model, setting, max_bytes="2MB")
    assert kvfold.prefill(model, ids[:, :-1], named).stats() == expected
    assert kvfold.PrefixStore(tmp_path).prefill(model, ids, setting=setting, max_bytes="2MB").stats() == expected


def test_settings_that_are_refused():
    model = pair("llama")[1]
    for setting, options, cause in [(4, {}, "string"), ("int3", {}, "int3"), ("int4", {"format": "int8"}, "format=")]:
        with pytest.raises(kvfold.InvalidInput, match=cause):
            kvfold.Cache.from_setting(model, setting, **options)
    with pytest.raises(kvfold.InvalidInput, match="from_setting"):
        kvfold.Cache(model, "int4+kvzip:0.75")
    fresh = build("llama")
    for options in ({"setting": "int3"}, {"setting": "int4", "backend": "none"}, {"store": 3}, {"max_bytes": 9}):
        with pytest.raises(kvfold.KVFoldError):
            kvfold.attach(fresh, **options)
    assert "generate" not in vars(fresh)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_each_call_gives_a_cold_runs_result(family):
    stock, model = pair(family)[0], adopted(family)
    for ids, options in [(question(1), {}), (question(2), {"num_beams": 2}), (prompt(1), {})]:
        assert_same(generate(model, ids, new=2, **options), generate(stock, ids, new=2, **options), 3e-4)
    assert stats(model, question(3)).reused_tokens == (192 if family == "qwen3_5_text" else 200)
    ids, mask = torch.cat([question(4), question(5).roll(30, 1)]), torch.ones(2, 209, dtype=torch.long)
    mask[1, :30] = 0
    assert_same(answers := generate(model, ids, None, mask, new=3), generate(stock, ids, None, mask, new=3), 3e-4)
    turn = torch.cat([answers[0][1:, 30:], prompt(5)], 1)
    assert stats(model, turn).reused_tokens == 181
    assert_same(generate(model, turn, new=2), generate(stock, turn, new=2), 3e-4)


@pytest.mark.parametrize("setting", ["int4", "int8+snapkv:0.5+think:0.5"])
def test_a_prompt_repeats_its_answer_from_memory_and_from_disk(setting, tmp_path):
    model = adopted(setting=setting, store=tmp_path)
    with torch.inference_mode():
        expected = generate(model, question(1), new=2)
    for other in (model, pickle.loads(pickle.dumps(model))):
        assert stats(other, question(1)).reused_tokens == 208
        assert_same(generate(other, question(1), new=2), expected, 0)
    ids, mask = torch.cat([question(1), question(2)]), (torch.arange(209) >= torch.tensor([[0], [200]])).long()
    assert torch.equal(generate(model, ids, None, mask, new=2)[0][:1], expected[0])


@pytest.mark.parametrize("on_disk", [False, True])
def test_kvzip_compresses_what_prompts_share_once(on_disk, tmp_path):
    model = adopted(setting="int8+kvzip:0.5", **({"store": tmp_path, "max_bytes": 0} if on_disk else {}))
    counts = [stats(model, question(seed, 260)) for seed in (1, 2, 3)]
    assert [x.reused_tokens for x in counts] == [0, 0, 260]
    assert counts[2].tokens_held < 150


def test_memory_is_bounded_and_freed():
    model = adopted(setting="int8", max_bytes="100kB")
    for seed in range(6):
        stats(model, prompt(200, seed=seed))
    pools = model._kvfold.automatic._memory.empty.state.settings.pools
    assert 0 < pools.release() <= 100_000
    assert [stats(model, prompt(200, seed=seed)).reused_tokens for seed in (5, 0)] == [199, 0]
    assert isinstance(stats(kvfold.attach(model), prompt(9)), kvfold.CacheStats)
    kvfold.detach(model)
    assert pools.release() == 0
    assert type(model.generate(prompt(9), max_new_tokens=1, return_dict_in_generate=True).cache) is hf.DynamicCache
    stats(kvfold.attach(model, "int8"), prompt(9))
    gc.disable()
    reference, model = weakref.ref(model), None
    gc.enable()
    assert reference() is None


def test_the_callers_cache_wins():
    model, options = adopted(setting="int4"), {"max_new_tokens": 1, "return_dict_in_generate": True}
    for own in (hf.DynamicCache(), kvfold.Cache(model)):
        assert model.generate(prompt(9), cache=own, **options).cache is own
    assert type(model.generate(prompt(9), cache_implementation="dynamic", **options).cache) is hf.DynamicCache
    assert model.generate(prompt(9), use_cache=False, **options).cache is None
    model.generation_config.cache_implementation = "static"
    assert stats(model, prompt(9), cache=None).format == "int4"


def test_other_inputs_and_modes_are_not_mixed_with_plain_prompts():
    stock, model, ids = pair("gpt2")[0], adopted("gpt2"), prompt(30)
    for options in (
        {},
        {"token_type_ids": torch.ones_like(ids)},
        {"position_ids": torch.arange(30)[None] * 2},
        {"inputs_embeds": torch.randn(1, 30, 64)},
        {"prompt_lookup_num_tokens": 2},
        {"assistant_model": adopted("gpt2")},
        {},
    ):
        assert_same(generate(model, ids, new=2, **options), generate(stock, ids, new=2, **options))
    output = model.generate(ids, max_new_tokens=1, output_hidden_states=True, return_dict_in_generate=True)
    assert output.hidden_states[0][0].shape[1] == 30


def test_a_changed_model_reads_the_prompt_again():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    stock = peft.get_peft_model(build("llama"), config).eval()
    stock.add_adapter("other", config)
    model, ids, answers = kvfold.attach(copy.deepcopy(stock.eval()), "exact"), prompt(30), []
    for each in (model, stock):
        answers.append([generate(each, ids, new=1), generate(each, ids, new=1, adapter_names=["other"])])
        with each.disable_adapter():
            answers[-1].append(generate(each, ids, new=1))
        each.get_input_embeddings().weight.data.neg_()
        answers[-1].append(generate(each, ids, new=1))
    for actual, expected in zip(*answers, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("place", ["transformer.h.0", "transformer.h.0.mlp"])
def test_a_steered_model_reads_the_prompt_again(place):
    stock, model, strength = build("gpt2"), adopted("gpt2"), [0.0]
    for each in (stock, model):
        each.get_submodule(place).register_forward_hook(lambda _, __, x: x + strength[0] * torch.arange(64))
    for strength[0] in (0.0, 0.1):
        assert_same(generate(model, prompt(30), new=1), generate(stock, prompt(30), new=1))


def test_threads():
    stock, model, prompts = pair("llama")[0], adopted(max_bytes="300kB"), [question(seed % 4) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda ids: generate(model, ids, new=3), prompts))
    for ids, answer in zip(prompts, answers, strict=True):
        assert_same(answer, generate(stock, ids, new=3))


def test_a_pipeline(chat_model):
    ask = hf.pipeline("text-generation", chat_model, max_new_tokens=4, do_sample=False)
    ask.tokenizer.pad_token_id, ask.tokenizer.padding_side = 0, "left"
    texts = ["The door code is 4711. The code is", "The door is shut, and tomorrow the weather is"]
    expected, fed = ask(texts), []
    kvfold.attach(ask.model, setting="exact")
    assert ask(texts) == expected
    ask.model.get_input_embeddings().register_forward_hook(lambda _, x, __: fed.append(x[0].shape[1]))
    assert ask(texts, batch_size=2) == expected
    assert fed == [1] * 4


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rope_that_changes_with_the_length(kind):
    if kind == "longrope":
        rope = {"rope_type": kind, "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
        stock = build("phi3", rope_parameters=rope, original_max_position_embeddings=16, max_position_embeddings=64)
    else:
        rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
        stock = build("llama", rope_parameters=rope, max_position_embeddings=16)
    model = kvfold.attach(copy.deepcopy(stock), "exact")
    # transformers' dynamic RoPE remembers its longest input until a short one comes.
    for length in (10, 14, 16, 9, 17, 9, 30):
        ids = prompt(40)[:, :length]
        assert_same(generate(model, ids, new=4), generate(copy.deepcopy(stock), ids, new=4), 3e-4)
