"""Whatever a cache holds, generate() gives the result of a cold run."""

import copy
import gc
import pickle
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from models import assert_close, assert_same, build, generate, logits, pair, prompt
from release.samples import IDS, fixed_model

import kvfold
from kvfold.hf.model import context_length


def fed(model):
    """Collects the number of tokens in each pass, while its hook lives."""
    counts = []
    return counts, model.get_input_embeddings().register_forward_hook(lambda _, x, __: counts.append(x[0].shape[1]))


def used_cache(model, history, tmp_path, **options):
    cache = kvfold.Cache(model, "exact", **options)
    generate(model, prompt(100), cache, **({"prompt_lookup_num_tokens": 3} if history == "lookup" else {}))
    if history == "beams":
        generate(model, prompt(100), cache, num_beams=3)
    if history == "cropped":
        cache = kvfold.prefill(model, prompt(100)[:, :64], kvfold.Cache(model, "exact", **options))
        logits(model, prompt(9), cache)
        cache.crop(-9)
    if history == "loaded":
        cache.save(tmp_path / "cache")
        cache = kvfold.Cache.load(tmp_path / "cache", model)
    return cache


@pytest.mark.parametrize("history", ["generated", "lookup", "beams", "cropped", "loaded"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_prompt_that_shares_some_none_or_all(family, history, tmp_path):
    stock, model = pair(family)
    used = used_cache(model, history, tmp_path)
    for shared, more in [(0, 30), (0, 150), (30, 0), (70, 5), (70, 60), (100, 0), (100, 20)]:
        ids = torch.cat([prompt(100)[:, :shared], prompt(more, seed=9)], 1)
        assert_same(generate(model, ids, used.fork(), new=3), generate(stock, ids, new=3), 3e-4)


@pytest.mark.parametrize(("family", "read"), [("llama", 5), ("qwen3_5_text", 11)])
def test_only_what_differs_is_read(family, read, tmp_path):
    model = pair(family)[1]
    cache = used_cache(model, "loaded", tmp_path)
    counts, hook = fed(model)
    with hook:
        generate(model, torch.cat([prompt(100)[:, :70], prompt(5, seed=9)], 1), cache, new=1)
    assert counts == [read]


@pytest.mark.parametrize("policy", [kvfold.SnapKV(0.5, window=8), kvfold.KVzip(0.5), kvfold.H2O(budget=50)], ids=repr)
def test_what_was_evicted_for_another_prompt_is_not_missed(policy, tmp_path):
    model, ids = pair("llama")[1], torch.cat([prompt(100)[:, :90], prompt(20, seed=9)], 1)
    cold = generate(model, ids, kvfold.Cache(model, "exact", policy))
    assert_same(generate(model, ids, used_cache(model, "loaded", tmp_path, evict=policy)), cold)


@pytest.mark.parametrize("change", ["token", "rows", "padding", "new tokens only", "no mask"])
def test_padded_rows(change):
    (stock, model), ids = pair("llama"), prompt(30, 2)
    ids[0, :3] = 0
    mask = (ids != 0).long()
    cache = kvfold.prefill(model, ids[:, :20], kvfold.Cache(model, "exact"), attention_mask=mask[:, :20])
    if change == "token":
        ids[1, 12] += 1
    ids, mask = (ids.flip(0), mask.flip(0)) if change == "rows" else (ids, mask)
    mask = torch.ones_like(mask) if change == "padding" else mask
    given = {"attention_mask": mask} if change != "no mask" else {}
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True} | given
    actual = model.generate(ids[:, 20:] if change == "new tokens only" else ids, cache=cache, **options).logits
    assert_close(torch.stack(actual), torch.stack(stock.generate(ids, **options).logits))


def test_prompts_of_embeddings():
    stock, model = pair("llama")
    cache, options = kvfold.Cache(model, "exact"), {"max_new_tokens": 3}
    for ids in (prompt(20), prompt(40, seed=1), torch.cat([prompt(40, seed=1), prompt(9)], 1)):
        options["inputs_embeds"] = model.get_input_embeddings()(ids).detach()
        assert torch.equal(model.generate(cache=cache, **options), stock.generate(**options))


def test_a_pipeline_over_two_peoples_prompts(chat_model):
    ask = hf.pipeline("text-generation", chat_model, max_new_tokens=8, do_sample=False)
    texts = ["The door code is 4711. The code is", "The weather is fine today, and tomorrow the weather is"]
    expected = ask(texts)
    assert ask(texts, cache=kvfold.Cache(kvfold.attach(ask.model), "exact")) == expected


def test_a_failed_call_does_not_rewind():
    model = pair("llama")[1]
    cache = kvfold.prefill(model, prompt(50), kvfold.Cache(model))
    with pytest.raises(ValueError, match="max_new_tokens"):
        generate(model, prompt(60, seed=1), cache, new=0)
    assert cache.get_seq_length() == 50


@pytest.mark.parametrize("is_same", [True, False])
def test_a_file_without_token_ids_is_checked_by_its_first_layer(is_same):
    model, ids = fixed_model("llama"), IDS[:, :162].view(2, 81).clone()
    mask = (torch.arange(81) >= torch.tensor([[0], [21]])).long()
    cache = kvfold.Cache.load(Path(__file__).parents[1] / "data" / "cache-v1-rows.safetensors", model)
    ids[0, 70] += not is_same
    counts, hook = fed(model)
    with hook:
        generate(model, ids, cache, mask, new=1)
    assert counts[-1] == (1 if is_same else 81)


def qwen_with_vision():
    torch.manual_seed(1)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "spatial_merge_size": 2}
    marks = {"image_token_id": 96, "video_token_id": 95, "vision_start_token_id": 94, "vision_end_token_id": 93}
    config = hf.Qwen3_5Config(text_config=build("qwen3_5_text").config.to_dict(), vision_config=vision, **marks)
    return hf.AutoModelForImageTextToText.from_config(config).eval()


def image_prompt(side, seed, after):
    torch.manual_seed(seed)
    ids = torch.cat(
        [prompt(4) % 90, torch.tensor([[94] + [96] * (side // 2) ** 2 + [93]]), prompt(40)[:, :after] % 90], 1
    )
    image = {"pixel_values": torch.randn(side * side, 12), "image_grid_thw": torch.tensor([[1, side, side]])}
    return ids, {"mm_token_type_ids": (ids == 96).long()}, image


def test_image_caches_and_text_caches_take_turns(tmp_path):
    stock, model = qwen_with_vision(), kvfold.attach(qwen_with_vision())
    caches = {side: kvfold.Cache(model, "exact") for side in (12, 6)}
    text = kvfold.prefill(model, prompt(30)[:, :20] % 90, kvfold.Cache(model, "exact"))
    for side, cache in caches.items():
        ids, kinds, image = image_prompt(side, 0, 12)
        if side == 6:
            logits(model, ids, cache, **kinds, **image)
        else:
            generate(model, ids, cache, new=1, **kinds, **image)
    for side, cache in caches.items():
        cache.save(tmp_path / "cache")
        ids, kinds, image = image_prompt(side, 0, 20)
        expected = generate(stock, ids, **kinds, **image)
        assert_same(generate(model, ids, kvfold.Cache.load(tmp_path / "cache", model), **kinds), expected)
        assert_same(generate(model, ids, cache.fork(), **kinds, **image), expected)
        assert_close(logits(model, ids[:, -8:], cache.fork())[:, -1], expected[1][0])
        assert_same(generate(model, prompt(30) % 90, text.fork()), generate(stock, prompt(30) % 90))


def test_another_image_behind_the_same_tokens():
    stock, model = qwen_with_vision(), kvfold.attach(qwen_with_vision())
    cache = kvfold.Cache(model, "exact")
    for seed, after in ((0, 12), (1, 30)):
        ids, kinds, image = image_prompt(12, seed, after)
        assert_same(generate(model, ids, cache, **kinds, **image), generate(stock, ids, **kinds, **image))
    ids[0, 0] += 1
    with pytest.raises(kvfold.InvalidInput, match="images"):
        generate(model, ids, cache, **kinds)


def test_dynamic_rope_is_right_or_refused(tmp_path):
    options = {
        "max_position_embeddings": 64,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
    }
    model, ids, store = kvfold.attach(build("llama", **options)), prompt(150), kvfold.PrefixStore(tmp_path)
    with pytest.raises(kvfold.InvalidInput, match="dynamic RoPE"):
        kvfold.prefill(model, ids, kvfold.Cache(model), chunk_size=32)
    with pytest.warns(UserWarning, match="dynamic RoPE"):
        store.prefill(model, ids, format="exact")
    cache = store.prefill(model, ids[:, :40], format="exact")
    assert cache.stats().reused_tokens == 0
    for tokens in (50, 120, 150, 30):
        assert_same(generate(model, ids[:, :tokens], cache), generate(build("llama", **options), ids[:, :tokens]))


def test_long_rope_keys_do_not_serve_a_short_prompt():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    stock = build("phi3", rope_parameters=rope, original_max_position_embeddings=16, max_position_embeddings=64)
    model = kvfold.attach(copy.deepcopy(stock))
    cache = kvfold.prefill(model, prompt(30), kvfold.Cache(model, "exact"))
    cache.crop(-22)
    assert_same(generate(model, prompt(30)[:, :10], cache, new=2), generate(stock, prompt(30)[:, :10], new=2))


def test_activated_lora_is_right_or_refused(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, alora_invocation_tokens=[95, 96])
    model, mark = peft.get_peft_model(build("llama"), config).eval(), torch.tensor([[95, 96]])
    once = torch.cat([prompt(40) % 90, mark, prompt(10) % 90], 1)
    twice = torch.cat([once, prompt(9) % 90, mark, prompt(3) % 90], 1)
    expected = [generate(model, ids) for ids in (once, twice)]
    cache = kvfold.prefill(kvfold.attach(model), once[:, :41], kvfold.Cache(model, "exact"), chunk_size=8)
    for ids, cold in zip((once, twice), expected, strict=True):
        assert_same(generate(model, ids, cache), cold)
    with pytest.raises(kvfold.InvalidInput, match="activated LoRA"):
        kvfold.prefill(model, once, kvfold.Cache(model), chunk_size=8)
    with pytest.warns(UserWarning, match="activated LoRA"):
        kvfold.PrefixStore(tmp_path).prefill(model, once)


def test_prefix_tuning_is_refused():
    model = peft.get_peft_model(build("llama"), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    kvfold.attach(model.eval())
    for owner in (model, model.base_model):
        with pytest.raises(kvfold.UnsupportedModel, match="Prefix tuning"):
            model.generate(input_ids=prompt(9), cache=kvfold.Cache(owner), max_new_tokens=1)


def test_a_checkpoint_that_turns_the_cache_off():
    model = kvfold.attach(build("llama", use_cache=False))
    cache = kvfold.prefill(model, prompt(50)[:, :-1], kvfold.Cache(model))
    counts, _ = fed(model)
    generate(model, prompt(50), cache, new=3)
    assert counts == [1, 1, 1]


def test_a_bound_generate_outlives_its_model():
    model = kvfold.attach(build("llama"))
    model.generation_config = hf.GenerationConfig(max_new_tokens=3)
    expected, bound, cache = model.generate(prompt(9)), model.generate, kvfold.Cache(model, "exact")
    del model
    gc.collect()
    assert torch.equal(bound(prompt(9)), expected)
    assert torch.equal(bound(prompt(9), cache=cache), expected)


def test_an_attached_model_runs_after_pickling_in_another_process():
    models = [pair(family)[1] for family in ("llama", "deepseek_v3")]
    script = (
        "import pickle, sys; models, ids = pickle.load(sys.stdin.buffer); import kvfold\n"
        "for m in models:\n"
        "  print(*(m.generate(ids, max_new_tokens=4, cache=x).tolist() for x in (None, kvfold.Cache(m))))"
    )
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps((models, prompt(9))), capture_output=True)
    expected = [model.generate(prompt(9), max_new_tokens=4).tolist() for model in models]
    assert done.stdout.decode().splitlines() == [f"{ids} {ids}" for ids in expected], done.stderr


def test_gemma_3s_length_includes_its_linear_factor():
    rope = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    gemma = hf.Gemma3TextConfig(max_position_embeddings=131072, rope_parameters={"full_attention": rope})
    assert context_length(gemma) == 131072
    assert context_length(hf.LlamaConfig(max_position_embeddings=4096, rope_parameters=rope)) == 32768
