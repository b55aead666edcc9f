import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, FORMATS, dense_attention, relative_error

import kvfold
from kvfold import CompressedKVCache, InvalidInput, MultiHeadLatentAttention, OutOfPages

HEADS, WIDTH, RANK = 2, 24, 8


def make(max_blocks=64, dtype=torch.float32, **options):
    down, up, rope = (torch.randn(shape).div(4).to(dtype) for shape in ((WIDTH, RANK), (RANK, WIDTH), (RANK, WIDTH)))
    cache = CompressedKVCache(max_blocks, 2, HEADS, MultiHeadLatentAttention(down, up, rope), **options)
    return cache, cache.allocate_sequence(), (down, up, rope)


def tokens(count, width=WIDTH):
    return tuple(torch.randn(2, HEADS, count, width))


def test_every_way_in_and_out_agrees_with_the_formula():
    (cache, seq, (down, up, rope)), (keys, values) = make(), tokens(37)
    cache.append(1, seq, keys[:, :5], values[:, :5])
    cache.append_batched(1, seq, keys[None, :, 5:20], values[None, :, 5:20])
    cache.append_compressed(1, seq, keys[:, 20:] @ down, values[:, 20:] @ down)
    latents = keys @ down, values @ down
    restored = latents[0] @ (up + rope), latents[1] @ up
    torch.testing.assert_close(cache.get_compressed_kv(1, seq), latents)
    torch.testing.assert_close(cache.get_kv(1, seq), restored)
    for blocks, whole in ((cache.iter_compressed_blocks(1, seq), latents), (cache.iter_kv_blocks(1, seq), restored)):
        torch.testing.assert_close(list(blocks), list(zip(*(x.split(16, 1) for x in whole), strict=True)))
    assert (cache.seq_len(0, seq), cache.seq_len(1, seq), cache.num_free_blocks()) == (0, 37, 61)
    assert (cache.latent_dim(), cache.device()) == (RANK, torch.device("cpu"))


def test_an_empty_sequence_reads_as_empty_tensors():
    cache, seq, _ = make(0)
    cache.append(0, seq, *tokens(0))
    assert [x.shape for x in cache.get_kv(0, seq)] == [(HEADS, 0, WIDTH)] * 2
    assert [x.shape for x in cache.get_compressed_kv(0, seq)] == [(HEADS, 0, RANK)] * 2
    assert list(cache.iter_kv_blocks(0, seq)) == []
    assert torch.equal(cache.attend(0, seq, torch.randn(HEADS, 1, WIDTH)), torch.zeros(HEADS, 1, WIDTH))
    assert cache.nbytes == 0


@pytest.mark.parametrize("format", FORMATS)
def test_attention_reads_the_latents_as_they_are(format, backend, monkeypatch):
    down = torch.randn(2, HEADS, WIDTH, RANK) / 4, torch.randn(HEADS, 20, 5) / 4
    up = torch.randn(2, 1, RANK, WIDTH) / 4, torch.randn(2, HEADS, 5, 20)
    cache = CompressedKVCache(9, 2, HEADS, MultiHeadLatentAttention(down, up), format=format, backend=backend)
    seq, keys, values, queries = cache.allocate_sequence(), tokens(75)[0], tokens(75, 20)[0], torch.randn(6, 3, WIDTH)
    cache.append(1, seq, keys, values)
    held = cache.get_kv(1, seq)
    assert relative_error(held[0], keys @ down[0][1] @ up[0][1]) < (1e-6 if format == "exact" else 0.15)
    assert relative_error(held[1], values @ down[1] @ up[1][1]) < (1e-6 if format == "exact" else 0.15)
    torch.testing.assert_close(torch.cat([block[0] for block in cache.iter_kv_blocks(1, seq)], 1), held[0])
    monkeypatch.setattr("kvfold.cache.history.History.decode", None)
    assert relative_error(cache.attend(1, seq, queries), dense_attention(queries, *held)) < (
        3e-2 if format == "int4" else 2e-3
    )
    assert cache.num_free_blocks() == 4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_latents_are_stored_as_given_and_take_their_own_bytes(dtype):
    (cache, seq, _), latents = make(dtype=dtype), [x.to(dtype) for x in tokens(160, RANK)]
    cache.append_compressed(0, seq, *latents)
    assert all(map(torch.equal, cache.get_compressed_kv(0, seq), latents))
    assert 1 <= cache.nbytes / (2 * latents[0].nbytes) < 1.01
    queries = torch.randn(HEADS, 2, WIDTH).to(dtype)
    assert relative_error(cache.attend(0, seq, queries), dense_attention(queries, *cache.get_kv(0, seq))) < 0.02


@pytest.mark.parametrize("clone", [CompressedKVCache.clone, copy.copy, copy.deepcopy])
def test_a_clone_shares_blocks_until_they_are_written(clone):
    cache, seq, _ = make(4)
    cache.append(0, seq, *tokens(40))
    other, before = clone(cache), cache.get_kv(0, seq)
    assert cache.num_free_blocks() == 1
    other.append(0, seq, *tokens(2))
    assert (cache.num_free_blocks(), cache.seq_len(0, seq), other.seq_len(0, seq)) == (0, 40, 42)
    with pytest.raises(OutOfPages, match="0 of 4 blocks"):
        cache.append(0, seq, *tokens(9))
    assert all(map(torch.equal, cache.get_kv(0, seq), before))
    del other
    cache.free_sequence(seq)
    assert cache.num_free_blocks() == 4
    assert cache.allocate_sequence() != seq


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 1), st.integers(0, 50)), max_size=25))
def test_appends_and_clones_follow_a_plain_model(steps):
    first, seq, _ = make(12)
    caches = [(first, [torch.zeros(HEADS, 0, RANK)] * 2)]
    for choice, layer, count in steps:
        cache, held = caches[choice % len(caches)]
        if choice > 7:
            caches.append((cache.clone(), list(held)))
            continue
        new, free = tokens(count, RANK)[0], cache.num_free_blocks()
        try:
            cache.append_compressed(layer, seq, new, -new)
            held[layer] = torch.cat([held[layer], new], 1)
        except OutOfPages:
            assert cache.num_free_blocks() == free <= (count + 15) // 16
    for cache, held in caches:
        for layer, expected in enumerate(held):
            assert all(map(torch.equal, cache.get_compressed_kv(layer, seq), (expected, -expected)))


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        ((torch.ones(8, 4), torch.ones(8, 4)), "up must be"),
        ((torch.ones(8, 4), torch.ones(4, 8), torch.ones(4, 7)), "rope_key must be"),
        ((torch.ones(8), torch.ones(4, 8)), "2 to 4 axes"),
        ((torch.ones(8, 0), torch.ones(0, 8)), "none of them empty"),
        ((None, torch.ones(4, 8)), "NoneType"),
        ((torch.ones(8, 4), torch.ones(4, 8) / 0), "not finite"),
        ((torch.ones(8, 4), torch.ones(4, 8).half()), "one dtype"),
        ((torch.ones(8, 4).long(), torch.ones(4, 8).long()), "float32"),
        ((torch.ones(2, 8, 4), torch.ones(3, 4, 8)), "numbers of heads"),
        ((torch.ones(3, 8, 4), torch.ones(4, 8)), "for 3 heads"),
        ((torch.ones(5, 1, 8, 4), torch.ones(4, 8)), "for 5 layers"),
    ],
)
def test_matrices_are_checked_at_construction(matrices, message):
    with pytest.raises(InvalidInput, match=message):
        CompressedKVCache(4, 2, 2, MultiHeadLatentAttention(*matrices))


def test_bad_calls_change_nothing():
    (cache, seq, _), (keys, values) = make(), tokens(3)
    calls = [
        lambda: cache.append(2, seq, keys, values),
        lambda: cache.append(0, seq + 1, keys, values),
        lambda: cache.append(0, seq, keys[:1], values[:1]),
        lambda: cache.append(0, seq, keys, values[:, :2]),
        lambda: cache.append(0, seq, keys.half(), values.half()),
        lambda: cache.append_batched(0, seq, torch.stack([keys] * 2), torch.stack([values] * 2)),
        lambda: cache.append_compressed(0, seq, keys, values),
        lambda: cache.iter_kv_blocks(0, seq + 1),
        lambda: cache.attend(0, seq, torch.ones(3, 1, WIDTH)),
        lambda: CompressedKVCache(4, 2, 2, None),
    ]
    for call in calls:
        with pytest.raises(kvfold.InvalidInput):
            call()
    assert cache.num_free_blocks() == 64
