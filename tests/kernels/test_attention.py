"""Every backend against float64 attention over the decoded pages."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import ALL_FORMATS, DTYPES, FORMATS, dense_attention, relative_error

import kvfold


def filled(backend, format, tokens, heads=2, width=64, value_width=None, dtype=torch.float32, **options):
    kv = kvfold.PagedKVCache(1, heads, width, format, value_dim=value_width, dtype=dtype, backend=backend, **options)
    seq = kv.allocate_sequence()
    keys, values = torch.randn(heads, tokens, width) + 1, torch.randn(heads, tokens, value_width or width)
    kv.append(0, seq, keys.to(dtype), values.to(dtype))
    return kv, seq


def error_of(kv, seq, queries, window=None, **options):
    expected = dense_attention(queries, *kv.get_kv(0, seq, dtype=torch.float32), window=window, **options)
    return relative_error(kv.attend(0, seq, queries, **options), expected)


def tolerance(format, dtype=torch.float32):
    rounding = {torch.float32: 1e-5, torch.float16: 6e-4, torch.bfloat16: 4e-3}[dtype]
    return 3e-2 if "int4" in format or "int2" in format else rounding + (1e-3 if "int" in str(format) else 0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sharpness", [1, 8], ids=["flat", "peaked"])
def test_decode_over_many_pages(backend, format, dtype, sharpness):
    kv, seq = filled(backend, format, 1300, width=128, dtype=dtype)
    assert error_of(kv, seq, sharpness * torch.randn(8, 1, 128).to(dtype)) < tolerance(format, dtype)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("width", "value_width"), [(1, 1), (19, 64), (80, 80), (96, 96), (192, 128), (256, 256), (576, 576)]
)
def test_head_sizes(backend, format, width, value_width):
    kv, seq = filled(backend, format, 150, width=width, value_width=value_width)
    assert error_of(kv, seq, torch.randn(6, 5, width)) < tolerance(format)


@given(
    format=st.tuples(st.sampled_from(ALL_FORMATS), st.sampled_from(ALL_FORMATS)),
    tokens=st.integers(1, 300) | st.sampled_from([16, 17, 64, 80, 81, 1100]),
    queries=st.integers(1, 150),
    group=st.integers(1, 9),
    width=st.integers(2, 70),
    window=st.none() | st.integers(1, 200),
    softcap=st.none() | st.floats(0.5, 50),
    sinks=st.booleans(),
)
def test_any_shape_and_option(backend, format, tokens, queries, group, width, window, softcap, sinks):
    torch.manual_seed(tokens)
    kv, seq = filled(backend, format, tokens, width=width, window=window)
    options = {"softcap": softcap, "sinks": torch.randn(2 * group) if sinks else None, "scale": 0.3}
    assert error_of(kv, seq, torch.randn(2 * group, queries, width), window, **options) < tolerance(format)


@pytest.mark.parametrize("format", FORMATS)
def test_ragged_batch_is_causal_from_the_lower_right(backend, format):
    kv = kvfold.PagedKVCache(1, 1, 8, format, backend=backend)
    shapes = [(1, 6), (3, 6), (6, 6), (6, 3), (2, 0), (0, 4)]
    sequences = [kv.allocate_sequence() for _ in shapes]
    for seq, (_, keys) in zip(sequences, shapes, strict=True):
        kv.append(0, seq, torch.zeros(1, keys, 8), torch.eye(8)[None, :keys])
    outputs = kv.attend(0, sequences, [torch.randn(2, queries, 8) for queries, _ in shapes])
    seen = [(output[0] > 0.1).sum(-1).tolist() for output in outputs]
    assert seen == [[6], [4, 5, 6], [1, 2, 3, 4, 5, 6], [0, 0, 0, 1, 2, 3], [0, 0], []]
    assert not outputs[3][:, :3].any()
    assert not outputs[4].any()


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_dominant_key_does_not_erase_its_neighbours(backend, format):
    keys, values = 0.1 * torch.randn(1, 400, 64), 1 + 0.1 * torch.randn(1, 400, 64)
    keys[0, 100], values[0, 100] = 0.8, -values[0, 100]
    kv = kvfold.PagedKVCache(1, 1, 64, format, backend=backend)
    seq = kv.allocate_sequence()
    kv.append(0, seq, keys, values)
    assert error_of(kv, seq, torch.ones(1, 1, 64)) < 2e-3


def test_many_small_weights_are_not_rounded_away(backend):
    """Every page has one key that is 300 times as heavy as its others, which together still hold a sixth."""
    keys, values = torch.zeros(1, 4000, 64), torch.ones(1, 4000, 64)
    keys[0, ::64], values[0, ::64] = 5.7 / 8, -1
    kv = kvfold.PagedKVCache(1, 1, 64, "int4", backend=backend)
    kv.append(0, seq := kv.allocate_sequence(), keys, values)
    assert error_of(kv, seq, torch.ones(1, 1, 64)) < 1e-2


@pytest.mark.parametrize(("width", "value_width"), [(1, 1), (19, 64), (80, 80), (576, 576)])
def test_int2_at_any_head_size(build, width, value_width):
    kv, seq = filled("cpu", "int2", 150, width=width, value_width=value_width)
    assert error_of(kv, seq, torch.randn(6, 5, width)) < tolerance("int2")


@pytest.mark.parametrize("format", ["int4", "int2"])
@pytest.mark.parametrize("sharpness", [0, 0.5, 2, 4, 30])
def test_narrow_arithmetic_holds_at_any_sharpness(build, format, sharpness):
    kv, seq = filled("cpu", format, 9000)
    assert error_of(kv, seq, sharpness * torch.randn(6, 2, 64)) < 2.5e-2


@given(
    st.sampled_from(FORMATS),
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 900), st.integers(1, 5)), max_size=12),
)
def test_forks_that_read_their_common_pages_together_get_their_own_results(build, format, forks):
    kv, first = filled("cpu", format, 1700, width=16)
    sequences, queries = [first], [torch.randn(6, 1, 16)]
    for parent, tokens, count in forks:
        sequences.append(kv.fork_sequence(sequences[parent % len(sequences)]))
        kv.append(0, sequences[-1], *torch.randn(2, 2, tokens, 16))
        queries.append(torch.randn(6, count, 16))
    for seq, query, together in zip(sequences, queries, kv.attend(0, sequences, queries), strict=True):
        assert torch.equal(together, kv.attend(0, seq, query))


@given(
    format=st.tuples(*[st.sampled_from(["int8", "int4", "int2"])] * 2),
    widths=st.tuples(st.sampled_from([32, 64, 96, 128, 576]), st.sampled_from([16, 48, 64, 128, 576])),
    group=st.integers(3, 20),
    queries=st.integers(1, 100),
    window=st.none() | st.integers(60, 400),
    sharpness=st.sampled_from([0.3, 1, 5]),
)
def test_many_rows_that_unpack_a_page_once(build, format, widths, group, queries, window, sharpness):
    kv, seq = filled("cpu", format, 600, 1, *widths, window=window)
    assert error_of(kv, seq, sharpness * torch.randn(group, queries, widths[0]), window) < tolerance(format)
    heads = sharpness * torch.randn(16 + group, 1, widths[0])
    assert torch.equal(kv.attend(0, seq, heads), torch.cat([kv.attend(0, seq, few) for few in heads.split(3)]))


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("spoilt", range(3), ids=["query", "key", "value"])
def test_an_unpacked_page_does_not_hide_what_is_not_finite(build, format, spoilt):
    queries, keys, values = inputs = torch.randn(3, 1, 600, 64)
    inputs[spoilt, 0, 300, 5] = torch.nan
    kv = kvfold.PagedKVCache(1, 1, 64, format, backend="cpu")
    kv.append(0, seq := kv.allocate_sequence(), keys, values)
    spoilt_rows = kv.attend(0, seq, queries)[0].isnan().any(1).nonzero()[:, 0].tolist()
    assert [row for row in spoilt_rows if row >= 300] == list(range(300, 600 if spoilt else 301))


def test_the_widest_head_cannot_overflow_an_integer_sum(backend):
    from kvfold.formats.rotation import unrotate

    aligned = unrotate(torch.ones(1, 1, 576))
    kv = kvfold.PagedKVCache(1, 1, 576, "int8", backend=backend)
    seq = kv.allocate_sequence()
    kv.append(0, seq, aligned * torch.randn(1, 90, 1), torch.randn(1, 90, 576))
    assert error_of(kv, seq, 0.1 * aligned) < 1e-3


def test_results_do_not_depend_on_threads_or_batch(build):
    kv, seq = filled("cpu", "int4", 3000)
    queries, threads = torch.randn(4, 1, 64), torch.get_num_threads()
    together = kv.attend(0, [seq, kv.fork_sequence(seq)], [queries, torch.randn(4, 9, 64)])[0]
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert torch.equal(kv.attend(0, seq, queries), together)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(1, 6), (3, 6), (6, 6), (6, 3), (2, 0), (300, 700)])
def test_attention_on_plain_tensors(backend, dtype, queries, keys):
    q, k, v = (
        torch.randn(2, t, h, d).to(dtype).transpose(1, 2)
        for t, h, d in ((queries, 6, 24), (keys, 2, 24), (keys, 2, 10))
    )
    for options in ({}, {"window": 4, "softcap": 2.0, "sinks": torch.randn(6)}):
        expected = torch.stack([dense_attention(*row, **options) for row in zip(q, k, v, strict=True)])
        actual = kvfold.attention(q, k, v, backend=backend, **options)
        assert actual.dtype == dtype
        assert relative_error(actual, expected) < tolerance("exact", dtype)


def test_strided_and_broadcast_inputs(backend):
    q, k, v = torch.randn(4, 5, 32)[..., ::2], torch.randn(2, 16, 70).mT, torch.randn(1, 70, 1).expand(2, 70, 16)
    assert relative_error(kvfold.attention(q, k, v, backend=backend), dense_attention(q, k, v)) < 1e-5


def test_a_lazily_negated_view(backend):
    x = torch.randn(2, 5, 8, dtype=torch.complex64).conj().imag
    assert relative_error(kvfold.attention(x, x, x, backend=backend), dense_attention(x, x, x)) < 1e-5


def test_a_gradient_is_refused():
    q = torch.randn(1, 2, 3, 8, requires_grad=True)
    output = kvfold.attention(q, q, q)
    with pytest.raises(kvfold.InvalidInput, match="no gradient"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(3, 8), (3, 8), (3, 8)], {}, "q must"),
        ([(3, 1, 8), (2, 4, 8), (2, 4, 8)], {}, "multiple"),
        ([(2, 1, 8), (2, 4, 9), (2, 4, 8)], {}, "k must"),
        ([(2, 1, 8), (2, 4, 8), (2, 5, 8)], {}, "v must"),
        ([(2, 1, 577)] * 3, {}, "576"),
        ([(2, 1, 8)] * 3, {"window": 0}, "window"),
        ([(2, 1, 8)] * 3, {"softcap": -1.0}, "softcap"),
        ([(2, 1, 8)] * 3, {"scale": float("nan")}, "scale"),
        ([(2, 1, 8)] * 3, {"sinks": torch.zeros(3)}, "sinks"),
        ([(2, 1, 8)] * 3, {"backend": "fast"}, "backend"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises(kvfold.InvalidInput, match=message):
        kvfold.attention(*map(torch.randn, shapes), **options)
