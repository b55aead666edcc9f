"""Safetensors checkpoints: quantised ones, those that name code, and those that cannot load."""

import base64
import json
import os
import shutil
import struct
from pathlib import Path

import pytest
import torch
import transformers as hf
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, initialize_module_for_quantization
from compressed_tensors.quantization.utils import calculate_qparams
from gguf_sources import source_model
from models import assert_close, logits, prompt, save_chat_model
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import kvfold
from kvfold.backends.matrices import decode
from kvfold.hf.loading import load_model, load_tokenizer
from kvfold.models.files import room
from kvfold.models.files.shards import read_shards
from kvfold.text.tokens import encode_chat

pytestmark = pytest.mark.filterwarnings("error:.*widened")
IDS = prompt(12)


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def compressed(weight, arguments):
    """What compressed-tensors itself saves of a weight, and what it makes of that again."""
    module = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    module.weight.data = weight = weight + 0.02 * torch.randn_like(weight)
    initialize_module_for_quantization(module, QuantizationScheme(targets=["Linear"], weights=arguments))
    rows, groups = (*module.weight_scale.shape, 1)[:2]
    tiles = weight.view(rows, -1, groups, weight.shape[1] // groups)
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments)
    module.weight_scale.data = scales.view(module.weight_scale.shape)
    module.weight_zero_point.data = zeros.view(module.weight_scale.shape)
    compress_module(module)
    saved = {key: x.clone().contiguous() for key, x in module.state_dict().items()}
    decompress_module(module)
    return saved, module.weight.data.float()


def save_compressed(folder, family, **scheme):
    """Returns a stock model with the same weights."""
    source_model(family).save_pretrained(folder)
    tensors, plain = load_file(path := folder / "model.safetensors"), {}
    tensors = {name: x.clone() for name, x in tensors.items()}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        saved, plain[name] = compressed(tensors.pop(name), QuantizationArgs(**scheme))
        tensors |= {name.removesuffix("weight") + key: x for key, x in saved.items()}
    save_file({name: x for name, x in tensors.items() if "proj.weight" not in name} | plain, path)
    stock = hf.AutoModelForCausalLM.from_pretrained(folder, disable_mmap=True)
    save_file(tensors, path)
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    edit_config(folder, quantization_config={"quant_method": "compressed-tensors", "config_groups": groups})
    return stock


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [
        ({"num_bits": 4, "strategy": "group", "group_size": 32}, 4),
        ({"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, 4),
        ({"num_bits": 8, "strategy": "channel"}, 8),
        ({"num_bits": 8, "type": "float", "strategy": "channel"}, 8),
        ({"num_bits": 8, "type": "float", "strategy": "tensor"}, 8),
        ({"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 32]}, 8),
        (
            {
                "num_bits": 4,
                "type": "float",
                "strategy": "group",
                "group_size": 32,
                "scale_dtype": "uint8",
                "zp_dtype": "uint8",
            },
            4,
        ),
    ],
)
def test_compressed_tensors_stay_at_their_width(tmp_path, scheme, bits):
    stock = save_compressed(tmp_path, "qwen3_moe", **scheme)
    model = load_model(str(tmp_path))
    ours, theirs = model.model.layers[1], stock.model.layers[1]
    pairs = [
        (ours.self_attn.q_proj.matrix(), theirs.self_attn.q_proj.weight),
        *zip(
            ours.mlp.experts.matrices(3),
            (*theirs.mlp.experts.gate_up_proj[3].chunk(2), theirs.mlp.experts.down_proj[3]),
            strict=True,
        ),
    ]
    for matrix, expected in pairs:
        assert matrix.bits == bits
        assert_close(decode(matrix), expected.detach(), 1e-6)
    assert (logits(model, IDS) - logits(stock, IDS)).abs().median() < 0.03


def test_a_compressed_model_that_transformers_loaded_can_be_attached(tmp_path):
    stock = save_compressed(tmp_path, "llama", num_bits=8, type="float", strategy="channel")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    settings |= {"format": "float-quantized", "quantization_status": "compressed", "ignore": ["lm_head"]}
    model = kvfold.attach(hf.AutoModelForCausalLM.from_pretrained(edit_config(tmp_path, quantization_config=settings)))
    assert_close(logits(model, IDS, kvfold.Cache(model, "exact")), logits(stock, IDS))


def test_groups_that_no_kernel_takes_are_widened(tmp_path):
    stock = save_compressed(tmp_path, "llama", num_bits=4, strategy="group", group_size=16, symmetric=False)
    with pytest.warns(UserWarning, match="widened to 8 bits"):
        model = load_model(str(tmp_path))
    assert_close(model.model.layers[0].mlp.up_proj.weight, stock.model.layers[0].mlp.up_proj.weight.detach(), 1e-3)


def test_int8_fp8_blocks_and_reordered_groups(tmp_path):
    codes, scales = torch.randint(-8, 8, (40, 96)), torch.rand(40, 3)
    groups = torch.randperm(96).int() // 32
    tensors = {
        **{"a.weight": codes.to(torch.int8), "a.weight_scale": scales[:, :1].clone()},
        **{"b.weight": codes.to(torch.float8_e4m3fn), "b.weight_scale_inv": scales[:2, :2].clone()},
        **{"c.weight": codes.to(torch.int8), "c.weight_scale": scales, "c.weight_g_idx": groups},
        "gate_up_proj": codes.view(2, 20, 96).to(torch.float8_e4m3fn),
        "gate_up_proj_scale_inv": torch.full((2, 1, 2), 125, dtype=torch.uint8),
    }
    save_file(tensors, tmp_path / "a")
    found = read_shards([tmp_path / "a"], {"quant_method": "fp8", "weight_block_size": [32, 64]})
    tiled = scales[:2, :2].repeat_interleave(32, 0).repeat_interleave(64, 1)[:40, :96]
    assert_close(decode(found["a.weight"].matrices()[0]), codes * scales[:, :1], 0)
    assert_close(decode(found["b.weight"].matrices()[0]), codes * tiled, 0)
    _, up = found["gate_up_proj"].matrices()
    assert_close(decode(up._replace(weight=up.weight[1])), codes[30:] / 4, 0)
    assert_close(found["c.weight"].values(), codes * scales[:, groups], 0)


def test_gpt_oss_in_mxfp4(tmp_path):
    (stock := source_model("gpt_oss")).save_pretrained(tmp_path)
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        stock.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    model = load_model(edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"}))
    (gate, up, down), plain = model.model.layers[0].mlp.experts.matrices(2), stock.model.layers[0].mlp.experts
    assert {gate.layout, up.layout, down.layout} == {"mxfp4"}
    assert_close(decode(up), plain.gate_up_proj[2, :, 1::2].T.detach(), 0)
    assert (logits(model, IDS) - logits(stock, IDS)).abs().median() < 0.03


@pytest.mark.parametrize(
    "setting",
    [
        {"attn_implementation": "owner/kernel"},
        {"_attn_implementation": "owner/kernel"},
        {"_attn_implementation_internal": "owner/kernel"},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
        {"quantization_config": {"quant_method": "mxfp4"}},
        {"quantization_config": {"quant_method": "fp8"}},
        {"auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}},
        {"transformers_weights": "adapter_model.bin"},
    ],
    ids=str,
)
def test_a_config_cannot_have_code_fetched_or_run(tmp_path, monkeypatch, setting):
    folder = save_chat_model(tmp_path, "mixtral", num_key_value_heads=2)
    expected = logits(load_model(folder), IDS)
    (tmp_path / "code.py").write_text("raise SystemExit")
    for name in ("get_kernel", "kernelize", "load_and_register_attn_kernel"):
        monkeypatch.setattr(f"transformers.integrations.hub_kernels.{name}", pytest.fail)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", pytest.fail)
    model, _ = kvfold.load(edit_config(folder, **setting))
    assert logits(model, IDS).equal(expected)


def test_a_folder_with_tekken_json(tmp_path):
    folder = Path(save_chat_model(tmp_path, "mistral"))
    pieces = [*(bytes([n]) for n in range(256)), b"He"]
    markers = ["<unk>", "<s>", "</s>", "<pad>", "[INST]"]
    tekken = {
        "config": {"pattern": r"\w+|\W", "default_vocab_size": 262, "default_num_special_tokens": 5, "version": "v7"},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(x).decode(), "token_str": None} for n, x in enumerate(pieces)
        ],
        "special_tokens": [{"rank": n, "token_str": x, "is_control": True} for n, x in enumerate(markers)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    chat = [{"role": "user", "content": "He"}]
    assert load_tokenizer(str(folder)).decode(encode_chat(load_tokenizer(str(folder)), chat)).startswith("user: He")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    (folder / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}")
    assert encode_chat(load_tokenizer(str(folder)), chat) == [1, 4, 261]
    older = {"config": tekken["config"] | {"default_vocab_size": 287, "default_num_special_tokens": 30}}
    (folder / "tekken.json").write_text(json.dumps(older | {"vocab": tekken["vocab"]}))
    tokenizer = load_tokenizer(str(folder))
    assert (encode_chat(tokenizer, chat), tokenizer("He").input_ids) == ([1, 3, 286], [1, 286])
    (folder / "chat_template.jinja").unlink()
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    for version, expected in (
        ("v7", "<s>[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]u[/INST]a</s>[INST]u[/INST]"),
        ("v3", "<s>[INST]u[/INST]a</s>[INST]s\n\nu[/INST]"),
    ):
        older["config"]["version"] = version
        (folder / "tekken.json").write_text(json.dumps(older | {"vocab": tekken["vocab"]}))
        assert tokenizer.decode(encode_chat(load_tokenizer(str(folder)), chat)) == expected


def test_checkpoints_that_cannot_load(chat_model, tmp_path):
    def refusal(weights=None, **changes):
        folder = shutil.copytree(chat_model, tmp_path / "model", dirs_exist_ok=True)
        if weights is not None:
            (folder / "model.safetensors").write_bytes(weights)
        with pytest.raises(kvfold.KVFoldError, match=str(folder)) as caught:
            kvfold.load(edit_config(folder, **changes))
        return str(caught.value)

    whole = Path(chat_model, "model.safetensors").read_bytes()
    for content in (b"", whole[:100], whole[:-1], struct.pack("<Q", 2**62) + whole[8:]):
        assert "model.safetensors: " in refusal(content)
    assert "claims 1,000,000,000 layers" in refusal(num_hidden_layers=10**9)
    assert "its config needs" in refusal(vocab_size=10**12)
    assert "lacks 9 weights" in refusal(num_hidden_layers=3)
    assert "quantised with 'awq'" in refusal(quantization_config={"quant_method": "awq"})
    assert "RWKV" in refusal(model_type="rwkv")
    assert "rotated" in refusal(quantization_config={"transform_config": {"config_groups": {}}})


def test_a_model_that_cannot_fit_is_refused_with_the_weights_that_would(chat_model, monkeypatch):
    def size(weights):
        model = load_model(chat_model, weights=weights)
        return sum(x.nbytes for x in model.state_dict().values())

    sizes = {weights: size(weights) for weights in (None, "int8", "int4")}
    for free, weights, message in (
        (sizes[None] - 1, None, "fits with --weights int8"),
        (sizes["int4"] + 100, None, "fits with --weights int4"),
        (sizes["int4"] // 2, "int4", "No --weights would make it fit"),
    ):
        with monkeypatch.context() as patch, pytest.raises(kvfold.InvalidInput, match=message):  # noqa: PT012
            patch.setattr(room, "free_memory", lambda device, free=free: free)
            patch.setattr("kvfold.models.files.stored.WeightFile.read", pytest.fail)
            load_model(chat_model, weights=weights)
    monkeypatch.setattr(room, "free_memory", lambda device: sizes[None])
    assert size(None) == sizes[None]


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_model_does_not_depend_on_its_file(chat_model, ggufs, tmp_path, kind):
    name = (
        shutil.copytree(chat_model, tmp_path / "a") if kind != "gguf" else shutil.copy(ggufs / "llama.gguf", tmp_path)
    )
    expected = logits(model := load_model(str(name)), IDS)
    (path := next(tmp_path.rglob(f"*.{kind}"))).write_bytes(b"\xff" * path.stat().st_size)
    assert logits(model, IDS).equal(expected)


def test_a_file_that_changes_while_it_is_read(chat_model, tmp_path):
    tensors = read_shards([path := Path(shutil.copy(Path(chat_model, "model.safetensors"), tmp_path))], {})
    os.utime(path, (0, 0))
    with pytest.raises(kvfold.InvalidInput, match="changed while it was being read"):
        tensors["lm_head.weight"].values()
