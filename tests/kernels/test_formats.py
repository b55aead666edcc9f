"""What the formats lose, and that every backend writes the same bytes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import ALL_FORMATS, DTYPES, FORMATS, dense_attention, relative_error

import kvfold

LOSS = {"exact": 1e-12, "int8": 0.008, "int4": 0.11, "int2": 0.36, "fp8_e4m3": 0.035, "fp8_e5m2": 0.07}


def stored(format, keys, values, backend="auto", pieces=(), **options):
    kv = kvfold.PagedKVCache(
        1, len(keys), keys.shape[2], format, value_dim=values.shape[2], dtype=keys.dtype, backend=backend, **options
    )
    seq = kv.allocate_sequence()
    for part in zip(keys.tensor_split(pieces, 1), values.tensor_split(pieces, 1), strict=True):
        kv.append(0, seq, *part)
    return kv, seq


def page_bytes(kv, seq):
    """The bytes that the layout uses, of every page."""
    parts = []
    for span in kv._history(0, seq).spans():
        pages, layout = span.memory.read(span.table.ravel()), span.memory.layout
        for plane in (layout.keys, layout.values):
            parts += [
                pages[:, at].flatten() for at in (plane.codes, plane.scales, plane.centre, plane.page_scale) if at
            ]
    return torch.cat(parts)


@given(
    format=st.tuples(st.sampled_from(ALL_FORMATS), st.sampled_from(ALL_FORMATS)),
    dtype=st.sampled_from(DTYPES),
    widths=st.tuples(st.integers(1, 130), st.integers(1, 130)),
    pieces=st.lists(st.integers(0, 220), max_size=4).map(sorted),
)
def test_builds_write_the_references_bytes_however_tokens_arrive(build, format, dtype, widths, pieces):
    torch.manual_seed(sum(widths))
    keys, values = (torch.randn(2, 220, n) * torch.randn(2, 220, 1).mul(2).exp() + torch.randn(n) for n in widths)
    keys[0, 40], values[1, 90], keys[1, 100, 0], values[0, 7, 0] = 0, 0, torch.nan, torch.inf
    keys, values = keys.to(dtype), values.to(dtype)
    native, reference = stored(format, keys, values, "cpu", pieces), stored(format, keys, values, "torch")
    assert torch.equal(page_bytes(*native), page_bytes(*reference))


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("width", [64, 80, 256])
def test_round_trip_loss(format, width):
    original = torch.randn(2, 2, 500, width)
    kv, seq = stored(format, *original)
    assert relative_error(torch.stack(kv.get_kv(0, seq)), original) < LOSS[format]


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("tokens", [100, 2000])
def test_a_large_offset_in_two_key_channels(backend, format, tokens):
    keys, values, queries = torch.randn(2, tokens, 128), torch.randn(2, tokens, 128), torch.randn(8, 4, 128)
    shifted = keys.clone()
    shifted[..., [5, 77]] += 300

    def error(keys):
        kv, seq = stored(format, keys, values, backend)
        return relative_error(kv.attend(0, seq, queries), dense_attention(queries, keys, values))

    assert error(shifted) < (2 if format == "int4" else 3) * error(keys)


@pytest.mark.parametrize("format", FORMATS)
def test_blocks_of_very_different_size_are_each_accurate(backend, format):
    deviations = torch.tensor([0, 0.01, 100]).repeat(6).repeat_interleave(16)
    original = torch.randn(2, 1, len(deviations), 64) * deviations[:, None]
    kv, seq = stored(format, *original, backend)
    decoded = torch.stack(kv.get_kv(0, seq))
    for actual, expected in zip(decoded.split(16, 2), original.split(16, 2), strict=True):
        assert relative_error(actual, expected) < 1.2 * LOSS[format]
    assert kv.attend(0, seq, torch.randn(1, 3, 64)).isfinite().all()


def test_fp8_at_a_fixed_scale_clamps_and_counts(backend):
    x = torch.tensor([447.0, 448, 465, 10_000, -10_000, 0.3]).view(1, 1, 6)
    kv, seq = stored("fp8_e4m3", x, 2 * x, backend, scales={0: (1.0, torch.tensor(2.0))})
    keys, values = kv.get_kv(0, seq)
    assert keys.flatten().tolist() == [448, 448, 448, 448, -448, 0.3125]
    assert torch.equal(values, 2 * keys)
    assert kv.clipped_values == 6
    assert torch.allclose(kv.attend(0, seq, torch.zeros(1, 1, 6)), values)


@pytest.mark.parametrize(("format", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_fp8_rounds_every_half_precision_value_as_pytorch_does(backend, format, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).float().nan_to_num(0).view(1, -1, 128)
    kv, seq = stored(format, x, x, backend, scales={0: (1.0, 1.0)})
    limit = torch.finfo(dtype).max
    assert torch.equal(kv.get_kv(0, seq)[0], x.clamp(-limit, limit).to(dtype).float())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [64, 128])
def test_int4_stays_under_its_bits_at_every_alignment(dtype, width):
    x = torch.randn(1, 4096, width).to(dtype)
    kv, seq = stored("int4", x, x)
    for tokens in range(4096, 4096 + 65):
        assert 8 * kv.nbytes / (2 * tokens * width) <= 4.75
        kv.append(0, seq, x[:, :1], x[:, :1])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", [0, 1], ids=["key", "value"])
def test_a_non_finite_token_spoils_only_its_own_sequence(backend, format, poison, side):
    clean, queries = torch.randn(2, 1, 100, 32), torch.randn(2, 1, 32)
    kv, seq = stored(format, *clean, backend)
    before, fork, dirty = kv.attend(0, seq, queries), kv.fork_sequence(seq), torch.randn(2, 1, 100, 32)
    dirty[side, 0, 3] = poison
    kv.append(0, fork, *dirty)
    spoiled, after = kv.attend(0, [fork, seq], [queries, queries])
    assert torch.equal(after, before)
    assert not spoiled.isfinite().any()
    kv.truncate(fork, 102)
    assert kv.attend(0, fork, queries).isfinite().all()
