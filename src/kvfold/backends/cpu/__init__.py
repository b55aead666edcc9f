"""The `cpu` backend: the C++ kernels of `csrc/`."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from kvfold import _native
from kvfold.backends.base import Asking, AttentionJob, Counts, Ids, LinearKernel, Plan, Softmax, Write
from kvfold.backends.cpu.linear import try_linear
from kvfold.backends.cpu.program import NativeInterpreter
from kvfold.backends.delta_call import DeltaCall
from kvfold.backends.memory import Memory, Slab
from kvfold.errors import BackendUnavailable, InvalidInput
from kvfold.formats import CODECS, Layout


class NativeMemory(Memory):
    """Slabs that are bound to the kernels once, when they open."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, torch.device("cpu"))
        numbers = list(CODECS.values())
        self.pool = _native.Pool(
            numbers.index(layout.keys.codec),
            layout.keys.width,
            numbers.index(layout.values.codec),
            layout.values.width,
            layout.page_tokens,
            self.slab_pages,
            has_biases=layout.biases is not None,
            summarises=bool(layout.summary_parts),
        )

    def _bind(self, index: int, slab: Slab) -> Callable[[Any], object]:
        self.pool.set_slab(index, to_dlpack(slab.data))
        return partial(self.pool.close_slab, index, slab.data.data_ptr())


class NativeBackend:
    name = "cpu"
    runs_ahead = False
    has_sparse = True
    interpreter = NativeInterpreter()

    def new_memory(self, layout: Layout) -> Memory:
        return NativeMemory(layout)

    def append(self, memory: Any, table: Ids, stored: Counts, write: Write) -> int:
        tokens = to_dlpack(write.keys), to_dlpack(write.values)
        options = write.firsts, write.counts, write.fp8_scales, write.centres
        return _native.append(memory.pool, table, stored, *tokens, *options)

    def prepare(self, plan: Plan) -> "NativeStep":
        return NativeStep(plan)

    def attend(self, jobs: Sequence[AttentionJob], softmax: Softmax) -> None:
        _native.attend([_describe(job) for job in jobs], *_options(softmax))

    def weigh(self, job: AttentionJob, softmax: Softmax, by_maximum: bool) -> None:
        value_width = job.spans[0].memory.layout.values.width if job.values is None else job.values.shape[3]
        _native.weigh(_describe(job), value_width, by_maximum, *_options(softmax))

    def cluster(self, memory: Any, summary_memory: Any, pages: Tensor, summaries: Tensor, latent: bool) -> None:
        _native.cluster(memory.pool, summary_memory.pool, to_dlpack(pages), to_dlpack(summaries), latent)

    def uncluster(self, memory: Any, summary_memory: Any, pages: Tensor, summaries: Tensor) -> None:
        _native.uncluster(memory.pool, summary_memory.pool, to_dlpack(pages), to_dlpack(summaries))

    def delta_rule(self, call: DeltaCall, state: Tensor | None) -> tuple[Tensor, Tensor]:
        output = torch.empty_like(call.v, memory_format=torch.contiguous_format)
        final = output.new_empty(call.state_shape, dtype=torch.float32)
        # DLPack cannot describe a lazily negated view.
        initial = None if state is None else to_dlpack(state.resolve_neg().float().contiguous())
        q, k, v, g, beta = [to_dlpack(x.resolve_neg()) for x in call.tensors]
        results = to_dlpack(output), to_dlpack(final)
        _native.delta_rule(q, k, v, g, beta, initial, *results, call.scale, call.modulo, call.normalize)
        return output, final

    def linear_kernel(self, rows: int) -> LinearKernel | None:
        return try_linear if self.interpreter.is_faster(rows, False) else None


class NativeStep:
    def __init__(self, plan: Plan) -> None:
        self.native = _native.Step(plan.counts, plan.rows)

    def run(self, layer: int, keys: Tensor, values: Tensor, append: bool, asking: Asking | None = None) -> None:
        if asking is None:
            self.native.append(layer, to_dlpack(keys), to_dlpack(values))
        else:
            queries, output, counts, softmax = asking
            tensors = to_dlpack(keys), to_dlpack(values), to_dlpack(queries), to_dlpack(output)
            options = softmax.latent, softmax.scale, softmax.softcap, softmax.window, softmax.sinks
            self.native.attend(layer, append, *tensors, counts, *options)

    def clipped(self) -> Sequence[int]:
        return self.native.clipped


def _options(softmax: Softmax) -> tuple[Any, ...]:
    return softmax.heads, softmax.latent, softmax.scale, softmax.softcap, softmax.window, softmax.sinks


def _describe(job: Any) -> tuple[Any, ...]:
    fresh = job.keys is not None
    return (
        to_dlpack(job.queries),
        to_dlpack(job.output),
        job.query_counts,
        job.spans,
        to_dlpack(job.keys) if fresh else None,
        to_dlpack(job.values) if fresh else None,
        job.counts,
    )


def create(device: torch.device) -> NativeBackend:
    if device.type != "cpu":
        raise BackendUnavailable(f"The cpu backend cannot read tensors on {device}. Use backend='auto'.")
    _start()
    return NativeBackend()


@cache
def _start() -> None:
    if build := os.environ.get("KVFOLD_CPU_BUILD"):
        if build not in (supported := _native.supported_builds()):
            raise InvalidInput(f"KVFOLD_CPU_BUILD is {build!r}, but this processor runs {', '.join(supported)}.")
        _native.select_build(build)
    libraries = (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*")
    if not any(_native.use_torch_threads(str(library)) for library in libraries):
        warnings.warn("kvfold cannot find PyTorch's thread pool, and will run on one thread.", stacklevel=2)
