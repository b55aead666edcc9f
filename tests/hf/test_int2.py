"""A model's cache with 2-bit values keeps more recent tokens, and is still small."""

import torch
from models import build, logits, prompt

import kvfold


def test_it_is_4_2_times_smaller_with_a_turn_and_repeats_that_turn():
    model = kvfold.attach(
        build("llama", num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, head_dim=64)
    )
    cache = kvfold.prefill(model, prompt(6000), kvfold.Cache(model, ("int4", "int2")))
    first = logits(model, prompt(17), cache)
    assert cache.stats().uncompressed_nbytes / 2 / cache.nbytes > 4.2
    cache.crop(-17)
    assert torch.equal(logits(model, prompt(17), cache), first)
