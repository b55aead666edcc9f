"""Every backend writes the reference encoder's bytes."""

import numpy as np
import pytest
import torch
from gpu_helpers import Pages, counts, layout_of, target_for
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold.formats import CODECS
from kvfold.formats.packing import biases_of

SCALED = [name for name, codec in CODECS.items() if not codec.is_exact]


def assert_same_bytes(target, layout, writes, **options):
    """`writes` are (keys, values), with or without firsts and counts. Returns the clipped values."""
    streams, tokens = writes[0][0].shape[:2].numel(), sum(write[0].shape[2] for write in writes)
    reference, pages = (Pages(one, layout, streams, tokens) for one in (target_for("torch"), target))
    expected, clipped = (sum(one.append(*write, **options) for write in writes) for one in (reference, pages))
    assert (pages.bytes() != reference.bytes()).nonzero().tolist()[:5] == []
    assert clipped == expected
    return clipped


def tokens_for(layout, tokens, heads=1, dtype=torch.float32):
    return [
        (torch.randn(1, tokens, heads, plane.width) + 3 * torch.linspace(-1, 1, plane.width))
        .to(plane.codec.dtype if plane.codec.is_exact else dtype)
        .transpose(1, 2)
        for plane in (layout.keys, layout.values)
    ]


@pytest.mark.parametrize("codec", CODECS)
def test_a_prompt_and_then_single_tokens(target, codec):
    layout = layout_of(codec, 64)
    assert_same_bytes(target, layout, [tokens_for(layout, count, dtype=torch.bfloat16) for count in (127, 1, 1)])


@settings(max_examples=3)
@given(
    codecs=st.tuples(st.sampled_from(SCALED[::-1]), st.sampled_from(SCALED[::-1])),
    widths=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    page_tokens=st.sampled_from([16, 64]),
    seed=st.integers(0, 1000),
)
def test_ragged_writes_of_any_shape(target, codecs, widths, page_tokens, seed):
    layout, random = layout_of(codecs[0], widths[0], codecs[1], widths[1], page_tokens), np.random.default_rng(seed)
    ranges = [(random.integers(0, 4, 2), random.integers(0, page_tokens + 1, 2)) for _ in range(2)]
    assert_same_bytes(target, layout, [(*tokens_for(layout, page_tokens + 3, 2, torch.float16), *r) for r in ranges])


@pytest.mark.parametrize(
    ("keys", "key_width", "values", "value_width"), [("int4", 80, "int8", 19), ("int8", 3, "int4", 576)]
)
def test_widths_that_are_not_powers_of_two(target, keys, key_width, values, value_width):
    layout = layout_of(keys, key_width, values, value_width, 16)
    assert_same_bytes(target, layout, [tokens_for(layout, 18)])


@pytest.mark.parametrize("codec", SCALED)
def test_extreme_tokens(target, codec):
    layout = layout_of(codec, 64)
    keys, values = tokens_for(layout, 66)
    for x in (keys, values):
        x[0, 0, 1], x[0, 0, 2], x[0, 0, 3] = 0.0, -0.0, x[0, 0, 0]
        x[0, 0, 4, 5], x[0, 0, 5, 6], x[0, 0, 6, 7] = torch.nan, torch.inf, -torch.inf
        x[0, 0, 7:13] *= torch.tensor([1e-34, 1e-30, 1e-10, 1e10, 1e30, 1e35])[:, None]
        x[0, 0, 13:40] *= torch.logspace(-12, 0, 64)
    assert_same_bytes(target, layout, [(keys, values)])


@pytest.mark.parametrize("codec", ["int8", "int4"])
def test_given_centres(target, codec):
    layout = layout_of(codec, 64)
    centres = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)
    centres[1, :2] = np.nan, np.inf
    writes = [(*tokens_for(layout, 70, 2), counts(0, 3), counts(70, 0)), tokens_for(layout, 2, 2)]
    assert_same_bytes(target, layout, writes, centres=centres)


@pytest.mark.parametrize(("keys", "values"), [("fp8_e4m3", "fp8_e5m2"), ("int8", "fp8_e4m3")])
def test_fixed_scales_and_their_clipped_values(target, keys, values):
    layout = layout_of(keys, 64, values)
    scales = np.array([[0.003, 0.7], [3e-5, 11.0]], np.float32)
    assert assert_same_bytes(target, layout, [tokens_for(layout, n, 2) for n in (20, 1)], fp8_scales=scales) > 0


def test_an_append_writes_no_bias(target):
    layout = layout_of("fp8_e5m2", 16).with_biases()
    pages = Pages(target, layout, 1, 64)
    pages.stored = counts(3)
    pages.append(*tokens_for(layout, 2))
    assert (biases_of(layout, pages.bytes())[0] == 0).nonzero().flatten().tolist() == [3, 4]


def test_pages_are_read_written_and_copied_across_slabs(target):
    pages = Pages(target, layout_of("int4", 64), 2, 192)
    memory, ids = pages.memory, pages.table.ravel()
    content = torch.randint(256, (6, memory.layout.page_bytes), dtype=torch.uint8)
    pages.fill(content)
    memory.copy(ids[:3], ids[3:])
    read = memory.read(np.append(ids, np.int32(-1)))
    assert read.device == memory.device
    assert torch.equal(read.cpu(), torch.cat((content[:3], content[:3], 0 * content[:1])))
    del memory.held
    assert memory.opened(0) is memory.opened(1) is None
