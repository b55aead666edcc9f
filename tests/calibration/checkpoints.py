"""Tiny model folders with a tokenizer of one token to a character, and the command line run in process."""

import torch
import transformers as hf
from models import build
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models

from kvfold.cli import main

ALPHABET = ["\0", "\n", *map(chr, range(32, 127))]
DOCUMENTS = [
    "A short one.",
    "Keys and values, rotated by their position; 0123456789 and more.",
    "Medium text, QUITE loud!",
]


def tokenizer(**options):
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(ALPHABET)}, [], unk_token="?"))
    core.decoder = decoders.Fuse()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **options)


def encode(text):
    return [ALPHABET.index(letter) for letter in text]


def save_model(folder, family="llama", dtype=torch.float32, shard="1GB", **overrides):
    build(family, **overrides).to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer().save_pretrained(folder)
    return folder


def load(folder, **options):
    return hf.AutoModelForCausalLM.from_pretrained(folder, **options)


def tensors(folder):
    return {name: x.clone() for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def run(capsys, *arguments):
    """The exit code, standard output and standard error."""
    capsys.readouterr()
    try:
        main(list(map(str, arguments)))
    except SystemExit as exit:
        return exit.code, *capsys.readouterr()
    raise AssertionError("The command line always exits.")
