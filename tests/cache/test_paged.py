"""The cache on plain tensors: sharing, limits, bytes and bad input."""

import contextlib
import gc
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from oracle import FORMATS, assert_no_leaks, dense_attention, relative_error

import kvfold


def new(format="int8", layers=1, **options):
    kv = kvfold.PagedKVCache(layers, 2, 32, format, **options)
    return kv, kv.allocate_sequence()


def tokens(count):
    return torch.randn(2, 2, count, 32)


@pytest.mark.parametrize("format", FORMATS)
def test_stale_bytes_in_a_page_change_nothing(backend, format):
    data, queries = tokens(21), torch.randn(4, 5, 32)
    outputs = []
    for dirty in (False, True):
        kv, seq = new(format, backend=backend)
        pins = [pool.memory.slab(0) for pool in kv._pools.by_kind.values()]  # keeps the slabs open
        for pool in kv._pools.by_kind.values():
            pool.memory.slab(0).data.fill_(255 if dirty else 0)
        for part in data.split([5, 16], 2):
            kv.append(0, seq, *part)
            outputs.append(kv.attend(0, seq, queries))
        assert pins
    assert torch.equal(torch.stack(outputs[:2]), torch.stack(outputs[2:]))


@pytest.mark.parametrize("format", FORMATS)
def test_a_fork_shares_pages_until_written(backend, format):
    kv, seq = new(format, backend=backend)
    kv.append(0, seq, *tokens(1000))
    size, before = kv.nbytes, torch.stack(kv.get_kv(0, seq))
    fork = kv.fork_sequence(seq)
    assert kv.nbytes == size
    kv.append(0, fork, *tokens(3))
    assert size < kv.nbytes < 1.2 * size
    kv.truncate(fork, 500)
    kv.append(0, fork, *tokens(70))
    assert torch.equal(torch.stack(kv.get_kv(0, seq)), before)
    kv.free_sequence(fork)
    assert kv.nbytes == size


def test_exact_bytes_are_the_data_and_a_table():
    kv, seq = new("exact", dtype=torch.bfloat16)
    assert kv.nbytes == 0
    data = tokens(640).bfloat16()
    kv.append(0, seq, *data)
    assert kv.nbytes == data.nbytes + 2 * 10 * 4


@pytest.mark.parametrize("format", FORMATS)
def test_an_append_past_the_limit_changes_nothing(format):
    kv, seq = new(format, max_bytes=100_000)
    with contextlib.suppress(kvfold.OutOfPages):
        for _ in range(100):
            size, length, content = kv.nbytes, kv.seq_len(0, seq), torch.stack(kv.get_kv(0, seq))
            kv.append(0, seq, *tokens(37))
    assert 60_000 < kv.nbytes == size <= 100_000
    assert kv.seq_len(0, seq) == length
    assert torch.equal(torch.stack(kv.get_kv(0, seq)), content)
    gc.collect()
    assert_no_leaks(kv._pools, kv)
    kv.truncate(seq, length - 5)
    kv.append(0, seq, *tokens(5))


def test_a_system_out_of_memory_changes_nothing(monkeypatch):
    from kvfold.backends import memory

    kv, seq = new("exact")
    kv.append(0, seq, *tokens(10))
    maps = iter([memory._map_slab(False)])

    def one_more_slab(huge):
        for slab in maps:
            return slab
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr(memory, "_map_slab", one_more_slab)
    with pytest.raises(kvfold.OutOfPages, match="no memory left"):
        kv.append(0, seq, *tokens(20_000))
    assert kv.seq_len(0, seq) == 10
    assert_no_leaks(kv._pools, kv)


@pytest.mark.parametrize("format", ["exact", "int4"])
def test_a_window_frees_old_pages(backend, format):
    kv, seq = new(format, window=40, backend=backend)
    data, sizes = tokens(700), []
    for stop in range(7, 701, 7):
        kv.append(0, seq, *data[:, :, stop - 7 : stop])
        sizes.append(kv.nbytes)
    assert max(sizes[50:]) <= max(sizes[:50])
    assert kv.seq_len(0, seq) == 700
    queries = torch.randn(4, 7, 32)
    error = relative_error(kv.attend(0, seq, queries), dense_attention(queries, *data, window=40))
    assert error < (1e-5 if format == "exact" else 0.1)
    with pytest.raises(kvfold.InvalidInput, match="window"):
        kv.attend(0, seq, torch.randn(4, 200, 32))
    with pytest.raises(kvfold.InvalidInput, match="window"):
        kv.truncate(seq, 300)
    kv.truncate(seq, 0)
    assert kv.nbytes == 0


def test_pages_made_in_inference_mode_work_after_it(backend):
    kv, seq = new(backend=backend)
    with torch.inference_mode():
        kv.append(0, seq, *tokens(30))
    kv.append(0, seq, *tokens(30).requires_grad_())
    assert kv.attend(0, seq, torch.randn(2, 1, 32)).isfinite().all()


X = torch.zeros(2, 3, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda kv, seq: kv.append(0, seq, X[:1], X[:1]), r"shape \[2, tokens, 32\]"),
        (lambda kv, seq: kv.append(0, seq, X, X[:, :2]), "values must have the shape"),
        (lambda kv, seq: kv.append(0, seq, X[None], X[None]), "shape"),
        (lambda kv, seq: kv.append(0, seq, X.double(), X.double()), "dtype"),
        (lambda kv, seq: kv.append(0, seq, X, X.half()), "dtype"),
        (lambda kv, seq: kv.append(0, seq, np.zeros((2, 3, 32)), X), "tensor"),
        (lambda kv, seq: kv.append(0, seq, X.to_sparse(), X), "dense"),
        (lambda kv, seq: kv.append(0, seq, X.to("meta"), X), "data"),
        (lambda kv, seq: kv.append(2, seq, X, X), "layer"),
        (lambda kv, seq: kv.append(-1, seq, X, X), "layer"),
        (lambda kv, seq: kv.append(0, 99, X, X), "no sequence"),
        (lambda kv, seq: kv.attend(0, seq, torch.zeros(3, 1, 32)), "multiple"),
        (lambda kv, seq: kv.attend(0, seq, torch.zeros(2, 1, 31)), "shape"),
        (lambda kv, seq: kv.attend(0, [seq, seq], [X]), "list"),
        (lambda kv, seq: kv.attend(0, [seq, seq], [X, X.repeat(2, 1, 1)]), "shape"),
        (lambda kv, seq: kv.truncate(seq, 21), "length"),
        (lambda kv, seq: kv.truncate(seq, -1), "length"),
        (lambda kv, seq: kv.truncate(seq, 1.5), "length"),
        (lambda kv, seq: kv.fork_sequence(None), "no sequence"),
        (lambda kv, seq: kv.free_sequence(seq + 1), "no sequence"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    kv, seq = new(layers=2)
    kv.append(0, seq, *tokens(20))
    before = kv.nbytes, kv.seq_len(0, seq)
    with pytest.raises(kvfold.InvalidInput, match=message):
        call(kv, seq)
    assert (kv.nbytes, kv.seq_len(0, seq)) == before


@pytest.mark.parametrize(
    "options",
    [
        {"format": "int3"},
        {"format": ("int8",)},
        {"head_dim": 577},
        {"num_kv_heads": 0},
        {"dtype": torch.float64},
        {"max_bytes": -1},
        {"backend": "gpu"},
        {"device": "nowhere"},
        {"scales": {0: (1.0, 1.0)}},
        {"format": "fp8_e4m3", "scales": {0: (0.0, 1.0)}},
        {"format": "fp8_e4m3", "scales": {1: (1.0, 1.0)}},
    ],
    ids=str,
)
def test_bad_settings(options):
    with pytest.raises(kvfold.InvalidInput):
        kvfold.PagedKVCache(**{"num_layers": 1, "num_kv_heads": 2, "head_dim": 8} | options)


def test_a_named_backend_does_not_fall_back():
    with pytest.raises(kvfold.BackendUnavailable, match="meta"):
        new(backend="cpu", device="meta")


def run_python(code):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [float(word) for word in done.stdout.split()]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_matches_nbytes_and_decoding_adds_none():
    claimed, grown, peak, left, imported = run_python("""
        import re, sys, torch, kvfold
        def status(name):
            return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
        kv = kvfold.PagedKVCache(8, 8, 128, "int4")
        chunk, queries = torch.randn(8, 256, 128), torch.randn(32, 1, 128)
        warm, seq = kv.allocate_sequence(), kv.allocate_sequence()
        kv.append(0, warm, chunk, chunk); kv.attend(0, warm, queries); kv.free_sequence(warm)
        start = status("VmRSS")
        for _ in range(32):
            for layer in range(8):
                kv.append(layer, seq, chunk, chunk)
        claimed, full = kv.nbytes, status("VmRSS")
        open("/proc/self/clear_refs", "w").write("5")
        kv.append(0, seq, chunk[:, :1], chunk[:, :1]); kv.attend(0, seq, queries)
        peak = status("VmHWM") - full
        kv.free_sequence(seq)
        print(claimed, full - start, peak, status("VmRSS") - start, int("transformers" in sys.modules))
    """)
    assert 0.95 * claimed < grown < 1.08 * claimed
    assert peak < 3e6  # one layer's keys are 34 MB in float32
    assert left < 0.05 * claimed
    assert not imported
