"""Calibration measures what the cache stores, and writes a folder that other programs load."""

import errno
import json
import os
import shutil
import signal

import pytest
import torch
import transformers as hf
from checkpoints import DOCUMENTS, contents, encode, load, run, save_model, tensors
from models import FAMILIES, HYBRIDS, assert_close, build, logits, pair, prompt

import kvfold
from kvfold.calibration.fp8 import largest_magnitudes
from kvfold.hf.attaching.watching import observe
from kvfold.storage.checkpoints import export
from kvfold.storage.checkpoints.schemes import Scheme
from kvfold.storage.checkpoints.servers import scheme_for, support
from kvfold.text.samples import right_padded

SAMPLES = list(map(encode, DOCUMENTS))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in DOCUMENTS))
    return path


def stored_magnitudes(model):
    """{layer: [2, KV heads]}, from a stock cache that keeps every token, and one sample at a time."""
    largest = {}
    for sample in SAMPLES:
        cache = hf.DynamicCache(config=model.config if model.config.model_type in HYBRIDS else None)
        logits(model, torch.tensor([sample]), cache)
        for index, layer in enumerate(cache.layers):
            if not hasattr(layer, "keys"):
                continue
            found = torch.stack([x[0].abs().amax((1, 2)).float() for x in (layer.keys, layer.values)])
            largest[index] = torch.maximum(found, largest.get(index, found))
    return largest


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_measures_what_a_stock_cache_stores(family, batch_size):
    stock, attached = pair(family)
    expected = stored_magnitudes(stock)
    if hasattr(stock.config, "kv_lora_rank"):
        expected = {layer: found.amax(0).expand(2, -1) for layer, found in expected.items()}
    found = largest_magnitudes(attached, SAMPLES, batch_size)
    torch.testing.assert_close({layer: torch.stack(x) for layer, x in found.items()}, expected, rtol=1e-4, atol=0)


def test_padding_is_left_out_even_if_it_is_the_largest():
    model = kvfold.attach(build("llama"))
    weights = model.model.layers[0].self_attn.v_proj.weight
    model.model.embed_tokens.weight.data[0] = weights[0].detach()
    padded = largest_magnitudes(model, [[0]], 1)[0][1][0]
    assert padded > 1.5 * largest_magnitudes(model, SAMPLES, 3)[0][1][0]


def test_batches_do_not_span_the_switch_of_long_rope():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    rope["original_max_position_embeddings"] = 30
    model = kvfold.attach(build("phi3", original_max_position_embeddings=30, rope_parameters=rope))
    torch.testing.assert_close(largest_magnitudes(model, SAMPLES, 3), largest_magnitudes(model, SAMPLES, 1))


def test_observed_queries_and_keys_give_the_models_attention_weights():
    stock, attached = pair("qwen3")
    seen, tokens = [], len(SAMPLES[0])
    observe(attached, *right_padded(SAMPLES), seen.append)
    with torch.no_grad():
        expected = stock(torch.tensor(SAMPLES[:1]), output_attentions=True).attentions
    assert [x.keys.shape for x in seen] == [(2, sum(map(len, SAMPLES)), 16)] * 2
    for x in seen:
        scores = x.queries[:, tokens - 1, None] @ x.keys[:, :tokens].repeat_interleave(2, 0).mT / 4
        assert_close(scores[:, 0].softmax(-1), expected[x.layer][0, :, -1])


def test_a_failed_observation_leaves_the_model_usable():
    stock, attached = pair("llama")
    with pytest.raises(ZeroDivisionError):
        observe(attached, *right_padded(SAMPLES), lambda seen: 1 / 0)
    assert_close(logits(attached, prompt(5), kvfold.Cache(attached, "exact")), logits(stock, prompt(5)))


def test_the_flags_of_tgi_write_its_layout(source, text, tmp_path, capsys):
    flags = ["--device", "cpu", "--dtype", "float32", "--batch_size", "2", "--calib_size", "8"]
    code, out, err = run(capsys, "calibrate", text, "--model_dir", source, "--output_dir", tmp_path / "a/b", *flags)
    assert code == 0
    assert f"3 samples (all there is), {sum(map(len, SAMPLES))} tokens, from {text}" in err
    assert "2 layers" in out
    written, config = tensors(tmp_path / "a/b"), json.loads((tmp_path / "a/b/config.json").read_text())
    for layer, found in stored_magnitudes(load(source)).items():
        torch.testing.assert_close(written[f"model.layers.{layer}.self_attn.kv_scale"], found.max() / 448)
    added = dict.fromkeys(["kv_cache_dtype", "kv_cache_torch_dtype"], "float8_e4m3fn")
    assert config == json.loads((source / "config.json").read_text()) | added


def test_the_default_text_needs_no_file(source, tmp_path, capsys):
    code, out, _ = run(capsys, "calibrate", "--model", source, "-o", tmp_path, "--calib-size", 3, "--json")
    result = json.loads(out)
    assert (code, result["samples"], result["tokens"]) == (0, 3, 3 * 512)
    assert "built-in" in result["source"]
    assert result["scales"]["1"]["k"] == kvfold.read_fp8_scales(tmp_path)[1][0].item()


@pytest.mark.parametrize("shard", ["1GB", "20kB"])
def test_weights_and_companion_files_are_kept(shard, text, tmp_path):
    source, target = save_model(tmp_path / "source", dtype=torch.bfloat16, shard=shard), tmp_path / "target"
    for name in ("LICENSE", "chat_template.jinja", "pytorch_model.bin"):
        (source / name).write_text(name)
    before = contents(source)
    kvfold.calibrate(source, target, files=text, dtype="float32", scheme="separate")
    assert contents(source) == before
    assert set(contents(target)) == {path for path in before if path.suffix != ".bin"}
    for name in ("LICENSE", "chat_template.jinja", "tokenizer.json", "generation_config.json"):
        assert (target / name).read_bytes() == (source / name).read_bytes()
    assert len({path.stat().st_mode for path in target.iterdir()}) == 1
    old, new = tensors(source), tensors(target)
    assert set(new) - set(old) == {f"model.layers.{n}.self_attn.{x}_scale" for n in (0, 1) for x in "kv"}
    assert all(torch.equal(new[name].view(torch.uint8), x.view(torch.uint8)) for name, x in old.items())
    assert torch.equal(logits(load(target), prompt(9)), logits(load(source), prompt(9)))
    if shard != "1GB":
        index = json.loads((target / "model.safetensors.index.json").read_text())
        assert set(index["weight_map"]) == set(new)
        assert index["metadata"]["total_size"] == sum(x.nbytes for x in new.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_scales_of_each_family_are_read_back_and_clip_nothing(family, text, tmp_path):
    result = kvfold.calibrate(save_model(tmp_path / "a", family), tmp_path / "b", files=text, scheme="separate")
    scales = kvfold.read_fp8_scales(tmp_path / "b")
    torch.testing.assert_close(scales, result.scales, rtol=0, atol=0)
    model = pair(family)[1]
    clipped = {1.001: 0, 0.9: 0}
    for factor in clipped:
        for sample in SAMPLES:
            cache = kvfold.Cache(
                model, "fp8_e4m3", scales={n: (k * factor, v * factor) for n, (k, v) in scales.items()}
            )
            clipped[factor] += kvfold.prefill(model, torch.tensor([sample]), cache).stats().clipped_values
    assert clipped[1.001] == 0 < clipped[0.9]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("per_head", [False, True])
def test_compressed_tensors_loads_and_applies_the_scales(per_head, dtype, text, tmp_path):
    from compressed_tensors.quantization import QuantizationConfig

    source, target = save_model(tmp_path / "source", dtype=dtype), tmp_path / "target"
    result = kvfold.calibrate(source, target, files=text, scheme="compressed-tensors", per_head=per_head)
    declared = QuantizationConfig.model_validate(
        json.loads((target / "config.json").read_text())["quantization_config"]
    )
    assert declared.kv_cache_scheme.strategy == ("attn_head" if per_head else "tensor")
    model, report = load(target, output_loading_info=True)
    assert not any(report.values())
    for layer, found in stored_magnitudes(load(source)).items():
        module = model.model.layers[layer].self_attn
        for loaded, ours, largest in zip((module.k_scale, module.v_scale), result.scales[layer], found, strict=True):
            assert loaded.shape == ((2, 1, 1) if per_head else (1,))
            assert torch.equal(loaded.float().squeeze(), ours)
            ratio = 448 * ours / (largest if per_head else largest.max())
            assert ((ratio > 0.99999) & (ratio < 1.01)).all()
    logits(model, prompt(9), cache := hf.DynamicCache())
    codes = cache.layers[1].keys.float() / model.model.layers[1].self_attn.k_scale.detach().float()
    torch.testing.assert_close(codes, codes.to(torch.float8_e4m3fn).float(), rtol=0.008, atol=0)


@pytest.mark.parametrize(
    ("flags", "scheme", "outcomes"),
    [
        ([], "kv_scale", ["uses", "fails", "ignores"]),
        (["--for", "tgi"], "kv_scale", ["uses", "fails", "ignores"]),
        (["--for", "tgi", "--scheme", "separate"], "separate", ["uses", "fails", "ignores"]),
        (["--for", "vllm"], "compressed-tensors", ["uses", "uses", "uses"]),
        (["--for", "sglang"], "compressed-tensors", ["uses", "uses", "uses"]),
        (["--for", "vllm", "--per-head"], "compressed-tensors", ["fails", "uses", "ignores"]),
    ],
)
def test_the_command_says_which_servers_load_its_folder(flags, scheme, outcomes, source, text, tmp_path, capsys):
    command = "calibrate", text, "--model", source, "-o", tmp_path, "--overwrite", *flags
    result, out = json.loads(run(capsys, *command, "--json")[1]), run(capsys, *command)[1]
    assert result["scheme"] == scheme
    for (server, found), outcome in zip(result["servers"].items(), outcomes, strict=True):
        assert (found["outcome"], found["text"] in out) == (outcome, True)
        flag = {"tgi": "fp8_e4m3fn", "vllm": "fp8", "sglang": "fp8_e4m3"}[server]
        assert found["text"].endswith(f"with --kv-cache-dtype {flag}.") == (outcome == "uses")
    declared = json.loads((tmp_path / "config.json").read_text()).get("quantization_config", {})
    assert declared.get("ignore") == (["Linear"] if scheme == "compressed-tensors" else None)


@pytest.mark.parametrize(
    "flags",
    [
        "triton",
        "vllm --scheme kv_scale",
        "vllm --scheme separate",
        "tgi --per-head",
        "sglang --per-head",
        "tgi --latent-ratio 0",
    ],
)
def test_a_scheme_that_the_server_would_not_use_is_refused(flags, source, text, tmp_path, capsys):
    code, _, err = run(capsys, "calibrate", text, "--model", source, "-o", tmp_path / "out", "--for", *flags.split())
    assert (code, "--for" in err or "Unknown server" in err, os.listdir(tmp_path)) == (1, True, [])


def test_the_scheme_for_a_server_depends_on_the_checkpoint():
    def config(method, family="llama", **more):
        return {"model_type": family, "quantization_config": method and {"quant_method": method, **more}}

    assert scheme_for("vllm", None, False, config("fp8")).name == "separate"
    weights = config("compressed-tensors", config_groups={"group_0": {"targets": ["Linear"]}}, ignore=["lm_head"])
    assert scheme_for("vllm", None, False, weights).config(weights)["quantization_config"]["ignore"] == ["lm_head"]
    assert support("sglang", Scheme("compressed-tensors"), config(None, "novel")).outcome == "unknown"
    for server, refused, cause in (("vllm", config("awq"), "awq weights"), ("sglang", config(None, "qwen2"), "qwen2")):
        with pytest.raises(kvfold.InvalidInput, match=cause):
            scheme_for(server, None, False, refused)


def test_calibrating_again_replaces_the_old_scales(source, text, tmp_path):
    (tmp_path / "x.txt").write_text("x")
    kvfold.calibrate(source, tmp_path / "first", files=tmp_path / "x.txt", scheme="compressed-tensors")
    kvfold.calibrate(tmp_path / "first", tmp_path / "second", files=text)
    kvfold.calibrate(source, tmp_path / "direct", files=text)
    torch.testing.assert_close(tensors(tmp_path / "second"), tensors(tmp_path / "direct"))
    assert "quantization_config" not in (tmp_path / "second/config.json").read_text()


def fail_when_writing(monkeypatch, fail):
    def save_file(tensors, path, metadata):
        path.write_bytes(b"half")
        fail()

    monkeypatch.setattr(export, "save_file", save_file)


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("fail", "expected"),
    [
        (full_disk, 1),
        (lambda: signal.raise_signal(signal.SIGINT), 130),
        (lambda: signal.raise_signal(signal.SIGTERM), 143),
    ],
)
def test_a_failed_run_leaves_nothing(fail, expected, exists, source, text, tmp_path, monkeypatch, capsys):
    if exists:
        shutil.copytree(source, tmp_path / "out")
    before = contents(tmp_path)
    fail_when_writing(monkeypatch, fail)
    code, _, err = run(capsys, "calibrate", text, "--model", source, "-o", tmp_path / "out", "--overwrite")
    assert code == expected
    assert ("No space left" in err) == (fail is full_disk)
    assert contents(tmp_path) == before


def test_a_model_is_overwritten_only_when_asked(source, text, tmp_path):
    kvfold.calibrate(source, tmp_path / "out", files=text)
    (tmp_path / "out/stale").touch()
    with pytest.raises(kvfold.InvalidInput, match="--overwrite"):
        kvfold.calibrate(source, tmp_path / "out", files=text)
    kvfold.calibrate(source, tmp_path / "out", files=text, overwrite=True)
    assert not (tmp_path / "out/stale").exists()
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("target", ["models/a", "models", "models/a/inner", "link", "blobs", "papers", "papers/one"])
def test_the_source_and_other_data_are_never_overwritten(target, source, text, tmp_path):
    model = shutil.copytree(source, tmp_path / "models/a")
    shutil.copytree(source, tmp_path / "blobs")
    (model / "model.safetensors").unlink()
    (model / "model.safetensors").symlink_to(tmp_path / "blobs/model.safetensors")
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/one").write_text("precious")
    before = contents(tmp_path)
    with pytest.raises(kvfold.InvalidInput, match=r"overlaps the source|not a model's folder|is a file"):
        kvfold.calibrate(model, tmp_path / target, files=text, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"scheme": "tgi"}, "Unknown scheme"),
        ("llama", {"per_head": True}, "compressed-tensors"),
        ("llama", {"batch_size": 0}, "batch_size"),
        ("llama", {"field": "body"}, "--field"),
        ("llama", {"dataset": "x", "files": "y"}, "not both"),
        ("gpt2", {"scheme": "compressed-tensors"}, "--scheme separate"),
        ("deepseek_v3", {"scheme": "compressed-tensors", "per_head": True}, "--per-head"),
    ],
)
def test_what_cannot_be_done_is_refused(family, options, message, tmp_path):
    with pytest.raises(kvfold.InvalidInput, match=message):
        kvfold.calibrate(save_model(tmp_path / "a", family), tmp_path / "b", **options)
    assert os.listdir(tmp_path) == ["a"]


def test_overflow_is_reported():
    model = kvfold.attach(build("llama"))
    model.model.layers[1].self_attn.v_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(kvfold.InvalidInput, match=r"Layer 1 .* not finite"):
        largest_magnitudes(model, SAMPLES, 1)
