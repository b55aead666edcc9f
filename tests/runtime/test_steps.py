"""Any sequences of one model can share a step and a pool."""

import sys

import interrupts
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import FAMILIES, assert_close, build, logits, pair, prompt

import kvfold
from kvfold.cache.pools import Pools
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.cache.settings import Settings
from kvfold.hf import internals
from kvfold.hf.attaching.steps import runnable
from kvfold.hf.model import architecture
from kvfold.runtime.feed import Feed


def empty(model, format="exact", pools=None):
    return Sequence(Settings.of(architecture(model), pools or Pools(), format))


def feed(model, sequences, texts):
    return runnable(model).run([Feed(x, encode_ids(ids)) for x, ids in zip(sequences, texts, strict=True)])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_join_and_leave_and_chunks_mix_with_decoding(family, backend):
    (stock, model), texts = pair(family), prompt(90, 4)
    expected, sequences = logits(stock, texts), [empty(model, pools=Pools(backend))] * 4
    for counts in [{0: 70}, {0: 1, 1: 30}, {2: 5, 0: 1, 1: 40}, {0: 1, 1: 1, 3: 66, 2: 1}, {3: 1, 1: 1}]:
        parts = [texts[row, sequences[row].length :][:count] for row, count in counts.items()]
        found, grown = feed(model, [sequences[row] for row in counts], parts)
        for row, last, sequence in zip(counts, found, grown, strict=True):
            assert_close(last, expected[row, sequence.length - 1], 5e-4)
            sequences[row] = sequence


def test_sequences_of_different_formats_share_a_step_and_a_pool():
    model, pools, texts = pair("llama")[1], Pools(), prompt(100, 3)
    sequences = [empty(model, format, pools) for format in ("int4", "exact", "fp8_e4m3")]
    sequences = feed(model, sequences, texts)[1]
    alone = torch.cat([feed(model, [x], [[5]])[0] for x in sequences])
    assert_close(feed(model, sequences, [[5]] * 3)[0], alone)


@given(st.lists(st.tuples(st.integers(0, 99), st.sampled_from([1, 1, 3, 20]), st.booleans()), max_size=12))
def test_any_old_value_of_a_sequence_can_go_on(actions):
    """No fork is ever announced, so the pages themselves have to know who may write."""
    stock, model = pair("llama")
    sequences = feed(model, [empty(model)], prompt(60))[1]
    for seed, (choice, count, forget) in enumerate(actions):
        source = sequences[choice % len(sequences)]
        sequences += feed(model, [source, source], prompt(count, 2, seed))[1]
        if forget:
            del sequences[choice % len(sequences)]
    for found, sequence in zip(feed(model, sequences, [[7]] * len(sequences))[0], sequences, strict=True):
        assert_close(found, logits(stock, torch.tensor([[*sequence.token_ids.tolist(), 7]]))[0, -1])


def calls_in_a_step(layers):
    model, calls = kvfold.attach(build("olmo", num_hidden_layers=layers)), []  # it has no table
    cache = kvfold.prefill(model, prompt(100), kvfold.Cache(model, "int4"))
    logits(model, prompt(1), cache)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    try:
        logits(model, prompt(1), cache)
    finally:
        sys.setprofile(None)
    return sum(name.startswith(interrupts.PACKAGE) for name in calls)


def test_a_layer_of_a_decoding_step_makes_few_calls():
    assert (calls_in_a_step(12) - calls_in_a_step(2)) / 10 <= 15


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep discarded memory until they need it")
def test_resident_memory_follows_nbytes():
    kv, x = kvfold.PagedKVCache(1, 2, 64), torch.randn(2, 64, 64)
    sequences = [kv.allocate_sequence() for _ in range(64)]
    kv.append(0, sequences[0], x, x)
    before = psutil.Process().memory_info().rss
    for _ in range(80):
        for seq in sequences:
            kv.append(0, seq, x, x)
    assert psutil.Process().memory_info().rss - before > 80e6
    for seq in sequences[2:]:
        kv.free_sequence(seq)
    assert psutil.Process().memory_info().rss - before < kv.nbytes + 8e6
    assert_close(kv.get_kv(0, sequences[1])[1], x.repeat(1, 80, 1), 0.05)


def test_a_missing_internal_of_transformers_names_the_tested_version(monkeypatch):
    model = build("llama")
    monkeypatch.delattr(f"transformers.GenerationMixin.{internals.POSITIONS_METHOD}")
    with pytest.raises(kvfold.UnsupportedModel, match=f"transformers=={internals.TESTED_VERSION}"):
        kvfold.attach(model)
