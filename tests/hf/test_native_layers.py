"""A pass runs the layers natively where that is known to be right, and on their own code everywhere else."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from models import assert_close, assert_same, generate, logits, prompt
from models import build as build_model
from oracle import DTYPES, relative_error
from torch import nn
from transformers.models.llama import modeling_llama

import kvfold

GROUPED = {"num_key_value_heads": 2}
WHOLE = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "qwen2": GROUPED,
    "qwen3": {},
    "phi3": GROUPED | {"partial_rotary_factor": 0.5},
    "granite": GROUPED | {"residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 2.0},
    "gemma2": {},
    "gemma3_text": {},
}


def twins(family="llama", dtype=torch.float32, **options):
    stock = build_model(family, **WHOLE.get(family, {}) | options)
    with torch.no_grad():
        for weight in stock.parameters():
            if weight.ndim == 1:  # norms and biases start at 1 or 0, which would hide their loss
                weight += 0.2 * torch.randn_like(weight)
    return stock.to(dtype), kvfold.attach(copy.deepcopy(stock))


def run(model, **options):
    cache = kvfold.Cache(model, "exact", **options)
    output = torch.cat([logits(model, part, cache) for part in prompt(21).split(20, 1)], 1)
    return output, cache.stats()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", WHOLE)
def test_a_family_is_no_further_from_float64_than_its_own_code(build, family, dtype):
    stock, model = twins(family, dtype)
    (actual, stats), expected = run(model), logits(copy.deepcopy(stock).double(), prompt(21))
    assert (stats.runner, stats.fallback_reason) == ("native", None)
    assert relative_error(actual, expected) < 1e-5 + 1.2 * relative_error(logits(stock, prompt(21)), expected)


@pytest.mark.parametrize("family", WHOLE)
def test_a_padded_batch_with_a_long_prompt(family):
    (stock, model), ids = twins(family), prompt(150, 3)
    cache, mask = kvfold.Cache(model, "exact"), (torch.arange(150) >= torch.tensor([[0], [149], [70]])).long()
    assert_same(generate(model, ids, cache, mask), generate(stock, ids, None, mask))
    assert cache.stats().runner == "native"


@pytest.mark.parametrize(
    "setting", [{"evict": kvfold.SnapKV(0.5)}, {"evict": kvfold.H2O(0.5)}, {"prune": kvfold.ThinK(0.25)}]
)
def test_policies_see_the_same_queries(setting, monkeypatch):
    model, results = twins("qwen3")[1], {}
    for switch in "01":
        monkeypatch.setenv("KVFOLD_NO_LINEAR", switch)
        output = generate(model, prompt(200), cache := kvfold.Cache(model, "exact", **setting))
        results[cache.stats().runner] = output
    assert_same(results["native"], results["transformers"])


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_5_text", {}), ("deepseek_v3", {}), ("mixtral", GROUPED), ("olmo", GROUPED | {"clip_qkv": 30.0})],
)
def test_other_families_have_their_common_parts_fused(family, options):
    stock, model = twins(family, **options)
    actual, stats = run(model)
    assert stats.runner == "mixed"
    assert stats.fallback_reason
    assert_close(actual, logits(stock, prompt(21)), 5e-4)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def add_adapter(model, _):
    config = peft.LoraConfig(target_modules=["v_proj"], layers_to_transform=[1], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model).eval()


CHANGES = {
    "hook": ("mixed", lambda _, x: x.mlp.up_proj.register_forward_hook(lambda *call: 2 * call[2])),
    "pre-hook": ("mixed", lambda _, x: x.input_layernorm.register_forward_pre_hook(lambda _, y: y[0] + 1)),
    "layer's hook": ("mixed", lambda _, x: x.register_forward_hook(lambda *call: call[2] + 1)),
    "adapter": ("mixed", add_adapter),
    "method": ("mixed", lambda _, x: setattr(x.mlp.up_proj, "forward", lambda y: 2 * y)),
    "class": ("mixed", lambda _, x: setattr(x.self_attn.o_proj, "__class__", Doubled)),
    "module": ("mixed", lambda _, x: setattr(x, "post_attention_layernorm", nn.LayerNorm(64))),
    "activation": ("mixed", lambda _, x: setattr(x.mlp, "act_fn", nn.ReLU())),
    "parametrisation": (
        "mixed",
        lambda _, x: nn.utils.parametrize.register_parametrization(x.mlp.up_proj, "weight", nn.Tanh()),
    ),
    "transposed data": ("mixed", lambda _, x: x.mlp.up_proj.weight.requires_grad_(False).t_()),
    "plain module": ("native", lambda _, x: setattr(x.mlp, "down_proj", nn.Linear(64, 64))),
    "parameter": ("native", lambda _, x: setattr(x.mlp.up_proj, "weight", nn.Parameter(torch.randn(64, 64) / 8))),
    "data": ("native", lambda _, x: setattr(x.self_attn.k_proj.weight, "data", torch.randn(32, 64) / 8)),
    "in place": ("native", lambda _, x: x.self_attn.q_proj.weight.data.mul_(2)),
    "no bias": ("native", lambda _, x: setattr(x.mlp.up_proj, "bias", None)),
    "scale": ("native", lambda _, x: setattr(x.self_attn, "scaling", 0.01)),
    "epsilon": ("native", lambda _, x: setattr(x.input_layernorm, "variance_epsilon", 50.0)),
}


@pytest.mark.parametrize("has_stamp", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_attach_is_seen(name, has_stamp, monkeypatch):
    if not has_stamp:  # as on Python 3.13
        monkeypatch.setattr("kvfold._native.stamp", lambda *_: None)
    (stock, model), (runner, change) = twins(), CHANGES[name]
    before, _ = run(model)
    for each in (stock, model):
        torch.manual_seed(3)
        change(each, each.model.layers[1])
    actual, stats = run(model)
    assert_close(actual, logits(stock, prompt(21)))
    assert relative_error(actual, before) > 1e-3
    assert stats.runner == runner
    assert runner == "native" or stats.fallback_reason.startswith("Layer 1 ran on its own code: ")


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (nn.Linear, "forward", lambda layer, x: x @ layer.weight.T),
        (modeling_llama.LlamaRMSNorm, "forward", lambda _, x: x.tanh()),
        (modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
    ],
)
def test_patched_library_code_is_seen_and_so_is_its_return(owner, name, replacement, monkeypatch):
    stock, model = twins()
    run(model)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        actual, stats = run(model)
        assert_close(actual, logits(stock, prompt(21)))
    assert (stats.runner != "native", run(model)[1].runner) == (True, "native")


def test_a_layer_that_fails_its_check_is_not_trusted(monkeypatch):
    from kvfold.hf.attaching import native

    blocks_of = native.blocks_of
    monkeypatch.setattr(native, "blocks_of", lambda x: [y._replace(is_gelu=True) for y in blocks_of(x)])
    stock, model = twins()
    actual, stats = run(model)
    assert "computes something else" in stats.fallback_reason
    assert_close(actual, logits(stock, prompt(21)))


def test_everything_can_be_left_to_pytorch(monkeypatch):
    stock, model = twins()
    for name in ("run", "multiply"):
        monkeypatch.setattr(f"kvfold.backends.cpu.decoder.NativeDecoder.{name}", None)
    assert run(model, backend="torch")[1].runner == "transformers"
    monkeypatch.setenv("KVFOLD_NO_LINEAR", "1")
    actual, stats = run(model)
    assert (stats.runner, stats.fallback_reason) == ("transformers", "KVFOLD_NO_LINEAR is set.")
    assert_close(actual, logits(stock, prompt(21)))


def test_each_layers_hidden_states_can_be_asked_for():
    stock, model = twins()
    with torch.no_grad():
        actual = model(prompt(5), cache=kvfold.Cache(model), output_hidden_states=True).hidden_states
        expected = stock(prompt(5), output_hidden_states=True).hidden_states
    assert_close(torch.stack(actual), torch.stack(expected))


def test_the_decoders_own_code_is_skipped_only_while_that_changes_nothing(monkeypatch):
    def steps(model, cache):
        return torch.cat(
            [logits(model, prompt(4)[:, [n]], cache, position_ids=torch.tensor([[n]])) for n in range(4)], 1
        )

    def compare():
        masks.clear()
        actual = steps(model, kvfold.Cache(model, "exact"))
        made = len(masks)
        assert_close(actual, logits(stock, prompt(4)))
        return made

    (stock, model), masks, make = twins(), [], modeling_llama.create_causal_mask
    monkeypatch.setattr(modeling_llama, "create_causal_mask", lambda **options: masks.append(1) or make(**options))
    assert (compare(), compare()) == (1, 0)
    for each in (stock, model):
        each.model.embed_tokens.register_forward_hook(lambda *call: 2 * call[2])
    compare()
    for each in (stock, model):
        each.model.layers[1].register_forward_hook(lambda *call: call[2] + 1)
    assert compare() == 4


def test_weights_are_neither_copied_nor_kept():
    model = twins()[1]
    run(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.model.layers[0].mlp.up_proj.weight.data.zero_()
        assert run(twin)[1].runner == "native"
        assert not torch.equal(run(twin)[0], run(model)[0])
    memory = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    model.bfloat16()
    assert memory() is None
    assert run(model)[1].runner == "native"


def test_passes_of_other_threads_meanwhile():
    def meanwhile(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(logits, model, prompt(21)).result(), expected)
            assert_close(pool.submit(run, model).result()[0], expected)

    model = twins()[1]
    expected, hook = logits(model, prompt(21)), model.model.layers[0].register_forward_hook(meanwhile)
    assert_close(run(model)[0], expected)


def test_a_compiled_part_stays_one_graph():
    stock, model = twins()
    model.model.layers[0].mlp.compile(backend="eager", fullgraph=True)
    assert_close(run(model)[0], logits(stock, prompt(21)))
