"""Writes gguf.tar.xz: a tiny model of each family, as llama.cpp's own converter and quantiser write it.

    PYTHONPATH=tests python tests/data/make_gguf.py LLAMA_CPP_SOURCE

It needs sentencepiece and llama-cpp-python. The archive was made with the llama.cpp of llama-cpp-python 0.3.38.
"""

import ctypes
import json
import sys
import tarfile
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]

import conversion
import gguf
import llama_cpp
import sentencepiece
import transformers as hf
from gguf_sources import SOURCES, TEXT, VOCABULARY, source_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>"
CORPUS = topics["formatstrings"].splitlines()
OPTIONS = {"llama-fused": {"fuse_qkv": True}, "qwen3_5_moe": {"fuse_gate_up_exps": True}}
OPTIONS["qwen2"] = {"split_max_tensors": 10}


def byte_level(folder):
    """It splits text as SmolLM2's does."""
    core = Tokenizer(models.BPE())
    core.decoder = decoders.ByteLevel()
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|user|>", "<\uff5cUser\uff5c>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet)
    core.train_from_iterator([*CORPUS, *["1,024 30"] * 200], trainer)
    return hf.TokenizersBackend(tokenizer_object=core, bos_token=special[1], eos_token=special[2])


def pieces(folder, kind):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        character_coverage=0.98,
        control_symbols=["<|im_start|>", "<|im_end|>"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=kind is hf.LlamaTokenizer,
        minloglevel=2,
    )
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>", "mask_token": "<unk>"}
    return kind.from_pretrained(folder, add_bos_token=True, **names)


def convert(name, folder, path):
    model = source_model(name)
    model.save_pretrained(folder)
    if name == "kimi_linear":  # transformers saves a dense MLP under another name than the published model has
        weights = load_file(file := folder / "model.safetensors")
        save_file({key.replace(".0.block_sparse_moe.", ".0.mlp."): x.clone() for key, x in weights.items()}, file)
    kind = hf.GemmaTokenizer if "gemma" in name else hf.LlamaTokenizer if name in ("mistral", "phi3") else None
    tokenizer = pieces(folder, kind) if kind else byte_level(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    converter = conversion.get_model_class(type(model).__name__)
    converter.no_mtp = True
    is_wide = name.endswith("Q4_K_M")
    file_type = gguf.LlamaFileType.ALL_F32 if is_wide else gguf.LlamaFileType.MOSTLY_Q8_0
    converter(folder, file_type, folder / "wide.gguf" if is_wide else path, eager=True, **OPTIONS.get(name, {})).write()
    if is_wide:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
        assert not llama_cpp.llama_model_quantize(bytes(folder / "wide.gguf"), bytes(path), ctypes.byref(options))
    return tokenizer(TEXT).input_ids


# The converter knows a tokenizer by a hash of its output, and these are too small to be any that it knows.
conversion.TextModel.get_vocab_base_pre = lambda self, tokenizer: "smollm"
with tempfile.TemporaryDirectory() as scratch:
    (made := Path(scratch, "made")).mkdir()
    ids = {name: convert(name, Path(scratch, name), made / f"{name}.gguf") for name in SOURCES}
    (made / "ids.json").write_text(json.dumps(ids))
    with tarfile.open(Path(__file__).with_name("gguf.tar.xz"), "w:xz") as archive:
        for path in sorted(made.iterdir()):
            archive.add(path, path.name)
