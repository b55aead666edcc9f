"""The `triton` backend: kernels for NVIDIA GPUs, which Triton's interpreter also runs on CPU tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from kvfold.backends.base import Counts, Ids, Job, Softmax, Write
from kvfold.backends.memory import Memory
from kvfold.backends.pytorch import TorchBackend
from kvfold.backends.ranges import batches
from kvfold.backends.triton import delta
from kvfold.backends.triton.calls import append_tokens, attend_batch
from kvfold.backends.triton.launch import check_device
from kvfold.backends.triton.memory import TritonMemory
from kvfold.errors import BackendUnavailable
from kvfold.formats import Layout

_QUERIES_AT_ONCE = 2048


class TritonBackend(TorchBackend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # The interpreter runs one program at a time, but should still split tokens as a GPU does.
        self.processors = 1 if device.type == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count

    def new_memory(self, layout: Layout) -> Memory:
        if layout.biases is not None or 2 in (layout.keys.codec.bits, layout.values.codec.bits):
            raise BackendUnavailable("The triton backend cannot read logit biases or int2. Use backend='torch'.")
        return TritonMemory(layout, self.device)

    def append(self, memory: Any, table: Ids, stored: Counts, write: Write) -> Any:
        """With fixed FP8 scales the count is a tensor, because reading it would wait for the device."""
        return append_tokens(memory, table, stored, write)

    def attend(self, jobs: Sequence[Job], softmax: Softmax) -> None:
        for batch in batches(jobs, softmax):
            for piece in batch.pieces(_QUERIES_AT_ONCE):
                attend_batch(piece, softmax, self.processors)

    delta_rule = staticmethod(delta.run)


def create(device: torch.device) -> TritonBackend:
    check_device(device)
    return TritonBackend(device)
