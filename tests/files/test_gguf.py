"""GGUF files that llama.cpp's converter wrote give back the models that it was given."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from gguf_sources import SOURCES, TEXT, source_model
from hypothesis import given
from hypothesis import strategies as st
from models import assert_close, logits, prompt

import kvfold
from kvfold.backends.matrices import decode
from kvfold.hf import loading
from kvfold.hf.files.gguf_file import GgufFile
from kvfold.hf.files.gguf_tokenizer import build_tokenizer
from kvfold.hf.weights.modules import QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from kvfold.models.files.sources import find_source

pytestmark = pytest.mark.filterwarnings("error:.*widened")
IDS = prompt(80)  # past the windows, and past where RoPE changes


def path_of(ggufs, name):
    return str(next(iter(sorted(ggufs.glob(f"{name}-0*"))), ggufs / f"{name}.gguf"))


def decoded(path):
    """A stock model, with the file's config and its weights in float32."""
    file = GgufFile(find_source(str(path)).weight_files())
    model = hf.AutoModelForCausalLM.from_config(file.config(), attn_implementation="eager").eval()
    weights = file.weights(model.config, {key: tuple(x.shape) for key, x in model.state_dict().items()})
    missing, _ = model.load_state_dict({key: x.values() for key, x in weights.items()}, strict=False)
    assert missing == ["lm_head.weight"] * model.config.tie_word_embeddings
    return model


def assert_holds_the_weights_of(model, stock):
    """Returns the layouts of its matrices."""
    layouts = set()
    for path, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            plain = stock.get_submodule(path)
            inward, down = (x.mT if plain.is_transposed else x for x in (plain.gate_up_proj, plain.down_proj))
            halves = inward.chunk(2, 1) if plain.is_concatenated else (inward[:, 0::2], inward[:, 1::2])
            pairs = zip(module.matrices(1), (x[1] for x in (*halves, down)), strict=True)
        elif isinstance(module, QuantizedLinear | QuantizedEmbedding) and "experts." not in path.replace(
            "d_experts", ""
        ):
            pairs = [(module.matrix(), stock.get_submodule(path).weight)]
        else:
            continue
        for matrix, expected in pairs:
            assert_close(decode(matrix), expected.detach(), 1e-7)
            layouts.add(matrix.layout)
    return layouts


def native_logits(model):
    found = logits(model, IDS, cache := kvfold.Cache(model, "exact"))
    assert (cache.stats().runner, cache.stats().fallback_reason) == ("native", None)
    return found


def error(actual, expected):
    """The median over tokens, since rounding can send a few to another expert."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


@pytest.mark.parametrize("name", [name for name in SOURCES if "Q4_K_M" not in name])
def test_each_family(ggufs, name):
    source, stock = source_model(name), decoded(path := path_of(ggufs, name))
    expected = logits(source, IDS)
    assert_close(logits(stock, IDS), expected, 2e-4)
    assert_close(logits(stock, IDS[:, :10]), logits(source, IDS[:, :10]), 2e-4)

    model, tokenizer = kvfold.load(path)
    assert assert_holds_the_weights_of(model, stock) == {"int8"}
    assert not [key for key, x in model.named_parameters() if x.ndim > 1 and key.endswith(("_proj", "o_proj.weight"))]
    assert error(native_logits(model), expected) < 0.06
    ids = tokenizer(TEXT).input_ids
    assert ids == json.loads((ggufs / "ids.json").read_text())[name]
    assert tokenizer.decode(ids, skip_special_tokens=True) == TEXT


@pytest.mark.parametrize("name", ["qwen3_5-Q4_K_M", "qwen3_next-Q4_K_M"])
def test_heads_are_put_back_inside_large_blocks(ggufs, name):
    model, stock = loading.load_model(path := path_of(ggufs, name)), decoded(path)
    assert {"q4_k", "q6_k"} <= assert_holds_the_weights_of(model, stock)
    key = "model.layers.0.linear_attn.out_proj.weight"
    assert error(stock.get_parameter(key), source_model(name).get_parameter(key)) < 0.1
    assert error(native_logits(model), logits(stock, IDS)) < 0.06


def rewritten(source, path, settings=(), kind=None, tensors=()):
    """A copy with other settings, with its matrices of another type, or with other tensors. None leaves one out."""
    reader, settings, tensors = gguf.GGUFReader(source), dict(settings), dict(tensors)
    writer = gguf.GGUFWriter(path, settings.pop("architecture", reader.fields["general.architecture"].contents()))
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in settings:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in ({x.name: gguf.dequantize(x.data, x.tensor_type) for x in reader.tensors} | tensors).items():
        if values is not None:
            chosen = gguf.GGMLQuantizationType[kind if kind and values.ndim > 1 else "F32"]
            writer.add_tensor(name, gguf.quantize(values, chosen), raw_dtype=chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


@pytest.mark.parametrize(("kind", "layout"), [("Q4_0", "int4"), ("Q5_0", "int5"), ("MXFP4", "mxfp4")])
def test_experts_stay_at_the_width_of_the_file(ggufs, tmp_path, kind, layout):
    path = rewritten(ggufs / "mixtral.gguf", tmp_path / "a.gguf", kind=kind)
    assert assert_holds_the_weights_of(loading.load_model(path), decoded(path)) == {layout}


@pytest.mark.parametrize(("kind", "dtype"), [("F32", torch.float32), ("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_a_file_of_floats_keeps_their_type(ggufs, tmp_path, kind, dtype):
    model, _ = kvfold.load(rewritten(ggufs / "mixtral.gguf", tmp_path / "a.gguf", kind=kind))
    torch.testing.assert_close(model.state_dict(), source_model("mixtral").to(dtype).state_dict(), rtol=0, atol=0)


def test_another_type_is_widened_and_its_cost_is_told(ggufs, tmp_path):
    path = rewritten(ggufs / "qwen3.gguf", tmp_path / "a.gguf", kind="Q4_1")
    with pytest.warns(UserWarning, match=r"\(Q4_1\).*take 115.3 kB of memory in place of 67.8 kB"):
        model = loading.load_model(path)
    assert error(model.lm_head.weight, decoded(path).lm_head.weight) < 0.01


def test_weights_only_ever_narrows(ggufs, tmp_path):
    def layouts(path, weights):
        model = loading.load_model(str(path), weights=weights)
        return model.model.layers[0].mlp.up_proj.matrix().layout, model.lm_head.matrix().layout

    assert layouts(ggufs / "llama.gguf", "int4") == ("int4", "int8")
    assert layouts(rewritten(ggufs / "llama.gguf", tmp_path / "a.gguf", kind="Q5_0"), "int8") == ("int5", "int5")
    assert layouts(rewritten(ggufs / "llama.gguf", tmp_path / "b.gguf", kind="F16"), "int8") == ("int8", "int8")


def test_the_template_the_markers_and_the_end_tokens(ggufs):
    model, tokenizer = kvfold.load(ggufs / "smollm3.gguf", dtype=torch.bfloat16)
    text = tokenizer.apply_chat_template([{"role": "user", "content": "<\uff5cUser\uff5c>"}], tokenize=False)
    assert text == "<|im_start|>user\n<\uff5cUser\uff5c><|im_end|>\n<|im_start|>"
    assert [n for n in tokenizer(text).input_ids if n < 5] == [1, 4, 2, 1]
    assert (len(tokenizer), model.dtype) == (model.config.vocab_size, torch.bfloat16)
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<|im_end|>", "<|endoftext|>"]
    assert model.lm_head.packed is model.model.embed_tokens.packed


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_large_vocabulary_asks_the_hub_nothing(monkeypatch, is_offline):
    """Past 100,000 tokens, transformers looks up whether the tokenizer's name is one of Mistral's models."""
    asked = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda _, name: asked.append(name))
    monkeypatch.setattr("transformers.utils.hub.cached_file", lambda name, *_, **__: asked.append(name))
    vocabulary = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": list(map(str, range(100_001)))}
    tokenizer = build_tokenizer({"general.architecture": "llama", **vocabulary}, "private/model.gguf")
    assert (tokenizer.name_or_path, len(tokenizer), asked) == ("private/model.gguf", 100_001, [])


def test_the_commands_take_a_file(cli, ggufs, tmp_path):
    command = "ask", "--model", ggufs / "llama.gguf", "-q", "When?", "--max-new-tokens", 3, "--json"
    first, second = (json.loads(cli(*command, stdin="At six. " * 40)[1]) for _ in range(2))
    assert (first["answer"], second["cache"]["reused_tokens"] > 0) == (second["answer"], True)
    assert "is a GGUF file" in cli("calibrate", "--model", ggufs / "llama.gguf", "-o", tmp_path / "out")[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {"architecture": "rwkv7"}}, "its architecture is 'rwkv7'"),
        ({"settings": {"llama.block_count": 2**31 - 1}}, "claims 2147483647 layers"),
        ({"settings": {"llama.embedding_length": 2**30}}, "where its settings need"),
        ({"settings": {"llama.context_length": None}}, "lacks 'llama.context_length'"),
        ({"settings": {"llama.attention.causal": False}}, "makes embeddings"),
        ({"settings": {"tokenizer.ggml.pre": "new"}}, "by the rule 'new'"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"tensors": {"blk.1.ffn_up.scale": np.ones(1, np.float32)}}, "has no use for"),
    ],
)
def test_files_that_cannot_run(ggufs, tmp_path, change, message):
    with pytest.raises(kvfold.KVFoldError, match=f"bad.gguf.*{message}"):
        kvfold.load(rewritten(ggufs / "llama.gguf", tmp_path / "bad.gguf", **change))


def test_damaged_files(ggufs, tmp_path):
    def refusal(content):
        (path := tmp_path / "bad.gguf").write_bytes(content)
        with pytest.raises(kvfold.KVFoldError, match=r"bad\.gguf") as caught:
            kvfold.load(path)
        return str(caught.value)

    def with_number(at, number, form="<Q"):
        return whole[:at] + struct.pack(form, number) + whole[at + struct.calcsize(form) :]

    whole = (ggufs / "llama.gguf").read_bytes()
    tensor = whole.index(b"token_embd.weight") + len("token_embd.weight") + 4
    assert all("not a folder or a GGUF file" in refusal(x) for x in (b"", b"<html>"))
    assert "git lfs pull" in refusal(b"version https://git-lfs.github.com/spec/v1")
    assert all("cut short" in refusal(whole[:size]) for size in (10, 3000, len(whole) // 2, len(whole) - 40))
    assert "v1" in refusal(with_number(4, 1, "<I"))
    assert all("claims" in refusal(with_number(at, 2**60)) for at in (8, 16))
    assert "header" in refusal(with_number(24, 2**62))
    assert "header" in refusal(with_number(whole.index(b"ggml.tokens") + len("ggml.tokens") + 8, 2**62))
    assert "cut short" in refusal(with_number(tensor + 8, 2**62))
    assert "cannot be Q8_0" in refusal(with_number(tensor, 33))
    assert "has the type 99" in refusal(with_number(tensor + 16, 99, "<I"))


@pytest.mark.parametrize(
    ("name", "fill", "message"),
    [("blk.1.attn_norm.weight", 0, "all zeros"), ("blk.1.ffn_up.weight", 255, "not finite")],
)
def test_damaged_weights_are_refused(ggufs, tmp_path, monkeypatch, name, fill, message):
    monkeypatch.chdir(tmp_path)
    reader = gguf.GGUFReader(shutil.copyfile(ggufs / "llama.gguf", "bad.gguf"), "r+")
    next(x for x in reader.tensors if x.name == name).data[:] = fill
    reader.data.flush()
    with pytest.raises(kvfold.InvalidInput, match=f"bad.gguf.*{message}"):
        kvfold.load("bad.gguf")


@given(st.lists(st.tuples(st.integers(0, 1200) | st.integers(-1400, -1), st.integers(0, 255)), min_size=1, max_size=3))
def test_any_damage_to_the_header_is_harmless_or_named(ggufs, tmp_path_factory, changes):
    content = bytearray((ggufs / "qwen3.gguf").read_bytes())
    end = content.index(b"output_norm.weight") + 40
    for at, value in changes:
        content[at % end] = value
    (path := tmp_path_factory.mktemp("damaged") / "bad.gguf").write_bytes(content)
    try:
        outcome = loading.load_model(str(path)).name_or_path
    except kvfold.KVFoldError as caught:
        outcome = str(caught)
    assert "bad.gguf" in outcome


def test_a_missing_part_is_named(ggufs, tmp_path):
    first, second, *rest = sorted(ggufs.glob("qwen2-0*"))
    for part in (first, *rest):
        shutil.copy(part, tmp_path)
    with pytest.raises(kvfold.InvalidInput, match=f"{second.name}: No such file"):
        kvfold.load(tmp_path)
    with pytest.raises(kvfold.InvalidInput, match="has 3 parts"):
        kvfold.load(shutil.copy(first, tmp_path / "renamed.gguf"))
