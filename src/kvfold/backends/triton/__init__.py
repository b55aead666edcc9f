"""The `triton` backend: kernels for NVIDIA GPUs, which Triton's interpreter also runs on CPU tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import AttentionJob, Counts, Ids, Plan, Slots, Softmax, Write
from kvfold.backends.memory import Memory, upload
from kvfold.backends.pytorch import TorchBackend
from kvfold.backends.ranges import Batch, batches, require, written_range
from kvfold.backends.triton import delta
from kvfold.backends.triton.calls import Appending, Askers, Attending
from kvfold.backends.triton.launch import check_device
from kvfold.backends.triton.memory import TritonMemory, make_resident
from kvfold.backends.triton.records import TOTAL, Part, Records, arrays_of, read_records, write_records
from kvfold.backends.triton.step import TritonStep
from kvfold.formats import Layout


class TritonBackend(TorchBackend):
    name = "triton"
    runs_ahead = True
    has_sparse = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # The interpreter runs one program at a time, but should still split tokens as a GPU does.
        self.processors = 1 if device.type == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count

    def new_memory(self, layout: Layout) -> Memory:
        return TritonMemory(layout, self.device)

    def prepare(self, plan: Plan) -> TritonStep:
        return TritonStep(plan, self.device, self.processors)

    def append(self, memory: Memory, table: Ids, stored: Counts, write: Write) -> Any:
        """With fixed FP8 scales the count is a tensor, because reading it would wait for the device."""
        (rows, heads, tokens, _), (firsts, counts) = write.keys.shape, written_range(memory, table, stored, write)
        scales = None if write.fp8_scales is None else np.tile(write.fp8_scales.T, (rows, 1))
        each: Any = firsts, firsts + counts  # for each stream, where a step's slots have one for all
        slots = [Slots(memory, table, stored, each[0], each[1], None, write.centres, scales)]
        make_resident(arrays_of((), slots))
        records = write_records([Part(slice(None), (), slots, np.arange(rows).repeat(heads) * tokens)], 1, len(table))
        plan = upload(np.concatenate([np.zeros(rows, np.int64), records.array.ravel()]), self.device)
        Appending(records, write.keys, write.values)(plan, rows, 0, write.keys, write.values)
        return 0 if scales is None else plan[:rows].sum()

    @torch.no_grad()
    def attend(self, jobs: Sequence[AttentionJob], softmax: Softmax) -> None:
        for batch in batches(jobs, softmax):
            job, outputs = batch.jobs[0], [job.output for job in batch.jobs]
            output = (
                job.output if len(outputs) == 1 else job.output.new_zeros(len(batch.queries), *job.output.shape[1:])
            )
            attending, plan, at, _ = self._attending(batch, output.shape[3], softmax)
            attending.attend(plan, at, plan, batch.queries, job.keys, job.values, output, output.stride(), softmax)
            if len(outputs) > 1:
                torch._foreach_copy_(outputs, output.split(len(job.output)))

    @torch.no_grad()
    def weigh(self, job: AttentionJob, softmax: Softmax, by_maximum: bool) -> None:
        width = job.spans[0].memory.layout.values.width if job.values is None else job.values.shape[3]
        unwritten = job.queries.new_empty(()).expand(*job.queries.shape[:3], width)
        for batch in batches([job._replace(output=unwritten)], softmax):
            attending, plan, at, records = self._attending(batch, 0, softmax)
            rows, heads, _, tokens = job.output.shape
            fits = rows * heads == len(batch.counts) and records.array[..., TOTAL].max() <= tokens
            require(fits, "the output has the wrong shape")
            # Programs add in any order. In float64 that hardly ever shows in a float32.
            weights = plan.new_zeros(rows * heads, tokens, dtype=torch.int32 if by_maximum else torch.float64)
            attending.weigh(plan, at, plan, job.queries, job.keys, job.values, weights, softmax)
            job.output.copy_((weights.view(torch.float32) if by_maximum else weights).view(job.output.shape))

    delta_rule = staticmethod(delta.run)

    def _attending(self, batch: Batch, width: int, softmax: Softmax) -> tuple[Attending, Tensor, int, Records]:
        """Also returns the plan, and the word at which its records start."""
        job, rows, heads = batch.jobs[0], np.arange(len(batch.queries)), softmax.heads
        size, fresh = (
            len(job.queries) * heads,
            None if job.keys is None or job.values is None else (job.keys, job.values),
        )
        make_resident(x for each in batch.jobs for x in arrays_of(each.spans, ()))
        parts = [Part(slice(index * size, (index + 1) * size), each.spans) for index, each in enumerate(batch.jobs)]
        firsts = rows.repeat(heads) * (fresh[0].shape[2] if fresh else 0)
        records = read_records(parts, 1, firsts, batch.stops[-1] if fresh else firsts)
        askers = Askers((rows * batch.queries.shape[2]).tolist(), batch.counts[::heads].tolist())
        plan = upload(np.concatenate([askers.array(), records.array.ravel()]), self.device)
        attending = Attending(records, askers, batch.queries, fresh, width, softmax, self.processors)
        return attending, plan, 2 * len(rows), records


def create(device: torch.device) -> TritonBackend:
    check_device(device)
    return TritonBackend(device)
