"""A stored cache serves only a model that would have computed it."""

import threading
import warnings

import peft
import pytest
import torch
from models import build, prompt
from torch.utils._pytree import tree_map_only

import kvfold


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
