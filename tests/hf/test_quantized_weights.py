"""`quantize_weights`, against a float model whose weights gguf has rounded."""

import copy
import weakref

import gguf
import peft
import pytest
import torch
from models import assert_same, build, generate, logits, prompt
from oracle import relative_error

import kvfold
from kvfold.hf.identity import store_keys
from kvfold.hf.weights.modules import QuantizedEmbedding, QuantizedExperts, QuantizedLinear


def rounded_twin(stock, model):
    twin = copy.deepcopy(stock)
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear | QuantizedEmbedding):
            kind, other = gguf.GGMLQuantizationType[f"Q{module.bits}_0"], twin.get_submodule(name)
            weight = other.weight.data.T if type(other).__name__ == "Conv1D" else other.weight.data
            whole = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 32)).contiguous().numpy()
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(whole, kind), kind))[:, : weight.shape[1]])
    return twin


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "qwen3_5_text"])
def test_it_computes_with_the_rounded_weights(family, format):
    stock, ids = build(family, initializer_range=0.05), prompt(30)
    model = kvfold.attach(kvfold.quantize_weights(copy.deepcopy(stock), format))
    expected, cache = logits(rounded_twin(stock, model), ids), kvfold.Cache(model, "exact")
    assert (model.lm_head.bits, model.get_input_embeddings().bits) == (8, 8)
    for actual in (logits(model, ids), torch.cat([logits(model, part, cache) for part in ids.split(29, 1)], 1)):
        assert relative_error(actual, expected) < 0.02
    assert (cache.stats().runner == "native") == (family != "gpt2")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_are_rounded_too(family):
    stock = build(family)
    original = stock.model.layers[0].mlp.experts
    for name, weight in original.named_parameters():
        weight.data.normal_(std=3 if "bias" in name else 0.3)  # so that gpt-oss clamps
    experts = kvfold.quantize_weights(copy.deepcopy(stock)).model.layers[0].mlp.experts
    assert isinstance(experts, QuantizedExperts)
    assert all(x.bits == 8 for x in experts.matrices(1))
    x, (weights, chosen) = torch.randn(9, 64), torch.rand(9, experts.num_experts).topk(2)
    with torch.no_grad():
        expected = original(x, chosen, weights)
        assert relative_error(experts(x, chosen, weights), expected) < 0.02
    assert relative_error(experts(x.requires_grad_(), chosen, weights).detach(), expected) < 0.02


def test_gemma_4s_second_table_is_rounded_and_goes_by_its_floats():
    stock = build("gemma4_text")
    model = kvfold.attach(kvfold.quantize_weights(copy.deepcopy(stock), "int4"))
    assert model.model.embed_tokens_per_layer.bits == 8
    released = copy.deepcopy(model)
    released.model.embed_tokens_per_layer = stock.model.embed_tokens_per_layer
    caches = [kvfold.Cache(x, "exact") for x in (model, released)]
    assert relative_error(logits(model, prompt(1), caches[0]), logits(released, prompt(1), caches[1])) < 0.05
    assert caches[0].stats().runner == "native"
    assert store_keys(model, caches[0].state.settings, 9) == store_keys(released, caches[1].state.settings, 9)


@pytest.mark.parametrize(("format", "share"), [("int8", 0.54), ("int4", 0.36)])
def test_after_attach_the_originals_are_freed(format, share):
    model = kvfold.attach(build("llama", tie_word_embeddings=True, vocab_size=96).bfloat16())
    logits(model, prompt(5) % 96, kvfold.Cache(model))
    before = sum(x.nbytes for x in model.parameters())
    memory = [weakref.ref(x.untyped_storage()) for x in model.parameters() if x.ndim == 2]
    assert kvfold.quantize_weights(model, format) is model
    assert not any(x() is not None for x in memory)
    assert sum(x.nbytes for x in (*model.parameters(), *model.buffers())) < share * before
    logits(model, prompt(5) % 96, cache := kvfold.Cache(model))
    assert cache.stats().runner == "native"


def test_it_generates_alike_with_either_cache_and_passes_gradients_on():
    model = kvfold.attach(kvfold.quantize_weights(build("llama")))
    assert_same(generate(model, prompt(9), kvfold.Cache(model, "exact")), generate(model, prompt(9)), 0.01)
    x = torch.randn(3, 64, requires_grad=True)
    model.lm_head(x).sum().backward()
    torch.testing.assert_close(x.grad[0], model.lm_head.weight.sum(0))


def test_each_format_has_its_own_entries_in_a_store(tmp_path):
    def reused(format):
        model = kvfold.attach(kvfold.quantize_weights(build("llama"), format) if format else build("llama"))
        return kvfold.PrefixStore(tmp_path).prefill(model, prompt(300), progress=False).stats().reused_tokens > 0

    assert [reused(x) for x in (None, "int8", "int4") * 2] == [False] * 3 + [True] * 3


def test_what_cannot_work_is_refused_and_changes_nothing(tmp_path):
    model = build("llama")
    expected = logits(model, prompt(5))
    with pytest.raises(kvfold.InvalidInput, match="int8 or int4"):
        kvfold.quantize_weights(model, "int3")
    with model.lm_head.register_forward_hook(lambda *_: None), pytest.raises(kvfold.UnsupportedModel, match="hook"):
        kvfold.quantize_weights(model)
    with pytest.raises(kvfold.UnsupportedModel, match="merge_and_unload"):
        kvfold.quantize_weights(peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["v_proj"])))
    kept, model.lm_head.weight.data[0, 0] = model.lm_head.weight[0, 0].item(), torch.inf
    with pytest.raises(kvfold.InvalidInput, match="not finite"):
        kvfold.quantize_weights(model)
    model.lm_head.weight.data[0, 0] = kept
    assert torch.equal(logits(model, prompt(5)), expected)
    with pytest.raises(kvfold.InvalidInput, match="already"):
        kvfold.quantize_weights(kvfold.quantize_weights(model))
    with pytest.raises(kvfold.InvalidInput, match="quantise it on loading"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
