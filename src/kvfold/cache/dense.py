"""Causal attention on plain tensors."""

import torch
from torch import Tensor

from kvfold.autograd import refuse_gradient
from kvfold.backends import check_backend, load_backend
from kvfold.backends.base import AttentionJob
from kvfold.cache.options import check_window, make_softmax
from kvfold.checks import check_tensor, whole_number
from kvfold.errors import InvalidInput
from kvfold.formats import MAX_WIDTH, codec_for


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attention that is causal from the lower right, with no mask built.

    q is [..., q_heads, L, D], k is [..., kv_heads, S, D] and v is [..., kv_heads, S, Dv]; the result
    is [..., q_heads, L, Dv]. Query i sees key j when j <= i + S - L, and gives zeros if there is none.
    """
    if not isinstance(q, Tensor) or q.ndim < 3:
        raise InvalidInput("q must be a tensor with the shape [..., q_heads, queries, head size].")
    batch = q.shape[:-3]
    check_tensor("q", q, q.shape)
    check_tensor("k", k, [*batch, "kv_heads", "keys", q.shape[-1]], q.dtype, q.device)
    check_tensor("v", v, [*k.shape[:-1], "value size"], q.dtype, q.device)
    codec_for("exact", q.dtype)
    check_backend(backend)
    for x in (k, v):
        whole_number("The head size", x.shape[-1], 1, MAX_WIDTH)
    heads = whole_number("The number of KV heads", k.shape[-3], 1)
    softmax = make_softmax(q, heads, scale, softcap, check_window(window), sinks)

    queries, keys, values = (x.detach().resolve_neg().reshape(batch.numel(), *x.shape[-3:]) for x in (q, k, v))
    output = torch.empty(*queries.shape[:-1], v.shape[-1], dtype=q.dtype, device=q.device)
    if output.numel():
        load_backend(backend, q.device).attend([AttentionJob(queries, output, [], None, keys, values)], softmax)
    return refuse_gradient(output.view(*q.shape[:-1], v.shape[-1]), q, k, v)
