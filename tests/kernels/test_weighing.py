"""The attention that each token receives, against the whole float64 matrix."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import ALL_FORMATS, dense_attention, relative_error

import kvfold
from kvfold.backends.base import AttentionJob, Softmax


@given(
    format=st.sampled_from(ALL_FORMATS),
    tokens=st.integers(1, 200) | st.just(600),
    queries=st.integers(1, 80),
    group=st.integers(1, 5),
    latent=st.booleans(),
    softcap=st.sampled_from([0.0, 3.0]),
    has_sinks=st.booleans(),
    by_maximum=st.booleans(),
)
def test_pooled_weights(backend, format, tokens, queries, group, latent, softcap, has_sinks, by_maximum):
    torch.manual_seed(tokens)
    kv = kvfold.PagedKVCache(1, 2, 12, format, value_dim=20, backend=backend)
    seq = kv.allocate_sequence()
    kv.append(0, seq, torch.randn(2, tokens, 12), torch.randn(2, tokens, 20))
    q, sinks = torch.randn(2 * group, queries, 12 + 20 * latent), torch.randn(2 * group) if has_sinks else None
    weights = torch.zeros(1, 2, 1, tokens)
    softmax = Softmax(2, latent, 0.4, softcap, 0, sinks)
    kv._backend.weigh(AttentionJob(q[None], weights, kv._history(0, seq).spans()), softmax, by_maximum)

    k, v = kv.get_kv(0, seq)
    one_hot = torch.eye(tokens).expand(2, -1, -1)
    matrix = dense_attention(q, torch.cat([v, k], -1) if latent else k, one_hot, 0.4, None, softcap, sinks)
    matrix = matrix.view(2, -1, tokens)
    assert relative_error(weights[0, :, 0], matrix.amax(1) if by_maximum else matrix.sum(1)) < 1e-3
