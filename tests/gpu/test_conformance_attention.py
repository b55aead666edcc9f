"""Every backend against float64 attention over the decoded pages."""

import numpy as np
import pytest
import torch
from gpu_helpers import Pages, counts, error_of, job_for, layout_of, random_span, target_for, tolerance
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold.backends.base import Softmax
from kvfold.formats import CODECS


def check(target, jobs, softmax):
    if softmax.sinks is not None:
        softmax = softmax._replace(sinks=softmax.sinks.to(target.device))
    target.backend.attend(jobs, softmax)
    for job in jobs:
        planes = [plane for span in job.spans for plane in (span.memory.layout.keys, span.memory.layout.values)]
        is_narrow = any(plane.codec.is_narrow for plane in planes)
        assert error_of(job, softmax) < tolerance(target, job.queries.dtype, is_narrow)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_decode(target, codec, dtype):
    span = random_span(target, layout_of(codec, 64), 1, [150])
    check(target, [job_for(target, 3 * torch.randn(1, 4, 1, 64).to(dtype), 64, [span])], Softmax(1, False, 0.125))


def test_long_and_ragged_streams_are_split_and_merged(target):
    span = random_span(target, layout_of("int4", 16, page_tokens=16), 3, [640, 0, 33], counts(21, 0, 32))
    check(target, [job_for(target, torch.randn(1, 6, 1, 16).half(), 16, [span])], Softmax(3, False, 0.5))


@settings(max_examples=8)
@given(
    codecs=st.tuples(st.sampled_from(list(CODECS)[::-1]), st.sampled_from(list(CODECS)[::-1])),
    widths=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    tokens=st.integers(1, 140),
    queries=st.integers(1, 20),
    group=st.integers(1, 5),
    latent=st.booleans(),
    window=st.just(0) | st.integers(1, 100),
    softcap=st.just(0.0) | st.floats(0.5, 50),
    sinks=st.booleans(),
)
def test_any_shape_and_option(target, codecs, widths, tokens, queries, group, latent, window, softcap, sinks):
    torch.manual_seed(tokens)
    span = random_span(target, layout_of(codecs[0], widths[0], codecs[1], widths[1]), 1, [tokens])
    job = job_for(target, torch.randn(1, group, queries, widths[0] + latent * widths[1]), widths[1], [span])
    check(target, [job], Softmax(1, latent, 0.2, softcap, window, torch.randn(group) if sinks else None))


@pytest.mark.parametrize(("codec", "latent", "window"), [("int4", False, 0), ("int8", True, 0), ("fp8_e4m3", True, 45)])
def test_pruned_full_and_fresh_tokens_of_a_padded_batch(target, codec, latent, window):
    channels = np.stack([np.sort(np.random.default_rng(seed).permutation(32)[:19]) for seed in range(4)])
    pruned = layout_of(codec, 19, codec, 24)
    spans = [
        random_span(target, pruned, 2, [70, 9, 0, 64], counts(66, 2, 0, 0), channels.astype(np.int32)),
        random_span(target, layout_of("scaled_float16", 32, value_width=24, page_tokens=16), 2, [17, 3, 0, 16]),
    ]
    keys, values = torch.randn(2, 5, 2, 32).transpose(1, 2), torch.randn(2, 2, 5, 24)
    keys[1, :, 2:] = values[1, :, 2:] = torch.nan
    queries = torch.randn(2, 4, 5, 32 + 24 * latent)
    job = job_for(target, queries, 24, spans, counts(5, 2), keys, values, counts(5, 2))
    check(target, [job], Softmax(2, latent, 0.2, 8.0, window, torch.randn(4)))


@pytest.mark.parametrize(("key_width", "value_width", "latent"), [(64, 512, True), (576, 576, False), (1, 1, False)])
def test_the_widest_and_narrowest_heads(target, key_width, value_width, latent):
    span = random_span(target, layout_of("int8", key_width, "int4", value_width), 1, [20])
    queries = torch.randn(1, 3, 1, key_width + latent * value_width).bfloat16()
    check(target, [job_for(target, queries, value_width, [span])], Softmax(1, latent, 0.05))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_prompt_sees_itself_causally(target, dtype):
    queries, keys, values = (torch.randn(1, heads, 70, 16).to(dtype) for heads in (2, 1, 1))
    check(target, [job_for(target, queries, 16, [], None, keys, values)], Softmax(1, False, 0.25))


def test_several_jobs_in_one_call(target):
    span = random_span(target, layout_of("int8", 16), 1, [90])
    shapes = [(1, [span]), (1, [span._replace(stops=counts(7))]), (3, [span._replace(stops=counts(2))]), (2, [])]
    jobs = [job_for(target, torch.randn(1, 2, queries, 16), 16, spans) for queries, spans in shapes]
    check(target, jobs, Softmax(1, False, 0.25))


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_sizes_beyond_float16(target, size):
    pages = Pages(target, layout_of("int8", 16), 1, 80)
    pages.append(
        torch.randn(1, 1, 80, 16) / size, torch.randn(1, 1, 80, 16) * size * torch.logspace(-3, 3, 80)[:, None]
    )
    queries = (torch.randn(1, 2, 1, 16) * size).bfloat16()
    check(target, [job_for(target, queries, 16, [pages.span()])], Softmax(1, False, 0.25))


@pytest.mark.parametrize("side", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("codec", ["float32", "int4"])
def test_a_nan_shows_in_its_own_stream_only(target, codec, side):
    pages, tokens = Pages(target, layout_of(codec, 64), 2, 9), torch.randn(2, 1, 2, 9, 64)
    tokens[side, 0, 0, 4] = torch.nan
    pages.append(*tokens)
    job = job_for(target, torch.randn(1, 2, 1, 64), 64, [pages.span()])
    target.backend.attend([job], Softmax(2, False, 0.25))
    assert job.output[0, 0].isnan().all()
    assert job.output[0, 1].isfinite().all()


@pytest.mark.parametrize(
    ("codec", "latent", "softcap", "window"),
    [("int2", False, 0.0, 0), ("int8", True, 4.0, 30)],
    ids=["plain", "options"],
)
def test_biases_and_the_weights_that_eviction_scores_by(codec, latent, softcap, window):
    queries, (keys, values) = torch.randn(2, 2, 3, 16 + 16 * latent), torch.randn(2, 2, 1, 3, 16)
    sinks, results = torch.randn(2) if latent else None, []
    for target in map(target_for, ("triton", "torch")):
        torch.manual_seed(1)
        spans = [
            random_span(target, layout_of("scaled_float16", 16, page_tokens=16).with_biases(), 1, [4, 0]),
            random_span(target, layout_of(codec, 16).with_biases(), 1, [70, 9], counts(3, 0)),
        ]
        job = job_for(target, queries, 16, spans, counts(3, 2), keys, values, counts(3, 2))
        softmax = Softmax(1, latent, 0.3, softcap, window, None if sinks is None else sinks.to(target.device))
        target.backend.attend([job], softmax)
        weights = torch.zeros(2, 1, 1, 74, device=target.device)
        target.backend.weigh(job._replace(output=weights), softmax, latent)
        results.append((job.output[:, :, :2].cpu(), weights.cpu()))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
