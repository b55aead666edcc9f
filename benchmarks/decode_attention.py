"""One query over a long history, against PyTorch's and llama.cpp's kernels and a plain read of the bytes."""

import argparse
from collections.abc import Callable
from typing import Any

import llama_cpp_peer
import torch
from common import in_turns, start, table
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kvfold

FORMATS = ["int4", "int4,int2", "int8", "fp8_e4m3", "fp8_e5m2", "exact"]


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--kv-heads", type=int, default=8)
    parser.add_argument("--group", type=int, default=4, help="query heads for each KV head")
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--layers", type=int, default=8, help="cycled through, to defeat the processor's cache")


def peers(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layers: int) -> dict[str, Callable[[], Any]]:
    contenders = {}
    for dtype in (torch.bfloat16, torch.float32):
        copies = [(k[None].to(dtype, copy=True), v[None].to(dtype, copy=True)) for _ in range(layers)]
        folded = q.to(dtype).view(1, len(k), -1, q.shape[-1])
        name = f"PyTorch SDPA {str(dtype).removeprefix('torch.')}"
        contenders[name] = lambda copies=copies, folded=folded: [sdpa(folded, *pair) for pair in copies]
    if llama_cpp_peer.is_installed():
        for kind in ("f16", "q8_0", "q4_0"):
            contenders[f"llama.cpp {kind}"] = llama_cpp_peer.attention(q, k, v, kind, layers)
    else:
        print("llama-cpp-python is not installed, so its kernels are left out.\n")
    return contenders


def error(kv: kvfold.PagedKVCache, seq: int, q: torch.Tensor) -> float:
    """Against float64 attention on the decoded pages."""
    k, v = (x.double() for x in kv.get_kv(0, seq, dtype=torch.float32))
    expected = (q.double().view(len(k), -1, q.shape[-1]) @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
    return float((kv.attend(0, seq, q).view_as(expected) - expected).norm() / expected.norm())


def main() -> None:
    options = start(__doc__, arguments)
    layers = range(options.layers)
    k, v = torch.randn(2, options.kv_heads, options.tokens, options.head_dim).bfloat16()
    q = torch.randn(options.kv_heads * options.group, 1, options.head_dim).bfloat16()
    contenders = {} if options.no_peers else peers(q, k, v, options.layers)
    peer_names, errors = list(contenders), {}
    for format in FORMATS:
        pair = format.split(",")[0], format.split(",")[-1]
        kv = kvfold.PagedKVCache(options.layers, options.kv_heads, options.head_dim, pair, dtype=torch.bfloat16)
        seq = kv.allocate_sequence()
        for layer in layers:
            kv.append(layer, seq, k, v)
        errors[format] = error(kv, seq, q), error(kv, seq, 8 * q)
        contenders[format] = lambda kv=kv, seq=seq: [kv.attend(layer, seq, q) for layer in layers]
        contenders[f"read {format}"] = torch.ones(kv.nbytes // 4).sum

    times = {name: seconds / options.layers for name, seconds in in_turns(contenders, rounds=9).items()}
    fastest = min((times[name] for name in peer_names), default=0.0)
    rows = [[name, f"{times[name] * 1e3:.2f}", f"{fastest / times[name]:.1f}", "", ""] for name in peer_names]
    for format in FORMATS:
        seconds, (flat, peaked) = times[format], errors[format]
        share = f"{times[f'read {format}'] / seconds:.0%}"
        rows.append(
            [
                f"kvfold {format}",
                f"{seconds * 1e3:.2f}",
                f"{fastest / seconds:.1f}" if peer_names else "",
                share,
                f"{flat:.0e}, {peaked:.0e}",
            ]
        )
    table(["Kernel", "ms", "Times the fastest peer", "Speed of a plain read", "Error: flat, peaked"], rows)


if __name__ == "__main__":
    main()
