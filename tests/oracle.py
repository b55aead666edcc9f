"""Float64 attention, written out in full. It shares no code with any backend."""

import torch

FORMATS = ["exact", "int8", "int4", "fp8_e4m3", "fp8_e5m2"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def dense_attention(q, k, v, scale=None, window=None, softcap=None, sinks=None):
    """q is [q_heads, L, D]; k and v are [kv_heads, S, D]."""
    q, k, v = q.double(), k.double(), v.double()
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    queries, keys = logits.shape[-2:]
    age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    logits = logits.masked_fill((age < 0) | (age >= (window or keys)), -torch.inf)
    extra = torch.full((len(q),), -torch.inf) if sinks is None else sinks
    logits = torch.cat([logits, extra.double()[:, None, None].expand(-1, queries, 1)], -1)
    return logits.softmax(-1).nan_to_num()[..., :-1] @ v


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-300)).item()


def assert_no_leaks(store, histories):
    """Every reference in the store's pools belongs to one of `histories`."""
    tables = {table._references for history in histories for table in history.tables()}
    for pool in store.pools.values():
        pool.allocator.check_integrity([table.ids for table in tables if table.allocator is pool.allocator])
        assert bool(pool.memory.slabs) == bool(pool.allocator.pages_in_use)
