"""ThinK, against dense keys with the same channels zeroed."""

import copy

import pytest
from models import assert_close, build, generate, logits, pair, prompt
from oracle import FORMATS, histories, relative_error
from transformers import DynamicCache

import kvfold


def zeroed_by_formula(stock, ids, ratio, lead=0):
    cache, queries = DynamicCache(config=stock.config), []

    def record(module, args, kwargs):
        from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

        plain = module.q_proj(kwargs["hidden_states"]).unflatten(-1, (-1, module.head_dim)).transpose(1, 2)
        queries.append(apply_rotary_pos_emb(plain, plain, *kwargs["position_embeddings"])[0])

    hooks = [layer.self_attn.register_forward_pre_hook(record, with_kwargs=True) for layer in stock.model.layers]
    logits(stock, ids, cache)
    for hook in hooks:
        hook.remove()
    for layer, query in zip(cache.layers, queries, strict=True):
        scores = query[0, :, -32:].unflatten(0, (2, -1)).square().mean((1, 2)) * layer.keys[0].square().mean(1)
        for head, weakest in enumerate(scores.topk(int(scores.shape[1] * ratio), largest=False).indices):
            layer.keys[0, head, lead:-32, weakest] = 0
    return cache


@pytest.mark.parametrize(("width", "ratio"), [(16, 0.5), (32, 0.41)], ids=["half", "19 channels"])
@pytest.mark.parametrize("chunk_size", [50, 150])
def test_equal_to_zeroed_channels(backend, width, ratio, chunk_size):
    stock, model, ids = build("llama", head_dim=width), kvfold.attach(build("llama", head_dim=width)), prompt(150)
    reference = zeroed_by_formula(stock, ids, ratio)
    cache = kvfold.prefill(
        model, ids, kvfold.Cache(model, "exact", prune=kvfold.ThinK(ratio), backend=backend), chunk_size=chunk_size
    )
    for tokens in (1, 5, 1):
        assert_close(logits(model, prompt(tokens), cache), logits(stock, prompt(tokens), reference), 2e-4)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_every_format_reads_narrow_keys(backend, format):
    stock, ids = build("llama", head_dim=32, initializer_range=0.1), prompt(150)
    model = kvfold.attach(copy.deepcopy(stock))
    cache = kvfold.Cache(model, format, prune=kvfold.ThinK(0.41), backend=backend)
    logits(model, ids, cache)
    expected = logits(stock, prompt(8), zeroed_by_formula(stock, ids, 0.41, lead=16 * ("int" in format)))
    assert relative_error(logits(model, prompt(8), cache), expected) < (0.01 if format == "int8" else 0.15)
    assert histories(cache)[0].body.pool.memory.layout.keys.width == 19


def test_half_the_channels_take_half_the_key_bytes():
    model = kvfold.attach(build("llama", head_dim=64, num_attention_heads=2).bfloat16())
    whole, pruned = (
        kvfold.prefill(model, prompt(4000), kvfold.Cache(model, "exact", prune=p)) for p in (None, kvfold.ThinK(0.5))
    )
    assert (whole.nbytes - pruned.nbytes) / (whole.nbytes / 2) >= 0.48


def test_a_short_prompt_is_left_alone_and_pruned_once_it_has_grown():
    stock, model = pair("llama")
    cache = kvfold.Cache(model, "exact", prune=kvfold.ThinK(0.5))
    assert_close(generate(model, prompt(5), cache, new=28)[1], generate(stock, prompt(5), new=28)[1])
    assert histories(cache)[0].records.channels is None
    logits(model, prompt(1), cache)
    assert histories(cache)[0].records.channels.shape == (2, 8)


@pytest.mark.parametrize("ratio", [-0.1, 1, None])
def test_a_ratio_out_of_range(ratio):
    with pytest.raises(kvfold.InvalidInput, match="compression_ratio"):
        kvfold.ThinK(ratio)
