"""What the interpreter cannot show: that the kernels compile for GPUs, and how the backend is chosen."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from gpu_helpers import Pages, counts, error_of, job_for, layout_of, random_span, target_for, tolerance

import kvfold
from kvfold.backends import load_backend
from kvfold.backends.base import Softmax

SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # sm_80 has more, but the code for sm_86 and sm_89 is the same


@pytest.fixture
def target():
    return target_for("triton")


def test_every_kernel_compiles(target):
    """In a process of its own, because one that interprets cannot compile."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    cases = "90:decoding", "80:integers", "90:floats", "80:float32_prompt"
    command = sys.executable, Path(__file__).with_name("compile_kernels.py"), *cases
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    for capability in SHARED_BYTES:
        compiled = {report["kernel"] for report in reports if report["capability"] == capability}
        assert compiled == {"append_kernel", "attend_kernel", "merge_kernel", "delta_kernel"}
    assert reports[0]["shared_stores"] <= 6  # more would mean that unpacked codes go through shared memory
    for report in reports:
        instructions = " ".join(report["instructions"])
        assert report["shared"] <= SHARED_BYTES[report["capability"]]
        if report["kernel"] == "attend_kernel":
            assert "mma" in instructions
        if report["kernel"] == "append_kernel":
            # Any of these would round differently from the reference encoder, and only on a GPU.
            inexact = instructions.replace("fma.rn.f16x2", "")  # that one unpacks codes, and is exact
            assert [name for name in ("fma.", ".ftz", ".approx", "div.full") if name in inexact] == []


def test_cpu_tensors_need_the_interpreter(target, monkeypatch):
    from kvfold.backends.triton import launch

    monkeypatch.setattr(launch, "INTERPRETED", False)
    with pytest.raises(kvfold.BackendUnavailable, match="TRITON_INTERPRET"):
        load_backend.__wrapped__("triton", torch.device("cpu"))


def test_auto_prefers_triton_for_cuda(target, monkeypatch):
    monkeypatch.setattr("kvfold.backends.triton.create", lambda device: target.backend)
    try:
        assert load_backend("auto", torch.device("cuda:6")) is target.backend
    finally:
        load_backend.cache_clear()


def test_auto_warns_once_without_triton_and_the_name_never_falls_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "kvfold.backends.triton", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {load_backend("auto", torch.device(name)).name for name in ("cuda:7", "cuda:7", "cuda:8", "mps")} == {
            "torch"
        }
    assert ['".[triton]"' in str(warning.message) for warning in caught] == [True]
    with pytest.raises(kvfold.BackendUnavailable, match=r"\[triton\]"):
        load_backend("triton", torch.device("cuda:7"))


def test_a_table_is_sent_once_and_forgotten_with_its_array(target):
    from kvfold.backends.triton.memory import make_resident

    pages = Pages(target, layout_of("int8", 16), 1, 128)
    memory, table = pages.memory, np.zeros((1, 1), np.int32)
    make_resident([(memory, table, True)])
    sent = memory.resident[id(table)]
    make_resident([(memory, table, True), (memory, pages.table, True)])
    assert memory.resident[id(table)] is sent
    del table
    assert list(memory.resident) == [id(pages.table)]


def test_a_batch_takes_one_launch_to_attend_and_one_to_merge(target, monkeypatch):
    started = []
    monkeypatch.setattr("kvfold.backends.triton.launch.start", lambda kernel, *_: started.append(kernel.__name__))
    kv = kvfold.PagedKVCache(1, 2, 16, "int4", **target.options)
    sequences = [kv.allocate_sequence() for _ in range(5)]
    for seq in sequences:
        kv.append(0, seq, *torch.randn(2, 2, 100 + 70 * seq, 16, device=target.device))
    started.clear()
    kv.attend(0, sequences, list(torch.randn(5, 4, 1, 16, device=target.device)))
    assert started == ["attend_kernel", "merge_kernel"]


def test_many_queries_go_in_pieces(target, monkeypatch):
    monkeypatch.setattr("kvfold.backends.triton.calls._QUERIES_AT_ONCE", 4)
    span = random_span(target, layout_of("int8", 16), 1, [70, 9])
    job, softmax = job_for(target, torch.randn(2, 2, 10, 16), 16, [span], counts(10, 3)), Softmax(1, False, 0.3, 0, 20)
    target.backend.attend([job], softmax)
    assert error_of(job, softmax) < tolerance(target)


def test_an_empty_range_needs_no_page(target):
    span = random_span(target, layout_of("int8", 16), 2, [9, 5], counts(0, 5))
    span = span._replace(table=np.array([span.table[0], [-1]], np.int32))
    job, softmax = job_for(target, torch.randn(1, 2, 1, 16), 16, [span]), Softmax(2, False, 0.25)
    target.backend.attend([job], softmax)
    assert error_of(job, softmax) < tolerance(target)
