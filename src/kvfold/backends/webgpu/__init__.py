"""The `webgpu` backend: tensors stay on the CPU, and pages live on any adapter that wgpu can drive."""

from collections.abc import Sequence
from typing import Any

import torch

from kvfold.backends.base import AttentionJob, Counts, Ids, Softmax, Write
from kvfold.backends.memory import Memory
from kvfold.backends.pytorch import TorchBackend
from kvfold.backends.ranges import batches
from kvfold.backends.webgpu import delta
from kvfold.backends.webgpu.append import append_tokens
from kvfold.backends.webgpu.attend import attend_batch
from kvfold.backends.webgpu.device import open_device
from kvfold.backends.webgpu.memory import WebGPUMemory
from kvfold.errors import BackendUnavailable
from kvfold.formats import Layout


class WebGPUBackend(TorchBackend):
    name = "webgpu"
    has_sparse = False

    def new_memory(self, layout: Layout) -> Memory:
        return WebGPUMemory(layout)

    @torch.no_grad()
    def append(self, memory: Any, table: Ids, stored: Counts, write: Write) -> int:
        return append_tokens(memory, table, stored, write)

    @torch.no_grad()
    def attend(self, jobs: Sequence[AttentionJob], softmax: Softmax) -> None:
        for batch in batches(jobs, softmax):
            attend_batch(batch, softmax)

    delta_rule = staticmethod(delta.run)


def create(device: torch.device) -> WebGPUBackend:
    if device.type != "cpu":
        raise BackendUnavailable(f"The webgpu backend takes tensors on the CPU, not on {device}. Use backend='auto'.")
    open_device()
    return WebGPUBackend(device)
