"""Scales are read exactly under every naming, bad ones are reported by name, and the cache uses them."""

import json
import math
import re

import pytest
import torch
from checkpoints import load, save_model, tensors
from hypothesis import given
from hypothesis import strategies as st
from models import generate, pair, prompt
from oracle import relative_error
from safetensors.torch import save_file

import kvfold
from kvfold.hf.weights.checkpoint import checkpoint_scales
from kvfold.storage.checkpoints.schemes import Scheme

NAMINGS = [
    ("self_attn.kv_scale", "self_attn.kv_scale", (), torch.float32),
    ("self_attn.k_scale", "self_attn.v_scale", (1,), torch.bfloat16),
    ("self_attn.k_scale", "self_attn.v_scale", (2, 1, 1), torch.float16),
    ("self_attn.k_proj.output_scale", "self_attn.v_proj.output_scale", (), torch.float32),
    ("self_attn.k_proj.k_scale", "self_attn.v_proj.v_scale", (1,), torch.float32),
    ("self_attn.qkv_proj.k_scale", "self_attn.qkv_proj.v_scale", (), torch.float32),
    ("mixer.k_proj.k_scale", "mixer.v_proj.v_scale", (), torch.float32),
]


def checkpoint(key, value, shape, dtype, stack="model.layers"):
    weights = {f"{stack}.{layer}.{key.partition('.')[0]}.k_proj.weight": torch.ones(1) for layer in (0, 1, 10)}
    names = [f"{stack}.{layer}.{leaf}" for layer in (0, 1, 10) for leaf in (key, value)]
    return weights | {name: (torch.rand(shape) + 0.01).to(dtype) for name in names}


def read(folder, content, config=None):
    save_file(content, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config or {}))
    return kvfold.read_fp8_scales(folder)


@pytest.mark.parametrize("stack", ["model.layers", "language_model.model.layers", "backbone.layers"])
@pytest.mark.parametrize("naming", NAMINGS)
def test_each_naming_is_loaded_exactly(naming, stack, tmp_path):
    content = checkpoint(*naming, stack)
    others = ["q_scale", "q_proj.output_scale", "prob_output_scale", "k_zero_point", "k_proj.weight_scale"]
    content |= {f"{stack}.0.self_attn.{leaf}": torch.zeros(()) for leaf in others}
    content["vision_tower.encoder.layers.0.self_attn.k_scale"] = torch.zeros(())
    expected = {n: tuple(content[f"{stack}.{n}.{leaf}"].float().squeeze() for leaf in naming[:2]) for n in (0, 1, 10)}
    torch.testing.assert_close(read(tmp_path, content), expected, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [None, 0.0, -1.0, math.nan, math.inf])
@pytest.mark.parametrize("naming", NAMINGS)
def test_a_missing_or_bad_scale_is_named(naming, bad, tmp_path):
    content, name = checkpoint(*naming), f"model.layers.1.{naming[1]}"
    if bad is None:
        del content[name]
    else:
        content[name].view(-1)[-1] = bad
    with pytest.raises(kvfold.InvalidInput, match=re.escape(name)):
        read(tmp_path, content)


def test_a_pair_wins_over_kv_scale(tmp_path):
    pairs = checkpoint(*NAMINGS[1])
    torch.testing.assert_close(read(tmp_path, checkpoint(*NAMINGS[0]) | pairs), read(tmp_path, pairs))


def test_layers_without_keys_need_no_scales(tmp_path):
    content = {f"model.layers.{layer}.self_attn.k_proj.weight": torch.ones(1) for layer in range(4)}
    content |= {"model.layers.0.self_attn.A_log": torch.ones(1), "model.layers.1.self_attn.kv_scale": torch.ones(())}
    assert list(read(tmp_path, content, {"text_config": {"num_hidden_layers": 3, "num_kv_shared_layers": 1}})) == [1]


def test_other_kinds_of_scale_are_refused(tmp_path):
    with pytest.raises(kvfold.InvalidInput, match="8-bit int"):
        read(tmp_path, checkpoint(*NAMINGS[1]), {"quantization_config": {"kv_cache_scheme": {"type": "int"}}})
    with pytest.raises(kvfold.InvalidInput, match=r"k_scale .* not \[2, 4\]"):
        read(tmp_path, checkpoint(*NAMINGS[1][:2], (2, 4), torch.float32))


def test_missing_and_damaged_files_are_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(kvfold.InvalidInput, match="Give a model's folder"):
            kvfold.read_fp8_scales(path)
    assert read(tmp_path, {"lm_head.weight": torch.ones(9)}) == {}
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-5])
    with pytest.raises(kvfold.InvalidInput, match=r"model\.safetensors"):
        kvfold.read_fp8_scales(tmp_path)


def vllm_file(folder, ranks, dtype="float8_e4m3fn"):
    path = folder / "kv_cache_scales.json"
    path.write_text(json.dumps({"model_type": "llama", "kv_cache": {"dtype": dtype, "scaling_factor": ranks}}))
    return path


def test_vllms_file_gives_the_largest_over_ranks(tmp_path):
    file = vllm_file(tmp_path, {"0": {"0": 0.5, "1": 0.125}, "1": {"0": 0.25, "1": 2}})
    assert kvfold.read_fp8_scales(file) == kvfold.read_fp8_scales(tmp_path) == {0: (0.5, 0.5), 1: (2.0, 2.0)}
    with pytest.raises(kvfold.InvalidInput, match="float8_e5m2"):
        kvfold.read_fp8_scales(vllm_file(tmp_path, {"0": {"0": 1}}, "float8_e5m2"))


@pytest.mark.parametrize("bad", [{}, {"1": 0}, {"1": -1}, {"1": math.nan}, {"1": "1"}, {"1": 10**400}])
def test_a_bad_entry_of_vllms_file_is_named(bad, tmp_path):
    with pytest.raises(kvfold.InvalidInput, match=re.escape("scaling_factor[1][1]")):
        kvfold.read_fp8_scales(vllm_file(tmp_path, {"0": {"0": 1, "1": 1}, "1": {"0": 1} | bad}))


@given(st.floats(0, 60000, width=32, allow_subnormal=False), st.sampled_from(["float32", "bfloat16", "float16"]))
def test_a_written_scale_covers_what_was_measured(largest, dtype):
    pair = torch.tensor([largest]), torch.tensor([1.0])
    scale = Scheme("compressed-tensors").scales({0: pair}, {"dtype": dtype})[0][0].float()
    assert scale > 0
    assert largest / scale <= 448.0001
    assert largest < 0.1 or largest / scale > 444


def with_scales(folder, scales, family="llama"):
    save_model(folder, family)
    named = {f"model.layers.{name}": torch.tensor(scale) for name, scale in scales.items()}
    save_file(tensors(folder) | named, folder / "model.safetensors")
    return kvfold.attach(load(folder))


def test_a_model_finds_the_scales_of_its_checkpoint(tmp_path):
    model = with_scales(tmp_path / "a", {"0.self_attn.kv_scale": 0.5, "1.self_attn.kv_scale": 0.25})
    assert checkpoint_scales(model) == {0: (0.5, 0.5), 1: (0.25, 0.25)}
    assert checkpoint_scales(with_scales(tmp_path / "b", {})) is None
    assert checkpoint_scales(pair("llama")[1]) is None


def test_scales_are_found_in_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--some--model"
    model = with_scales(repository / "snapshots" / ("a" * 40), {f"{n}.self_attn.kv_scale": 0.5 for n in (0, 1)})
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model.name_or_path = "some/model"
    assert checkpoint_scales(model) == {0: (0.5, 0.5), 1: (0.5, 0.5)}


def test_a_latent_model_takes_the_larger_scale_for_both(tmp_path):
    scales = {f"{n}.self_attn.{side}_scale": scale for n in (0, 1) for side, scale in (("k", 0.5), ("v", 0.25))}
    assert checkpoint_scales(with_scales(tmp_path, scales, "deepseek_v3")) == {0: (0.5, 0.5), 1: (0.5, 0.5)}


def test_a_cache_uses_the_checkpoints_scales_unless_told_otherwise(tmp_path):
    model = with_scales(tmp_path, {"0.self_attn.kv_scale": 0.005, "1.self_attn.kv_scale": 0.25})
    options = {"checkpoint": None, "given": {0: (0.005, 0.005), 1: (0.25, 0.25)}, "dynamic": "dynamic"}
    caches = {source: kvfold.Cache(model, "fp8_e4m3", scales=scales) for source, scales in options.items()}
    found = {source: generate(model, prompt(80), cache)[1] for source, cache in caches.items()}
    assert [cache.stats().fp8_scales for cache in caches.values()] == list(options)
    assert [cache.stats().clipped_values > 0 for cache in caches.values()] == [True, True, False]
    assert torch.equal(found["checkpoint"], found["given"])
    assert not torch.equal(found["checkpoint"], found["dynamic"])
    assert "checkpoint FP8 scales" in str(caches["checkpoint"].fork().stats())
    assert [kvfold.Cache(model, x).stats().fp8_scales for x in ("fp8_e5m2", "int8")] == ["dynamic", None]
    assert kvfold.Cache(pair("llama")[1], "fp8_e4m3").stats().fp8_scales == "dynamic"


@pytest.mark.parametrize("second", [{}, {"1.self_attn.kv_scale": 0.0}])
def test_bad_scales_stop_only_a_cache_that_would_use_them(second, tmp_path):
    model = with_scales(tmp_path, {"0.self_attn.kv_scale": 0.5} | second)
    with pytest.raises(kvfold.InvalidInput, match=re.escape("model.layers.1.self_attn.kv_scale")):
        kvfold.Cache(model, "fp8_e4m3")
    assert kvfold.Cache(model, "fp8_e4m3", scales="dynamic").stats().fp8_scales == "dynamic"
    assert kvfold.Cache(model, "int8").stats().fp8_scales is None


@pytest.mark.parametrize("options", [{}, {"scheme": "compressed-tensors", "per_head": True}])
def test_a_calibrated_model_generates_with_its_scales(options, tmp_path):
    result = kvfold.calibrate(save_model(tmp_path / "a"), tmp_path / "b", calib_size=2, **options)
    model, plain = kvfold.attach(load(tmp_path / "b")), pair("llama")[1]
    cache = kvfold.Cache(model, "fp8_e4m3")
    found = generate(model, prompt(40), cache, new=2)[1]
    expected = generate(plain, prompt(40), kvfold.Cache(plain, "fp8_e4m3", scales=result.scales), new=2)[1]
    assert cache.stats().fp8_scales == "checkpoint"
    # compressed-tensors also rounds the keys that a pass reads exactly.
    assert relative_error(found, expected) < (0.3 if options else 1e-4)
