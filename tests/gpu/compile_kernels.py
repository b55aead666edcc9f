"""Compiles the Triton kernels for a GPU that need not be present, and prints a line of JSON for each.

The backend is called as usual, so each kernel gets the arguments and the options of a real launch.
Usage, without TRITON_INTERPRET: python tests/gpu/compile_kernels.py CAPABILITY:CASE ..., such as 90:decoding 80:all
"""

import json
import re
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvfold.backends.base import Asking, AttentionJob, Plan, RowPlan, Slots, Softmax, Span
from kvfold.backends.delta_call import DeltaCall
from kvfold.backends.triton import TritonBackend, delta, launch
from kvfold.formats import CODECS, Layout


class AbsentGPU:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch

    def get_current_stream(self, device):
        return 0


def instructions_of(ptx):
    return re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z][\w.:]+)", ptx, re.MULTILINE)


def main_loop(ptx):
    """The instructions of the loop with the most products: from a label to the last branch back to it."""
    loops = [ptx[x.end() : ptx.rfind(f"{x[1]};")] for x in re.finditer(r"^(\$L__BB\w+):", ptx, re.MULTILINE)]
    return instructions_of(max(loops, key=lambda loop: (loop.count("mma."), -len(loop)), default=""))


def compile_only(kernel, grid, arguments, options):
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    ptx, loop = compiled.asm["ptx"], main_loop(compiled.asm["ptx"])
    report = {
        "kernel": compiled.name,
        "capability": compiled.metadata.target.arch,
        "shared": compiled.metadata.shared,
        "loop": len(loop),
        "shared_stores": sum(name.startswith(("st.shared", "stmatrix")) for name in loop),
        "instructions": sorted(set(instructions_of(ptx))),
    }
    print(json.dumps(report), flush=True)
    return compiled


def run(codecs, widths, dtype=torch.bfloat16, tokens=1, options=False, side=None, append=True, weigh=False):
    """One layer of a step. `options` turns on latents, pruning, biases, a cap, sinks, fixed centres and scales."""
    backend = TritonBackend(torch.device("cpu"))
    table, stored, spans, slots = np.array([[0], [1]], np.int32), np.zeros(2, np.int64), [], []
    channels = np.zeros((2, widths[0]), np.int32) if options else None
    fixed = (np.ones((2, widths[0]), np.float32), np.ones((2, 2), np.float32)) if options else ()
    for (keys, values), page_tokens in [(codecs, 64), *([((side, side), 16)] if side else [])]:
        layout = Layout.of(CODECS[keys], widths[0], CODECS[values], widths[1], page_tokens)
        memory = backend.new_memory(layout.with_biases() if options else layout)
        memory.held = memory.slab(0)
        spans.append(Span(memory, table, None, stored + 16, channels))
        slots.append(Slots(memory, table, stored, 0, min(tokens, 16), channels, *fixed))
    keys, values = (torch.zeros(1, tokens, 2, width, dtype=dtype).transpose(1, 2) for width in widths)
    queries = torch.zeros(1, tokens, 8, widths[0] + options * widths[1], dtype=dtype).transpose(1, 2)
    softmax = Softmax(2, options, 0.1, 30.0 * options, 0, torch.zeros(8) if options else None)
    if weigh:
        for by_maximum in (False, True):
            backend.weigh(AttentionJob(queries, torch.zeros(1, 2, 1, 128), spans), softmax, by_maximum)
    else:
        asking = Asking(queries, torch.zeros(1, tokens, 8, widths[1], dtype=dtype), None, softmax)
        backend.prepare(Plan([tokens], [RowPlan(0, (0,), spans, slots)])).run(0, keys, values, append, asking)


def decoding(*codecs):
    """As an 8B model's step."""
    run(codecs or ("int4", "int4"), (128, 128), side="bfloat16", append=False)


def prompt():
    run(("int4", "int4"), (128, 128), tokens=64, side="bfloat16")


def float32_prompt():
    """It needs the most shared memory."""
    run(("int8", "int8"), (64, 64), torch.float32, tokens=64, append=False)


def widest():
    run(("int8", "int4"), (64, 512), options=True, side="bfloat16", append=False)
    run(("float32", "float32"), (576, 576), torch.float32, tokens=64, append=False)


def integers():
    run(("int8", "int2"), (16, 16), side="bfloat16")
    x = torch.zeros(1, 1, 2, 128, dtype=torch.bfloat16)
    delta.run(DeltaCall(x, x, x, x[..., 0], x[..., 0], 1.0, False, True), torch.zeros(1, 2, 128, 128))


def floats():
    run(("fp8_e4m3", "scaled_float16"), (19, 16), torch.float32, tokens=16, options=True)
    run(("float32", "fp8_e5m2"), (16, 16), torch.float32, weigh=True)
    x = torch.zeros(1, 1, 2, 128, dtype=torch.bfloat16)
    delta.run(DeltaCall(x, x, x, x, x[..., 0], 1.0, True, False), None)


def everything():
    for name, codec in CODECS.items():
        dtype, side = (codec.dtype, codec.name) if codec.is_exact else (torch.bfloat16, "bfloat16")
        run((name, name), (128, 128), dtype, side=side)
        run((name, name), (128, 128), dtype, tokens=64, side=side, append=False)
        run((name, name), (128, 128), dtype, tokens=64, side=side, weigh=True)
        run((name, name), (64, 512), dtype, options=True)
        run((name, name), (19, 80), codec.dtype if codec.is_exact else torch.float32, tokens=64)
    run(("int8", "int4"), (576, 576))
    widest()


def main():
    launch.start = compile_only
    cases = {case.__name__: case for case in (decoding, prompt, float32_prompt, widest, integers, floats)} | {
        "all": everything
    }
    for argument in sys.argv[1:]:
        capability, case, *options = argument.split(":")
        triton.runtime.driver.set_active(AbsentGPU(int(capability)))
        cases[case](*options)


if __name__ == "__main__":
    main()
