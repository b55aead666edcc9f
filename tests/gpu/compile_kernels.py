"""Compiles the Triton kernels for a GPU that need not be present, and prints a line of JSON for each.

The backend is called as usual, so each kernel gets the arguments and the options of a real launch.
Usage: python tests/gpu/compile_kernels.py 90 [--all], without TRITON_INTERPRET.
"""

import json
import re
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvfold.backends.base import Job, Softmax, Span, Write
from kvfold.backends.delta_call import DeltaCall
from kvfold.backends.triton import TritonBackend, launch
from kvfold.backends.triton import delta as triton_kernel
from kvfold.formats import CODECS, Layout


class AbsentGPU:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, grid, arguments, options):
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    instructions = set(re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z][\w.:]+)", compiled.asm["ptx"], re.MULTILINE))
    report = {"kernel": compiled.name, "cubin": len(compiled.asm["cubin"]), "shared": compiled.metadata.shared}
    print(json.dumps({**report, "instructions": sorted(instructions)}), flush=True)
    return compiled


def run(keys, values, widths, dtype=torch.bfloat16, queries=1, options=False, page_tokens=64, append=True):
    """`options` turns on all that is optional: latents, pruning, a cap, sinks, fresh tokens, centres and scales."""
    backend = TritonBackend(torch.device("cpu"))
    memory = backend.new_memory(Layout.of(CODECS[keys], widths[0], CODECS[values], widths[1], page_tokens))
    memory.held = memory.slab(0)
    table, stored = np.array([[0], [1]], np.int32), np.zeros(2, np.int64)
    write = Write(*(torch.zeros(1, 2, 16, width, dtype=dtype) for width in widths))
    job = Job(
        torch.zeros(1, 8, queries, widths[0] + options * widths[1], dtype=dtype),
        torch.zeros(1, 8, queries, widths[1], dtype=dtype),
        [Span(memory, table, None, stored + 16, np.zeros((2, widths[0]), np.int32) if options else None)],
    )
    if options:
        write = write._replace(fp8_scales=np.ones((2, 2), np.float32), centres=np.ones((2, widths[0]), np.float32))
        job = job._replace(keys=write.keys, values=write.values)
    if append:
        backend.append(memory, table, stored, write)
    backend.attend([job], Softmax(2, options, 0.1, 30.0 * options, 0, torch.zeros(8) if options else None))


def main():
    triton.runtime.driver.set_active(AbsentGPU(int(sys.argv[1])))
    launch.start = compile_only
    run("int4", "int8", (128, 128))
    run("fp8_e4m3", "fp8_e5m2", (16, 32), queries=16, options=True)
    run("float32", "scaled_float16", (19, 16), torch.float32, page_tokens=16)
    x = torch.zeros(1, 1, 2, 128, dtype=torch.bfloat16)
    triton_kernel.run(DeltaCall(x, x, x, x[..., 0], x[..., 0], 1.0, False, True), torch.zeros(1, 2, 128, 128))
    triton_kernel.run(DeltaCall(x, x, x, x, x[..., 0], 1.0, True, False), None)
    if "--all" in sys.argv:
        for name, codec in CODECS.items():
            dtype = codec.dtype if codec.is_exact else torch.bfloat16
            run(name, name, (128, 128), dtype)
            run(name, name, (128, 128), dtype, queries=64, append=False)
            run(name, name, (64, 512), dtype, options=True)
            run(name, name, (19, 80), codec.dtype if codec.is_exact else torch.float32, queries=64, page_tokens=16)
        run("int8", "int4", (576, 576))
        run("float32", "float32", (576, 576), torch.float32, queries=64)


if __name__ == "__main__":
    main()
