"""What the release stored with `int8` or `int4` weights still opens."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from oracle import relative_error
from quantised_samples import QUANTISED, TOKENS, quantised_model
from samples import next_logits

import kvfold

DATA = Path(__file__).parents[1] / "data" / "quantised-v2"


@pytest.mark.parametrize(("family", "weights"), QUANTISED)
def test_a_cache_file_and_a_store(family, weights, tmp_path):
    model, store = quantised_model(family, weights), kvfold.PrefixStore(shutil.copytree(DATA / "store", tmp_path / "x"))
    stored = store.prefill(model, TOKENS, format="int8", progress=False)
    assert stored.stats().reused_tokens == 32
    expected = torch.tensor(json.loads((DATA / "logits.json").read_text())[f"{family}-{weights}"])
    for cache in (stored, kvfold.Cache.load(DATA / f"{family}-{weights}.safetensors", model)):
        # The release did not round experts.
        assert relative_error(next_logits(model, cache), expected) < (0.1 if family == "gpt_oss" else 0.02)


def test_experts_that_change_after_rounding_are_another_model():
    model = quantised_model("gpt_oss", "int4")
    model.model.layers[0].mlp.experts.up.packed[0, 0, 0, -1] ^= 1
    with pytest.raises(kvfold.KVFoldError, match="weights"):
        kvfold.Cache.load(DATA / "gpt_oss-int4.safetensors", model)
