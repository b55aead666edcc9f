"""A stored cache serves only a model that would have computed it."""

import functools
import shutil
import threading
import warnings
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers as hf
from models import build, prompt
from torch.utils._pytree import tree_map_only
from transformers.models.llama.modeling_llama import LlamaDecoderLayer as Layer

import kvfold
from kvfold.hf.hooks import only_watches

STRENGTH = 1.0


class Rounding(torch.Tensor):
    """A weight that also rounds the activations that it meets, as torchao's do."""

    @staticmethod
    def __new__(cls, inner, step):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, step):
        self.inner, self.step = inner, step

    def __tensor_flatten__(self):
        return ["inner"], {"step": self.step}

    @staticmethod
    def __tensor_unflatten__(tensors, options, *_):
        return Rounding(tensors["inner"], **options)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.detach.default:
            return Rounding(args[0].inner, args[0].step)
        return function(*tree_map_only(Rounding, lambda x: x.inner, args), **kwargs or {})


class RoundingLinear(torch.nn.Linear):
    def forward(self, x):
        return super().forward((x / self.step).round() * self.step)


def variant(kind, step):
    model = build("llama")
    layer = model.model.layers[0].mlp.down_proj
    if kind == "packed":
        layer.weight.data += step
        with warnings.catch_warnings(action="ignore"):
            model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, dtype=torch.qint8)
    elif kind == "subclass":
        layer.weight = torch.nn.Parameter(Rounding(layer.weight.data, step), requires_grad=False)
    elif kind == "module":
        layer.__class__, layer.step = RoundingLinear, step
    elif kind == "hook":
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] / step).round() * step)
    elif kind == "forward":
        layer.forward = lambda x: torch.nn.Linear.forward(layer, (x / step).round() * step)
    return kvfold.attach(model)


def reused(folder, model):
    return kvfold.PrefixStore(folder).prefill(model, prompt(100)).stats().reused_tokens


@pytest.mark.parametrize("kind", ["packed", "subclass", "module", "hook", "forward"])
def test_models_that_differ_only_in_packed_weights_or_arithmetic(kind, tmp_path):
    one, same, other, plain = variant(kind, 0.5), variant(kind, 0.5), variant(kind, 0.25), variant(None, 0)
    assert [reused(tmp_path, model) for model in (one, other, plain, same)] == [0, 0, 0, 99]
    kvfold.prefill(one, prompt(20), kvfold.Cache(one)).save(tmp_path / "file")
    assert kvfold.Cache.load(tmp_path / "file", same).get_seq_length() == 20
    for model in (other, plain):
        with pytest.raises(kvfold.CacheFileError, match="another model"):
            kvfold.Cache.load(tmp_path / "file", model)


def steer(module, inputs, output):
    return output + STRENGTH if isinstance(module, torch.nn.Embedding | Layer) else None


@pytest.mark.parametrize("place", ["model.embed_tokens", "model.layers.0", "model.layers.0.mlp", "all", "class"])
def test_a_hook_that_changes_a_result_shares_nothing_with_the_plain_model(place, tmp_path, monkeypatch):
    model, stock = variant(None, 0), torch.nn.Embedding.forward
    assert reused(tmp_path, model) == 0
    kvfold.prefill(model, prompt(20), kvfold.Cache(model)).save(tmp_path / "file")
    if place == "class":
        patched = functools.wraps(stock)(lambda self, x: steer(self, x, stock(self, x)))
        monkeypatch.setattr(torch.nn.Embedding, "forward", patched)
        hook = nullcontext()
    elif place == "all":
        hook = torch.nn.modules.module.register_module_forward_hook(steer)
    else:
        hook = model.get_submodule(place).register_forward_hook(steer)
    with hook:
        assert [reused(tmp_path, model), reused(tmp_path, model)] == [0, 99]
        monkeypatch.setitem(globals(), "STRENGTH", 2.0)
        assert reused(tmp_path, model) == 0
        with pytest.raises(kvfold.CacheFileError, match="hooked"):
            kvfold.Cache.load(tmp_path / "file", model)


def test_hooks_that_differ_only_in_a_module_of_their_own(tmp_path):
    model, probe = variant(None, 0), torch.nn.Linear(64, 64)
    model.model.embed_tokens.register_forward_hook(lambda _, __, x: probe(x))
    assert [reused(tmp_path, model), reused(tmp_path, model)] == [0, 99]
    probe.bias.data += 1
    assert reused(tmp_path, model) == 0


def test_only_hooks_that_surely_watch_are_passed_over(tmp_path):
    seen, count, vector = [], 0, torch.ones(64)

    def counts(module, inputs, output):
        nonlocal count
        count += inputs[0].shape[1]

    def keeps(store, module, inputs, output):
        store["last"] = output.detach().float().mean(1)

    def adds(module, inputs, output):
        hidden = output[0]
        hidden += 1

    def assigns(module, inputs, output):
        output[0][-1] = 0

    def delegates(module, inputs, output):
        adds(module, inputs, output)

    def sometimes(module, inputs, output):
        if output.shape[1] > 999:
            return -output

    def fills(module, inputs, output):
        torch.add(output, vector, out=output)

    watchers = [counts, functools.partial(keeps, {}), lambda _, x, __: seen.append(x[0].shape[1])]
    changers = [adds, assigns, delegates, sometimes, fills, eval("lambda *_: None")]
    changers.append(lambda _, __, x: seen.append(x.mul_(2)))
    changers.append(lambda _, __, x: vector.add(x))
    changers.append(lambda _, __, options: options.update(position_ids=None))
    assert not any(map(only_watches, changers))
    model = variant(None, 0)
    assert reused(tmp_path, model) == 0
    for hook in watchers:
        model.model.embed_tokens.register_forward_hook(hook)
    assert reused(tmp_path, model) == 99


def test_overwriting_a_models_files_changes_nothing_once_it_is_attached(tmp_path):
    build("llama").save_pretrained(tmp_path / "old")
    build("llama").apply(lambda x: [y.data.add_(1) for y in x.parameters(False)]).save_pretrained(tmp_path / "new")
    model = kvfold.attach(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "old"))
    before = {name: x.clone() for name, x in model.state_dict().items()}
    shutil.copyfile(tmp_path / "new/model.safetensors", tmp_path / "old/model.safetensors")
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())


def test_what_cannot_be_identified_is_never_shared(tmp_path):
    model, opaque = variant(None, 0), threading.Lock()
    model.model.layers[0].mlp.register_forward_hook(lambda *_: opaque and None)
    with pytest.warns(UserWarning, match="cannot be identified"):
        assert [reused(tmp_path, model), reused(tmp_path, model)] == [0, 0]


def test_an_idle_adapter_loses_no_entry(tmp_path):
    def lora():
        return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)

    assert reused(tmp_path, variant(None, 0)) == 0
    model = kvfold.attach(peft.get_peft_model(build("llama"), lora()).eval())
    assert reused(tmp_path, model) == 0
    model.add_adapter("idle", lora())
    assert reused(tmp_path, model.eval()) == 99
    with model.disable_adapter():
        assert reused(tmp_path, model) == 99
    model.set_adapter("idle")
    assert reused(tmp_path, model) == 0
