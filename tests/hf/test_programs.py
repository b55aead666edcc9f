"""A pass runs as a program where that is known to be right, and on the model's own code everywhere else."""

import copy
import gc
import pickle
import random
import re
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import peft
import pytest
import torch
from models import TABLES, assert_close, assert_same, generate, logits, prompt
from models import build as build_model
from oracle import DTYPES, relative_error
from torch import nn
from transformers.models.llama import modeling_llama

import kvfold
from kvfold.backends import operations
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.hf.attaching.parts import LiveWeights
from kvfold.hf.attaching.steps import runnable
from kvfold.models import families
from kvfold.runtime.feed import Feed

NEWER = ["smollm3", "qwen3_5_moe_text", "qwen3_next", "qwen3_moe", "gemma4_text", "gpt_oss", "lfm2", "deepseek_v3"]
NEWER += ["kimi_linear"]


def twins(name="llama", dtype=torch.float32, **options):
    stock = build_model(name.split()[0], **TABLES.get(name, {}) | options)
    with torch.no_grad():
        for label, weight in stock.state_dict().items():
            if weight.ndim == 1 or label.endswith("bias"):  # these start at 1 or 0, which would hide their loss
                weight += 0.2 * torch.randn_like(weight)
    return stock.to(dtype), kvfold.attach(copy.deepcopy(stock))


def run(model, **options):
    cache = kvfold.Cache(model, "exact", **options)
    output = torch.cat([logits(model, part, cache) for part in prompt(21).split(20, 1)], 1)
    return output, cache.stats()


def exact(stock):
    twin = copy.deepcopy(stock).double()
    twin.set_experts_implementation("eager")  # the only one for float64
    return twin


def usual_error(actual, expected):
    """The median over tokens, since 16 bits may send one of them to another expert."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def feed(model, ids, evict=None):
    return Feed(Sequence(kvfold.Cache(model, "exact", evict).state.settings), encode_ids(ids[0]))


def test_every_table_is_tested():
    assert {name.split()[0] for name in TABLES} == set(families.FAMILIES)


@pytest.mark.thinned(3)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", TABLES)
def test_a_family_is_no_further_from_float64_than_its_own_code(build, family, dtype):
    stock, model = twins(family, dtype)
    (actual, stats), expected = run(model), logits(exact(stock), prompt(21))
    assert (stats.runner, stats.fallback_reason) == ("native", None)
    error = usual_error if dtype != torch.float32 and "experts" in str(stock) else relative_error
    assert error(actual, expected) < 1e-5 + 1.2 * error(logits(stock, prompt(21)), expected)


# The stock LFM2 convolves the bias of its padding too.
@pytest.mark.thinned(2)
@pytest.mark.parametrize("family", [name for name in TABLES if name != "lfm2 with biases"])
def test_a_padded_batch_with_a_long_prompt(family):
    (stock, model), ids = twins(family), prompt(150, 3)
    cache, mask = kvfold.Cache(model, "exact"), (torch.arange(150) >= torch.tensor([[0], [149], [70]])).long()
    assert_same(generate(model, ids, cache, mask), generate(stock, ids, None, mask))
    assert cache.stats().runner == "native"


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text", "deepseek_v3", "gpt_oss"])
def test_only_the_wanted_tokens_reach_the_head(family):
    (stock, model), texts = twins(family), [prompt(count, seed=count) for count in (30, 1, 7)]
    expected = torch.cat([logits(stock, text)[0] for text in texts])
    for evict in (None, kvfold.SnapKV(0.5)):  # a policy takes attention through Python
        feeds = [feed(model, text, evict) for text in texts]
        for wanted in ([], [29], [37], [29, 30, 37], [35, 3, 4], list(range(38))):
            assert_close(runnable(model).run(feeds, wanted)[0], expected[wanted])


@pytest.mark.thinned(3)
@pytest.mark.parametrize("family", NEWER)
@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e4m3"])
def test_every_format_gives_what_it_gives_under_the_models_own_code(family, format, monkeypatch):
    model = twins(family)[1]
    cache = kvfold.prefill(model, prompt(200), kvfold.Cache(model, format))
    actual = logits(model, prompt(3), fork := cache.fork())
    monkeypatch.setenv("KVFOLD_NO_LINEAR", "1")
    assert fork.stats().runner == "native"
    assert relative_error(actual, logits(model, prompt(3), cache)) < 0.02


@pytest.mark.thinned(3)
@pytest.mark.parametrize("family", ["qwen3", *NEWER])
@pytest.mark.parametrize(
    "setting", [{"evict": kvfold.SnapKV(0.5)}, {"evict": kvfold.H2O(0.5)}, {"prune": kvfold.ThinK(0.25)}]
)
def test_policies_see_the_same_queries(family, setting, monkeypatch):
    model, results = twins(family)[1], {}
    if "prune" in setting and family in ("deepseek_v3", "kimi_linear"):
        setting = {"evict": kvfold.KeyDiff(0.5)}  # latents have no channels to prune
    for switch in "01":
        monkeypatch.setenv("KVFOLD_NO_LINEAR", switch)
        output = generate(model, prompt(200), cache := kvfold.Cache(model, "exact", **setting))
        results[cache.stats().runner] = output
    assert_same(results["native"], results["transformers"])


def test_a_model_with_no_table_runs_on_its_own_code():
    stock, model = twins("olmo", num_key_value_heads=2, clip_qkv=30.0)
    actual, stats = run(model)
    assert (stats.runner, stats.fallback_reason) == ("transformers", "kvfold has no table for a model of type olmo.")
    assert_close(actual, logits(stock, prompt(21)), 5e-4)


@pytest.mark.thinned(5)
@pytest.mark.parametrize("share", range(5))
@pytest.mark.parametrize("family", ["gemma4_text with experts", "ministral3", "olmo3", "phi3", *NEWER])
def test_a_hook_on_any_module_sees_and_changes_what_it_would_in_the_stock_model(family, share):
    """One module of each kind, in a padded batch."""
    (stock, model), ids, mask = twins(family), prompt(9, 2), (torch.arange(9) < torch.tensor([[9], [6]])).long()
    names = list({(re.sub(r"\d+", "", name), type(x)): name for name, x in stock.named_modules() if name}.values())
    random.Random(0).shuffle(names)
    for name in names[share::5]:
        shapes, results = [], []

        def change(_, args, options, output, shapes=shapes):
            shapes.append([getattr(x, "shape", None) for x in (*args[:1], options.get("hidden_states"))])
            if isinstance(output, tuple):
                return 1.5 * output[0], *output[1:]
            return 1.5 * output if isinstance(output, torch.Tensor) else output

        for each, cache in ((stock, None), (model, kvfold.Cache(model, "exact"))):
            with each.get_submodule(name).register_forward_hook(change, with_kwargs=True):
                results.append(logits(each, ids, cache, attention_mask=mask)[mask.bool()])
        assert_close(*results, 2e-4)
        assert cache.stats().runner != "transformers", name
        # A recurrent layer runs in pieces, and what it or attention is given depends on the padding.
        if not re.search(r"linear_attn|conv|rotary|experts|kv_b|^kimi", f"{family[:4]} {name}"):
            assert shapes[: len(shapes) // 2] == shapes[len(shapes) // 2 :], name


@pytest.mark.parametrize(
    ("place", "reason"),
    [
        ("mlp.up_proj", "model.layers.1.mlp.up_proj ran on its own code: it has a hook."),
        ("mlp.act_fn", "model.layers.1.mlp ran on its own code: its act_fn has a hook."),
        ("self_attn.q_norm", "model.layers.1.self_attn ran on its own code: its q_norm has a hook."),
    ],
)
def test_only_the_unknown_part_is_called_and_the_reason_names_it(place, reason):
    model, seen, called = twins("qwen3")[1], [], set()
    model.model.layers[1].get_submodule(place).register_forward_hook(lambda *call: seen.append(call[2].shape[1]))
    assert run(model)[1].fallback_reason == reason
    assert seen == [20, 1]  # and not the trial's tokens
    sys.setprofile(lambda frame, *_: frame.f_code.co_name == "_call_impl" and called.add(frame.f_locals["self"]))
    try:
        run(model)
    finally:
        sys.setprofile(None)
    assert called & set(model.model.layers.modules()) == set(model.get_submodule(reason.split()[0]).modules())


def test_a_hook_that_changes_its_input_in_place():
    stock, model = twins()
    for each in (stock, model):
        each.model.layers[1].input_layernorm.register_forward_pre_hook(lambda _, args: args[0].add_(1))
    assert_close(run(model)[0], logits(stock, prompt(21)))


def python_calls(call):
    """How many there are, and how many frames lie between `call` and the kernels."""
    calls, depths = [], []

    def count(frame, event, _):
        calls.append(event == "call")
        if event == "call" and frame.f_code.co_name == "start":  # it is called from the frame that runs them
            depths.append([x.f_code for x, _ in traceback.walk_stack(frame.f_back)].index(call.__code__))

    sys.setprofile(count)
    try:
        call()
    finally:
        sys.setprofile(None)
    return sum(calls), max(depths)


@pytest.mark.parametrize("family", ["llama", *NEWER])
def test_a_steps_python_calls_do_not_grow_with_the_layers(family):
    def measure(repeats):
        config = vars(build_model(family, **TABLES[family]).config)
        names = "layer_types", "no_rope_layers", "mlp_layer_types", "num_hidden_layers"
        model = twins(family, **{name: config[name] * repeats for name in names if config.get(name)})[1]
        cache = kvfold.prefill(model, prompt(100), kvfold.Cache(model, "int4"))
        feeds = [Feed(cache.state.rows.sequences[0], encode_ids([5]))]
        steps = (lambda: logits(model, prompt(1), cache)), lambda: runnable(model).run(feeds)
        return [python_calls(step) for step in steps * 2][2:]

    few, many = measure(1), measure(3)
    assert few == many
    assert many[1][1] == 2


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
def test_nor_do_those_of_the_engines_whole_step(family):
    def measure(repeats):
        kinds, calls, totals = build_model(family).config.layer_types * repeats, [], []
        model = build_model(family, layer_types=kinds, num_hidden_layers=len(kinds))
        threading.setprofile(lambda _, event, __: calls.append(event == "call"))
        try:
            with kvfold.Engine(model, draft=False) as engine:
                engine.submit(kvfold.Request([1, 2, 3], 12), lambda _: totals.append(sum(calls)))
        finally:
            threading.setprofile(None)
        return min(after - before for before, after in pairwise(totals[3:-2]))

    assert measure(1) == measure(3)


def test_a_closed_engine_does_not_keep_its_model():
    model = build_model("llama")
    memory = weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        with kvfold.Engine(model) as engine:
            engine.generate(kvfold.Request([1, 2, 3], 2))
        del model, engine
        assert memory() is None
    finally:
        gc.enable()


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
    assert runner == "native" or re.match(r"model.layers.1[.\w]* ran on its own code: ", stats.fallback_reason)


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
    monkeypatch.setattr(LiveWeights, "activation", lambda *_: operations.GELU_TANH)
    stock, model = twins()
    actual, stats = run(model)
    assert "computes something else" in stats.fallback_reason
    assert_close(actual, logits(stock, prompt(21)))


def test_everything_can_be_left_to_pytorch(monkeypatch):
    stock, model = twins()
    monkeypatch.setattr("kvfold.backends.cpu.program.NativeInterpreter.start", None)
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


def double_in_place(module, args, output):
    output[0].mul_(2)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.model.embed_tokens.register_forward_hook(double_in_place),
        lambda x: x.model.norm.register_forward_hook(double_in_place),
        lambda x: x.lm_head.register_forward_hook(double_in_place),
        lambda x: x.model.rotary_emb.register_forward_hook(double_in_place),
        lambda x: x.model.register_forward_hook(double_in_place),
        lambda x: x.register_forward_hook(double_in_place),
        lambda x: setattr(x.model, "embedding_multiplier", 5.0),
        lambda x: setattr(x.config, "logits_scaling", 5.0),
        lambda x: setattr(x.model.layers[0], "residual_multiplier", 2.0),
        lambda x: setattr(x, "lm_head", nn.Sequential(x.lm_head, nn.Tanh())),
    ],
)
def test_a_change_around_the_layers_is_seen(change):
    stock, model = twins("granite")
    before, _ = run(model)
    for each in (stock, model):
        change(each)
    (actual, stats), expected = run(model), logits(stock, prompt(21))
    assert_close(actual, expected)
    assert relative_error(actual, before) > 1e-3
    assert stats.runner == "native"
    assert_close(runnable(model).run([feed(model, prompt(21))])[0], expected[0, -1:])


def test_an_embeddings_scale_that_changes_in_place_is_seen():
    stock, model = twins("gemma3_text")
    run(model)
    for each in (stock, model):
        each.model.embed_tokens.embed_scale.mul_(3)
    assert_close(run(model)[0], logits(stock, prompt(21)))


@torch.no_grad()
def test_embeddings_labels_and_a_bare_decoder():
    (stock, model), ids = twins("granite"), prompt(9, 2)

    def outputs(each, caches):
        embedded = each(inputs_embeds=each.model.embed_tokens(ids), cache=caches[0])
        return embedded.logits, each(ids, labels=ids, cache=caches[1]).loss, each.model(ids, cache=caches[2])[0]

    caches = [kvfold.Cache(model, "exact") for _ in range(3)]
    assert_close(outputs(model, caches), outputs(stock, [None] * 3))
    assert [cache.stats().runner for cache in caches] == ["native"] * 3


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
