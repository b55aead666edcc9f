"""llama.cpp's CPU kernels as callables. Needs `pip install llama-cpp-python==0.3.38`."""

import ctypes
import importlib.util
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8}


class _Arena(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


class Graph:
    """A ggml compute graph in an arena of its own, which lives as long as the process."""

    def __init__(self, arena_bytes: int) -> None:
        spec = importlib.util.find_spec("llama_cpp")
        assert spec is not None
        assert spec.origin is not None
        folder = Path(spec.origin).parent / "lib"
        self._libraries = [
            ctypes.CDLL(str(next(folder.glob(f"libggml-{name}.*"))), ctypes.RTLD_GLOBAL) for name in ("base", "cpu")
        ]
        self.call("cpu_init")
        self._context = self.call("init", _Arena(arena_bytes, None, False))
        self._graph = self.call("new_graph", self._context)

    def call(self, name: str, *arguments: Any) -> c_void_p:
        function = next(getattr(lib, f"ggml_{name}") for lib in self._libraries if hasattr(lib, f"ggml_{name}"))
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def tensor(self, x: torch.Tensor, kind: str = "f32") -> c_void_p:
        """From four axes."""
        x, number = x.float().contiguous(), c_int(GGML_TYPES[kind])
        tensor = self.call("new_tensor_4d", self._context, number, *map(c_int64, reversed(x.shape)))
        extent = map(c_int64, (0, x.shape[:-1].numel(), x.shape[-1]))
        self.call("quantize_chunk", number, c_void_p(x.data_ptr()), self.call("get_data", tensor), *extent, None)
        return tensor

    def add(self, operation: str, *arguments: Any) -> None:
        self.call("build_forward_expand", self._graph, self.call(operation, self._context, *arguments))

    def run(self) -> None:
        self.call("graph_compute_with_ctx", self._context, self._graph, c_int(torch.get_num_threads()))


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kind: str, layers: int) -> Callable[[], None]:
    """Attends over `layers` copies. q is [q_heads, 1, D]; k and v are [kv_heads, T, D]."""
    graph = Graph(layers * 4 * k.numel() + (256 << 20))
    for _ in range(layers):
        inputs = graph.tensor(q[None]), graph.tensor(k[None], kind), graph.tensor(v[None], kind)
        graph.add("flash_attn_ext", *inputs, None, c_float(q.shape[-1] ** -0.5), c_float(0), c_float(0))
    return graph.run
