"""Each way that a cache can go wrong under transformers either works or raises."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
import transformers as hf
from models import assert_close, assert_same, build, generate, logits, pair, prompt

import kvfold


def test_attach_changes_no_class_and_detach_undoes_it():
    model = build("deepseek_v3", "sdpa")
    classes = {type(module): dict(vars(type(module))) for module in model.modules()}
    attributes, expected = [set(vars(module)) for module in model.modules()], generate(model, prompt(9))
    kvfold.attach(kvfold.attach(model))
    assert inspect.signature(model.forward) == inspect.signature(type(model).forward.__get__(model))
    for kind, before in classes.items():
        assert all(vars(kind)[name] is value for name, value in before.items() if callable(value))
    cache = kvfold.Cache(model)
    kvfold.detach(kvfold.detach(model))
    assert model.config._attn_implementation == "sdpa"
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert_same(generate(model, prompt(9)), expected, 0)
    with pytest.raises(kvfold.InvalidInput, match=r"kvfold\.attach"):
        generate(model, prompt(9), cache)


def test_an_attached_model_can_be_copied_and_freed():
    model = kvfold.attach(build("llama"))
    twin, alive = copy.deepcopy(model), weakref.ref(model.lm_head.weight)
    gc.collect()
    del model
    assert alive() is None
    assert_same(generate(twin, prompt(9), kvfold.Cache(twin, "exact")), generate(pair("llama")[0], prompt(9)))


def test_a_model_that_is_not_attached_or_not_the_caches_own():
    stock, model = pair("llama")
    switched = copy.deepcopy(model)
    switched.set_attn_implementation("sdpa")
    for runner, owner, message in [(stock, stock, "attach"), (switched, switched, "attach"), (model, stock, "another")]:
        for run in (generate, logits, kvfold.prefill):
            with pytest.raises(kvfold.InvalidInput, match=message):
                run(runner, prompt(5), kvfold.Cache(owner))


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("diffllama", {"num_key_value_heads": 2}, "DiffLlama"),
        ("doge", {"num_key_value_heads": 2}, "Doge"),
        ("jetmoe", {"num_key_value_heads": 2, "kv_channels": 16}, "JetMoe"),
        ("mpt", {}, "interface"),
        ("xglm", {"ffn_dim": 32}, "interface"),
        ("llama4_text", {"num_key_value_heads": 2, "attention_chunk_size": 8, "intermediate_size_mlp": 32}, "chunked"),
        ("mamba", {}, "Mamba"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "causal"),
    ],
)
def test_other_models_are_refused_and_left_as_they_were(family, options, cause):
    model = build(family, **options)
    with pytest.raises(kvfold.UnsupportedModel, match=cause):
        kvfold.attach(model)
    assert model.config._attn_implementation == "eager"
    assert "forward" not in vars(model)


def test_things_that_are_no_decoder():
    t5 = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1))
    for model in (t5, torch.nn.Linear(1, 1), "gpt2"):
        with pytest.raises(kvfold.UnsupportedModel):
            kvfold.attach(model)


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen2_moe", "phi", "phi3", "olmo2", "granite", "cohere2", "opt", "mixtral", "starcoder2"]
)
def test_other_models_with_the_same_interface_work(family):
    stock = build(
        family, num_key_value_heads=4, ffn_dim=32, word_embed_proj_dim=64, num_experts=4, moe_intermediate_size=8
    )
    model = kvfold.attach(copy.deepcopy(stock))
    ids, mask = prompt(30, 2), (torch.arange(30) >= torch.tensor([[0], [11]])).long()
    assert_same(generate(model, ids, kvfold.Cache(model, "exact"), mask), generate(stock, ids, None, mask))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 4, 14, dtype=torch.bool)}, "padding mask"),
        ({"attention_mask": torch.ones(1, 4)}, "columns"),
        ({"attention_mask": (torch.arange(14) != 3)[None]}, "differs"),
        ({"position_ids": torch.arange(5, 9)[None]}, "position 5"),
        ({"position_bias": torch.zeros(1, 4, 4, 14)}, "position_bias"),
        ({"indices": torch.zeros(1, 4, 2)}, "indices"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "causal"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_argument_that_cannot_be_honoured_raises(options, message):
    model = pair("llama")[1]
    cache = kvfold.prefill(model, prompt(10), kvfold.Cache(model))
    with pytest.raises(kvfold.KVFoldError, match=message):
        logits(model, prompt(4), cache, **options)
    assert cache.get_seq_length() == 10


def test_a_multimodal_wrapper_works_on_text_and_refuses_an_images_mask():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Gemma3Config(text_config=build("gemma3_text").config.to_dict(), vision_config=vision)
    stock = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model, ids = kvfold.attach(copy.deepcopy(stock)), prompt(20)
    text = {"token_type_ids": torch.zeros_like(ids)}
    assert_same(generate(model, ids, kvfold.Cache(model, "exact"), **text), generate(stock, ids, **text))
    with pytest.raises(kvfold.UnsupportedModel, match="not causal"):
        logits(model, ids, kvfold.Cache(model), token_type_ids=(torch.arange(20) < 4).long()[None])
    cache = kvfold.prefill(model, prompt(30), kvfold.Cache(model))
    with pytest.raises(kvfold.UnsupportedModel, match="not causal"):  # an image in a later chunk
        logits(model, ids, cache, token_type_ids=(torch.arange(20) < 4).long()[None])


def test_other_ways_to_call_a_model():
    stock, model = pair("llama")
    ids, cache = prompt(12), kvfold.Cache(model, "exact")
    model.model(ids[:, :3], None, None, cache)
    model.forward(inputs_embeds=model.get_input_embeddings()(ids[:, 3:6]), cache=cache)
    with torch.inference_mode(), pytest.warns(FutureWarning):
        model(ids[:, 6:9], past_key_values=cache)
    output = model(ids[:, 9:], cache=cache)
    assert output.cache is cache
    assert_close(output.logits, logits(stock, ids)[:, 9:])
    with pytest.raises(kvfold.InvalidInput, match="gradient"):
        output.logits.sum().backward()


def test_dropout_and_a_changed_dtype_raise():
    model = kvfold.attach(build("gpt2").train())
    cache = kvfold.Cache(model)
    with pytest.raises(kvfold.InvalidInput, match=r"eval\(\)"):
        logits(model, prompt(3), cache)
    logits(model.eval(), prompt(3), cache)
    with pytest.raises(kvfold.InvalidInput, match="dtype"):
        logits(model.bfloat16(), prompt(3), cache)


def test_a_prompt_beyond_the_context():
    model = kvfold.attach(build("gpt2", max_position_embeddings=32))
    cache = kvfold.prefill(model, prompt(20), kvfold.Cache(model))
    for run, tokens in ((generate, 33), (logits, 13), (kvfold.prefill, 13)):
        with pytest.raises(kvfold.InvalidInput, match=r"33 tokens.*context is 32"):
            run(model, prompt(tokens), cache)
    assert cache.get_seq_length() == 20


@pytest.mark.parametrize("tokens", [12, 20])
def test_phi3_keeps_the_cache_at_the_long_rope_switch(tokens):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    stock = build("phi3", rope_parameters=rope, original_max_position_embeddings=16, max_position_embeddings=64)
    model = kvfold.attach(copy.deepcopy(stock))
    cache = kvfold.Cache(model, "exact")
    assert_same(generate(model, prompt(tokens), cache, new=10), generate(stock, prompt(tokens), new=10))
    assert cache.get_seq_length() == tokens + 9

    ids = prompt(30)
    cache = kvfold.prefill(model, ids[:, :29], kvfold.Cache(model, "exact"), chunk_size=4)
    assert_close(logits(model, ids[:, 29:], cache), logits(stock, ids)[:, 29:])
    with pytest.raises(kvfold.InvalidInput, match="RoPE"):
        logits(model, ids, kvfold.prefill(model, ids[:, :5], kvfold.Cache(model)))


def test_torch_compile():
    (stock, model), ids = pair("llama"), prompt(9)
    for compiled in (torch.compile(model, backend="eager"), torch.compile(model.forward, backend="eager")):
        cache = kvfold.Cache(model, "exact")
        assert_close(torch.cat([logits(compiled, part, cache) for part in ids.split(8, 1)], 1), logits(stock, ids))
        assert_close(logits(compiled, ids, use_cache=False), logits(stock, ids))


def test_an_offloaded_model(tmp_path):
    stock = pair("llama")[0]
    stock.save_pretrained(tmp_path)
    places = {"model.embed_tokens": "disk", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = kvfold.attach(hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path))
    cache = kvfold.prefill(model, prompt(9)[:, :8], kvfold.Cache(model, "exact"))
    assert_same(generate(model, prompt(9), cache), generate(stock, prompt(9)))


def test_lora_works_and_prefill_refuses_prompt_tuning():
    import peft

    lora = peft.get_peft_model(build("llama"), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    expected = generate(lora, prompt(9))
    cache = kvfold.prefill(kvfold.attach(lora), prompt(9)[:, :8], kvfold.Cache(lora, "exact"))
    assert_same(generate(lora, prompt(9), cache), expected)
    tuned = peft.get_peft_model(build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    cache = kvfold.Cache(kvfold.attach(tuned.eval()))
    with pytest.raises(kvfold.UnsupportedModel, match="prompt tuning"):
        kvfold.prefill(tuned, prompt(20), cache, chunk_size=8)
    assert cache.get_seq_length() == 0


def test_prefill_forgets_the_position_shift_of_an_earlier_image():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = hf.Qwen3_5Config(text_config=build("qwen3_5_text").config.to_dict(), vision_config=vision)
    model, ids = kvfold.attach(hf.AutoModelForImageTextToText.from_config(config).eval()), prompt(30)
    expected = generate(model, ids)
    model.model.rope_deltas = torch.tensor([[-7]])
    cache = kvfold.prefill(model, ids[:, :29], kvfold.Cache(model, "exact"), chunk_size=8)
    assert_same(generate(model, ids, cache), expected)
