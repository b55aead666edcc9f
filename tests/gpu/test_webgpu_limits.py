"""Pools, inputs and dispatches that are larger than the device takes at once."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from gpu_helpers import Pages, error_of, job_for, layout_of, random_span, target_for, tolerance
from oracle import dense_attention, relative_error

import kvfold
from kvfold.backends.base import Softmax
from kvfold.backends.webgpu import attend
from kvfold.backends.webgpu.device import open_device


@pytest.fixture
def target():
    return target_for("webgpu")


@pytest.fixture
def small_bindings(target, monkeypatch):
    device, dispatch = open_device(), open_device().dispatch

    def checked(pipeline, buffers, workgroups):
        assert max(buffer.size for buffer in buffers) <= device.max_binding_bytes
        dispatch(pipeline, buffers, workgroups)

    monkeypatch.setattr(device, "max_binding_bytes", 40_000)
    monkeypatch.setattr(device, "dispatch", checked)


def test_a_cache_larger_than_a_binding(target, small_bindings):
    (keys, values), queries = torch.randn(2, 2, 700, 64), torch.randn(4, 90, 64)
    ours, reference = (kvfold.PagedKVCache(1, 2, 64, "int8", backend=name) for name in ("webgpu", "torch"))
    for kv in (ours, reference):
        kv.append(0, kv.allocate_sequence(), keys, values)
    assert len(ours._history(0, 0).body.table._slabs) > 4
    assert all(map(torch.equal, ours.get_kv(0, 0), reference.get_kv(0, 0)))
    assert relative_error(ours.attend(0, 0, queries), dense_attention(queries, *ours.get_kv(0, 0))) < tolerance(target)


def test_a_prompt_larger_than_a_binding(target, small_bindings):
    q, k, v = torch.randn(3, 2, 300, 16)
    assert relative_error(kvfold.attention(q, k, v, backend="webgpu"), dense_attention(q, k, v)) < tolerance(target)


def test_a_pool_of_more_than_128_mib(target):
    pages = Pages(target, layout_of("int8", 64), 1, 640)
    slabs = [pages.memory.slab(index) for index in range(10)]
    assert sum(slab.data.size for slab in slabs) > 128 << 20
    pages.table = (np.arange(1, 11, dtype=np.int32) * pages.memory.slab_pages - 1)[None]
    pages.append(*torch.randn(2, 1, 1, 640, 64))
    job, softmax = job_for(target, torch.randn(1, 2, 1, 64), 64, [pages.span()]), Softmax(1, False, 0.125)
    target.backend.attend([job], softmax)
    assert error_of(job, softmax) < tolerance(target)


def test_the_longest_dispatch_is_not_cut_short(target, monkeypatch):
    """The widest heads, with more pages than a workgroup takes at once."""
    monkeypatch.setattr(attend, "_WORKGROUPS", 1)
    span = random_span(target, layout_of("int8", 576, "int4"), 1, [64 * 18])
    job, softmax = job_for(target, torch.randn(1, 1, 1, 1152), 576, [span]), Softmax(1, True, 0.03)
    target.backend.attend([job], softmax)
    assert error_of(job, softmax) < tolerance(target)


def test_triton_can_be_imported_after_the_device_is_open(target):
    pytest.importorskip("triton")
    program = "from kvfold.backends.webgpu.device import open_device; open_device(); import triton"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
