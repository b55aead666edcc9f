"""The gated delta rule on the CPU, against llama.cpp's kernel and the PyTorch fallbacks in transformers."""

import argparse
import inspect
from collections.abc import Callable
from ctypes import c_int64
from functools import partial
from typing import Any

import llama_cpp_peer
import torch
from common import in_turns, start, table
from torch import Tensor
from torch.nn.functional import normalize

import kvfold


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 1])
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--decay", type=float, default=0.1, help="g is uniform between minus this and 0")
    parser.add_argument("--no-transformers", action="store_true", help="its per-channel prefill takes seconds")


def llama_cpp(*tensors: Tensor) -> Callable[[], None]:
    """Its graph is built, and its result allocated, outside the timed call."""
    *inputs, state = (x if x.ndim == 4 else x[..., None] for x in tensors)
    graph = llama_cpp_peer.Graph(8 * sum(x.numel() for x in tensors) + (16 << 20))
    graph.add("gated_delta_net", *map(graph.tensor, (*inputs, state.mT)), c_int64(1))
    return graph.run


def transformers(*tensors: Tensor) -> Callable[[], Any]:
    """The function that the model would call, without the wrapper that looks for CUDA kernels."""
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    *inputs, state = tensors
    if inputs[3].ndim == 4:
        step, chunked = kimi.recurrent_kimi_delta_attention, kimi.chunk_kimi_delta_attention
    else:
        step, chunked = qwen.torch_recurrent_gated_delta_rule, qwen.torch_chunk_gated_delta_rule
    function = inspect.unwrap(step if inputs[0].shape[1] == 1 else chunked)
    return partial(function, *inputs, initial_state=state, output_final_state=True)


def measure(options: argparse.Namespace, tokens: int, gate: str) -> list[str]:
    shape = 1, tokens, options.heads, options.head_dim
    q, k = normalize(torch.randn(2, *shape), dim=-1)
    g = -options.decay * torch.rand(shape[:3] if gate == "scalar" else shape)
    tensors = q, k, torch.randn(shape), g, torch.rand(shape[:3]), torch.randn(1, *shape[2:], options.head_dim)
    contenders = {"kvfold": partial(kvfold.gated_delta_rule, *tensors, backend="cpu"), "copy": tensors[5].clone}
    if llama_cpp_peer.is_installed():
        contenders["llama.cpp"] = llama_cpp(*tensors)
    times = {}
    if not options.no_transformers:
        if gate == "scalar" or tokens == 1:
            contenders["transformers"] = transformers(*tensors)
        else:  # seconds for each call
            times = in_turns({"transformers": transformers(*tensors)}, rounds=1)
    times |= in_turns(contenders, rounds=7, repeats=max(1, 100 // tokens))
    results = zip(contenders["kvfold"](), kvfold.gated_delta_rule(*tensors, backend="torch"), strict=True)
    error = max(float((x - y).abs().max()) for x, y in results)
    peers = [
        f"{times[name] * 1e3:.3f} ({times[name] / times['kvfold']:.1f}x)" if name in times else "not run"
        for name in ("llama.cpp", "transformers")
    ]
    return [f"{tokens:,}", gate, f"{times['kvfold'] * 1e3:.3f}", *peers, f"{times['copy'] * 1e3:.3f}", f"{error:.0e}"]


def main() -> None:
    options = start(__doc__, arguments)
    rows = [measure(options, tokens, gate) for tokens in options.tokens for gate in ("scalar", "per channel")]
    table(["Tokens", "Gate", "kvfold ms", "llama.cpp ms", "transformers ms", "State copy ms", "Largest error"], rows)


if __name__ == "__main__":
    main()
