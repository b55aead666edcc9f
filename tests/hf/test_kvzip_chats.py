"""KVzip leaves a chat's system prompt alone, and replays with reasoning turned off."""

import numpy as np
import pytest
import torch
import transformers as hf
from models import logits, pair
from tokenizers import Tokenizer, decoders, models

import kvfold
from kvfold.storage import cache_file
from kvfold.storage.policies import describe_policy

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
SWITCHED = (
    TURNS + "{% if add_generation_prompt %}<assistant>{% if enable_thinking is false %}<no>{% endif %}{% endif %}"
)
SYSTEM, TEXT = "Answer in French, and never name a price. " * 2, "The harbour opens at six. " * 12


def tokenizer(template=SWITCHED):
    letters = ["\0", "\n", *map(chr, range(32, 127))]
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, [], unk_token="?"))
    core.decoder = decoders.Fuse()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def chat():
    return torch.tensor([tokenizer().encode(f"<system>{SYSTEM}</><user>{TEXT}")])


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (SWITCHED, ".</><assistant><no>"),
        (TURNS + "{% if add_generation_prompt %}<assistant><think>\n{% endif %}", "<think>\n\n</think>\n\n"),
        (
            TURNS.replace(">{{", ">{{ '<final>' * (m.role == 'assistant') }}{{")
            + "{{ '<assistant>' if add_generation_prompt }}",
            ".</><assistant><final>",
        ),
    ],
    ids=["switch", "always thinks", "channels"],
)
def test_the_replay_is_an_answer_and_not_reasoning(template, ending):
    coder = tokenizer(template)
    assert coder.decode(kvfold.KVzip(0.5, tokenizer=coder).instruction([])).endswith(ending)


@pytest.mark.parametrize(
    ("text", "system"),
    [("<system>Hi</><user>a</><user>b", 19), ("<user>abc", 6), ("<system>So far", 14), ("A text on <user> tags", 0)],
)
def test_where_the_system_prompt_ends(text, system):
    assert kvfold.KVzip(0.5, tokenizer=tokenizer()).system_tokens(np.array(tokenizer().encode(text))) == system


def test_the_system_prompt_is_neither_replayed_nor_evicted():
    model, ids, coder = pair("llama")[1], chat(), tokenizer()
    system, passes = ids.shape[1] - len(TEXT), []
    cache = kvfold.Cache(model, evict=kvfold.KVzip(0.75, tokenizer=coder))
    with model.get_input_embeddings().register_forward_hook(lambda _, x, __: passes.append(coder.decode(x[0][0]))):
        logits(model, ids, cache)
    assert passes[-1] == f"\n\nRepeat the previous context exactly.</><assistant><no>{TEXT}"
    assert cache.stats().tokens_held == system + len(TEXT) // 4
    assert all(head[system - 1] == system - 1 for layer in (0, 1) for head in cache.held_positions(layer))

    for options, held in (({"compression_ratio": 0.75, "keep_system": False}, 103), ({"budget": 100}, 100)):
        cache = kvfold.prefill(model, ids, kvfold.Cache(model, evict=kvfold.KVzip(tokenizer=coder, **options)))
        assert cache.stats().tokens_held == held


def test_the_first_releases_files_open_but_its_store_entries_are_not_served(tmp_path, monkeypatch):
    model, policy = pair("llama")[1], kvfold.KVzip(0.5, tokenizer=tokenizer())
    requests = [f"\n\nRepeat the previous context exactly{x}</><assistant>" for x in (".", ", starting with \0")]
    options = {"compression_ratio": 0.5, "budget": None, "adaptive": False, "sinks": 4, "recent": None}
    old = {"name": "kvzip", "options": options | {"chunk_size": 2048}}
    assert describe_policy(kvfold.KVzip(0.5)) == old
    old["instructions"] = [tokenizer().encode(text) for text in requests]
    with monkeypatch.context() as patch:
        patch.setattr(cache_file, "describe_policy", lambda _: old)
        kvfold.PrefixStore(tmp_path / "store").prefill(model, chat(), evict=policy).save(tmp_path / "old")
    assert kvfold.Cache.load(tmp_path / "old", model, tokenizer=tokenizer()).get_seq_length() == chat().shape[1] - 1
    assert kvfold.PrefixStore(tmp_path / "store").prefill(model, chat(), evict=policy).stats().reused_tokens == 0
