"""A chunk of 512 queries over a history of 8,000 tokens, against SDPA with an explicit mask."""

import torch
from common import in_turns, start, table
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kvfold

HISTORY, CHUNK = 8000, 512


def compare(query_heads: int, kv_heads: int, width: int) -> None:
    k, v = torch.randn(2, kv_heads, HISTORY + CHUNK, width).bfloat16()
    q = torch.randn(query_heads, CHUNK, width).bfloat16()
    mask = torch.ones(CHUNK, HISTORY + CHUNK, dtype=torch.bool).tril(HISTORY)
    additive = torch.zeros(mask.shape, dtype=torch.bfloat16).masked_fill(~mask, -torch.inf)
    folded_mask = additive.repeat(query_heads // kv_heads, 1)
    contenders = {
        "SDPA bfloat16": lambda: sdpa(q[None], k[None], v[None], additive, enable_gqa=True),
        "SDPA bfloat16, heads folded": lambda: sdpa(q.view(1, kv_heads, -1, width), k[None], v[None], folded_mask),
    }
    for format in ("int4", "int8", "fp8_e4m3", "exact"):
        kv = kvfold.PagedKVCache(1, kv_heads, width, format, dtype=torch.bfloat16)
        seq = kv.allocate_sequence()
        kv.append(0, seq, k, v)
        contenders[f"kvfold {format}"] = lambda kv=kv, seq=seq: kv.attend(0, seq, q)
    times = in_turns(contenders, rounds=5)
    peer = min(seconds for name, seconds in times.items() if name.startswith("SDPA"))
    rows = [[name, f"{seconds * 1e3:.0f}", f"{peer / seconds:.1f}"] for name, seconds in times.items()]
    table([f"{query_heads} query heads, {kv_heads} KV heads of {width}", "ms", "Times SDPA"], rows)


if __name__ == "__main__":
    start(__doc__)
    compare(9, 3, 64)
    compare(32, 8, 128)
