"""Decode attention on a CUDA GPU, against the fastest SDPA backend in bfloat16 and a plain read of as many bytes.

Needs only PyTorch (with NumPy) and Triton: run from a clone, kvfold does not have to be built or installed.
"""

import argparse
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

if find_spec("kvfold") is None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from common import table

import kvfold

SDPA_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
CACHE_FLUSH_BYTES = 256 << 20


def milliseconds(run: Callable[[], object], device: torch.device, rounds: int) -> tuple[float, float]:
    """The medians of the device's time and of the host's, for a call that finds nothing in the L2 cache."""
    run()
    if device.type != "cuda":
        began = time.perf_counter()
        run()
        return (1e3 * (time.perf_counter() - began),) * 2
    flush, on_device, on_host = torch.zeros(CACHE_FLUSH_BYTES, dtype=torch.uint8, device=device), [], []
    for _ in range(rounds):
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # This keeps the device busy while the host queues the call, as a model's other layers would.
        for _ in range(32):
            flush.view(torch.float32).sum()
        before.record()
        began = time.perf_counter()
        run()
        on_host.append(1e3 * (time.perf_counter() - began))
        after.record()
        after.synchronize()
        on_device.append(before.elapsed_time(after))
    return statistics.median(on_device), statistics.median(on_host)


def sdpa(backend: SDPBackend, folded: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`folded` passes a group's heads as queries of one head, which some backends run faster."""
    with sdpa_kernel(backend):
        if folded:
            return scaled_dot_product_attention(q.view(*k.shape[:2], -1, q.shape[3]), k, v).reshape(q.shape)
        return scaled_dot_product_attention(q, k, v, enable_gqa=True)


def fastest_sdpa(q: Tensor, k: Tensor, v: Tensor, rounds: int) -> tuple[float, str, Tensor]:
    results = []
    for backend in SDPA_BACKENDS:
        for folded in (False, True):
            run = partial(sdpa, backend, folded, q, k, v)
            try:
                with warnings.catch_warnings(action="ignore"):
                    name = backend.name.lower() + ", folded" * folded
                    results.append((milliseconds(run, q.device, rounds)[0], name, run()))
            except RuntimeError:
                continue  # this backend does not take these shapes on this GPU
    if not results:
        sys.exit("No fused SDPA backend runs these shapes on this device.")
    return min(results, key=lambda result: result[0])


def compare(options: argparse.Namespace, batch: int, tokens: int, device: torch.device) -> list[list[str]]:
    like = {"dtype": torch.bfloat16, "device": device}
    q = torch.randn(batch, options.query_heads, 1, options.head_dim, **like)
    k, v = torch.randn(2, batch, options.kv_heads, tokens, options.head_dim, **like)
    peer, peer_name, expected = fastest_sdpa(q, k, v, options.rounds)
    rows = [[str(batch), f"{tokens:,}", f"SDPA ({peer_name})", f"{peer:.3f}", "", "1.00", "", ""]]
    for format in options.formats:
        kv = kvfold.PagedKVCache(1, options.kv_heads, options.head_dim, format, backend="triton", **like)
        sequences = [kv.allocate_sequence() for _ in range(batch)]
        for seq, keys, values in zip(sequences, k, v, strict=True):
            kv.append(0, seq, keys, values)
        attend = partial(kv.attend, 0, sequences, list(q))
        error = (torch.stack(attend()).float() - expected.float()).norm() / expected.float().norm()
        ours, host = milliseconds(attend, device, options.rounds)
        read, _ = milliseconds(torch.zeros(kv.nbytes // 4, device=device).sum, device, options.rounds)
        figures = f"{ours:.3f}", f"{host:.3f}", f"{peer / ours:.2f}", f"{read / ours:.2f}", f"{error:.4f}"
        rows.append([str(batch), f"{tokens:,}", format, *figures])
    return rows


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, nargs="+", default=[32_768, 131_072])
    parser.add_argument("--formats", nargs="+", default=["exact", "int8", "int4", "fp8_e4m3", "fp8_e5m2"])
    parser.add_argument("--query-heads", type=int, default=32)
    parser.add_argument("--kv-heads", type=int, default=8)
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--device", default="cuda", help="cpu, with TRITON_INTERPRET=1, only shows that this runs")


def open_device(options: argparse.Namespace) -> torch.device:
    torch.manual_seed(0)
    try:
        kvfold.PagedKVCache(1, 1, 1, device=options.device, backend="triton")
    except kvfold.KVFoldError as error:
        sys.exit(str(error))
    device = torch.device(options.device)
    if device.index is not None and device.type == "cuda":
        torch.cuda.set_device(device)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "Triton's interpreter (the times mean nothing)"
    print(f"{name}, torch {torch.__version__}, triton {sys.modules['triton'].__version__}\n")
    return device


def report(options: argparse.Namespace, device: torch.device) -> None:
    rows = []
    for batch in options.batches:
        for tokens in options.tokens:
            try:
                rows += compare(options, batch, tokens, device)
            except (torch.OutOfMemoryError, kvfold.OutOfPages):
                print(f"Batch {batch} at {tokens:,} tokens does not fit in this GPU's memory.", file=sys.stderr)
    table(["Batch", "Tokens", "Cache", "Device ms", "Host ms", "SDPA / this", "Plain read / this", "Error"], rows)


def main() -> None:
    add_options(parser := argparse.ArgumentParser(description=__doc__))
    options = parser.parse_args()
    report(options, open_device(options))


if __name__ == "__main__":
    main()
