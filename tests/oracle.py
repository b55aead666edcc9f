"""Float64 attention, written out in full. It shares no code with any backend."""

import numpy as np
import torch

FORMATS = ["exact", "int8", "int4", "fp8_e4m3", "fp8_e5m2"]
ALL_FORMATS = [*FORMATS, "int2"]  # it shares its code with int4, so the large grids leave it out
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def dense_attention(q, k, v, scale=None, window=None, softcap=None, sinks=None, biases=None):
    """q is [q_heads, L, D]; k and v are [kv_heads, S, D]; biases are [S]."""
    q, k, v = q.double(), k.double(), v.double()
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if biases is not None:
        logits = logits + biases.double()
    queries, keys = logits.shape[-2:]
    age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    logits = logits.masked_fill((age < 0) | (age >= (window or keys)), -torch.inf)
    extra = torch.full((len(q),), -torch.inf) if sinks is None else sinks
    logits = torch.cat([logits, extra.double()[:, None, None].expand(-1, queries, 1)], -1)
    return logits.softmax(-1).nan_to_num()[..., :-1] @ v


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-300)).item()


def sequences_of(*caches):
    return [
        x
        for cache in caches
        for x in (cache.state.rows.sequences if hasattr(cache, "state") else cache._sequences.values())
    ]


def histories(cache, row=0):
    """One for each attention layer."""
    return list(cache.state.rows.sequences[row].by_layer().values())


def assert_no_leaks(pools, *caches):
    """Every reference in the pools is one of the caches', and no slab is open without one."""
    tables = {table for x in sequences_of(*caches) for history in x.histories for table in history.tables()}
    pools.release()
    for _, memory, allocator in pools.by_kind.values():
        listed = np.concatenate([np.zeros(0, int), *(x.ids[x.ids >= 0] for x in tables if x.allocator is allocator)])
        assert np.array_equal(np.bincount(listed, minlength=len(allocator._references) - 1), allocator._references[:-1])
        assert allocator._in_use == len(set(listed.tolist()))
        assert {index for index in memory._slabs if memory.opened(index)} == set((listed // memory.slab_pages).tolist())
