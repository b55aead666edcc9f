"""Every backend behind the public interface, and pages that move from one backend to another."""

import numpy as np
import pytest
import torch
from gpu_helpers import BACKENDS, Pages, counts, error_of, job_for, layout_of, random_span, target_for, tolerance
from oracle import assert_no_leaks, dense_attention, relative_error

import kvfold
from kvfold.backends.base import Softmax, Write


@pytest.mark.parametrize(("format", "window"), [("int4", None), ("fp8_e4m3", 30)])
def test_forks_decode_together(target, format, window):
    kv = kvfold.PagedKVCache(1, 1, 64, format, window=window, **target.options)
    first = kv.allocate_sequence()
    kv.append(0, first, *torch.randn(2, 1, 100, 64, device=target.device))
    sequences = [first, kv.fork_sequence(first)]
    kv.truncate(first, 98)
    for seq in sequences:
        kv.append(0, seq, *torch.randn(2, 1, 1, 64, device=target.device))
    queries = list(torch.randn(2, 3, 1, 64, device=target.device))
    for seq, query, output in zip(sequences, queries, kv.attend(0, sequences, queries), strict=True):
        expected = dense_attention(*(x.cpu() for x in (query, *kv.get_kv(0, seq))), window=window)
        assert relative_error(output.cpu(), expected) < tolerance(target, is_narrow=format == "int4")
        kv.free_sequence(seq)
    assert kv.backend == target.backend.name
    assert kv.nbytes == 0
    assert_no_leaks(kv._pools)


def test_plain_tensors_with_odd_strides(target):
    q, k, v = torch.randn(4, 5, 32)[..., ::2], torch.randn(2, 16, 3).mT, torch.randn(1, 3, 1).expand(2, 3, 16)
    output = kvfold.attention(*(x.to(target.device) for x in (q, k, v)), backend=target.backend.name)
    assert relative_error(output.cpu(), dense_attention(q, k, v)) < tolerance(target)


def test_pages_written_here_carry_on_under_every_other_backend(target):
    layout, queries = layout_of("int4", 64), torch.randn(1, 4, 1, 64)
    before, after = torch.randn(2, 1, 1, 60, 64), torch.randn(2, 1, 1, 9, 64)
    home = Pages(target, layout, 1, 69)
    home.append(*before)
    saved = home.bytes()
    home.append(*after)
    for other in (target_for(name) for name in BACKENDS if name != target.backend.name):
        pages = Pages(other, layout, 1, 69)
        pages.fill(saved)
        pages.stored = counts(60)
        pages.append(*after)
        assert torch.equal(pages.bytes(), home.bytes())
        job, softmax = job_for(other, queries, 64, [pages.span()]), Softmax(1, False, 0.125)
        other.backend.attend([job], softmax)
        assert error_of(job, softmax) < tolerance(other, is_narrow=True)


@pytest.mark.parametrize("name", ["triton", "webgpu"])
def test_a_call_that_would_reach_outside_its_memory_is_refused(name):
    target = target_for(name)
    span = random_span(target, layout_of("int8", 16), 1, [70])
    spans = [
        span._replace(stops=counts(129)),
        span._replace(starts=counts(71)),
        span._replace(stops=counts(3, 3)),
        span._replace(table=np.array([[0, -1]], np.int32)),
        span._replace(table=span.table + np.int32(5 * span.memory.slab_pages)),
        span._replace(channels=np.full((1, 16), 16, np.int32)),
    ]
    jobs = [job_for(target, torch.randn(1, 1, 1, 16), 16, [one]) for one in spans]
    jobs.append(job_for(target, torch.randn(1, 1, 1, 17), 16, [span]))
    jobs.append(job_for(target, torch.randn(1, 1, 1, 16), 16, [span], counts(2)))
    for job in jobs:
        with pytest.raises(kvfold.InvalidInput, match="cannot run"):
            target.backend.attend([job], Softmax(1, False, 1.0))
    x = torch.randn(1, 1, 60, 16, device=target.device)
    for write in (Write(x, x), Write(x, x[..., :8]), Write(x, x, counts(59), counts(2))):
        with pytest.raises(kvfold.InvalidInput, match="cannot run"):
            target.backend.append(span.memory, span.table, span.stops, write)


def test_clipped_values_are_counted_as_a_plain_number(target):
    kv = kvfold.PagedKVCache(1, 1, 64, "fp8_e4m3", scales={0: (1.0, 1.0)}, **target.options)
    x = torch.ones(1, 3, 64, device=target.device)
    kv.append(0, kv.allocate_sequence(), 500 * x, x)
    assert type(kv.clipped_values) is int
    assert kv.clipped_values == 3 * 64


@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e4m3"])
def test_the_largest_float16_values_stay_finite(target, format):
    kv = kvfold.PagedKVCache(1, 1, 64, format, dtype=torch.float16, **target.options)
    keys, values = torch.randn(1, 80, 64).half(), (torch.randn(64).sign() * 65504).half().expand(1, 80, 64)
    kv.append(0, seq := kv.allocate_sequence(), keys.to(target.device), values.to(target.device))
    for result in (kv.attend(0, seq, keys[:, :1].to(target.device)), kv.get_kv(0, seq)[1][:, -1:]):
        assert relative_error(result.cpu(), values[:, :1]) < 0.15
