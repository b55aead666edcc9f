"""A real model on real text."""

from pydoc_data.topics import topics

import pytest
import torch
from models import logits
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvfold

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.smollm


def test_compressed_caches_stay_close_to_the_stock_model():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(SMOLLM)(topics["formatstrings"], return_tensors="pt").input_ids[:, :832]
    expected = logits(model, ids, logits_to_keep=64).log_softmax(-1)
    kvfold.attach(model)
    for format, most_kl, least_saving in [("exact", 1e-7, 0.99), ("int8", 2e-4, 3.5), ("int4", 8e-3, 5.5)]:
        cache = kvfold.prefill(model, ids[:, :768], kvfold.Cache(model, format))
        stats = cache.stats()
        actual = logits(model, ids[:, 768:], cache).log_softmax(-1)
        assert (expected.exp() * (expected - actual)).sum(-1).mean() < most_kl
        assert stats.uncompressed_nbytes / stats.nbytes > least_saving


def test_ask_finds_a_fact_through_int4(cli):
    manual = topics["formatstrings"]
    text = f"{manual[:2500]}\n\nThe pass key is 48213. Remember it. 48213 is the pass key.\n\n{manual[2500:5000]}"
    text = f"There is a pass key hidden in the text below. Find it and remember it.\n\n{text}"
    question = "Which five-digit number is the pass key?"
    code, out, _ = cli("ask", "--format", "int4", "--max-new-tokens", 24, "-q", question, stdin=text)
    assert code == 0
    assert "48213" in out
