"""The `torch` backend: the reference, in plain PyTorch on any device. Other backends inherit what they lack."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvfold.backends.base import AttentionJob, Counts, Ids, LinearKernel, Plan, PreparedStep, Softmax, Write
from kvfold.backends.memory import Memory
from kvfold.backends.pytorch import delta
from kvfold.backends.pytorch.append import append_tokens
from kvfold.backends.pytorch.attention import attend_in_blocks, weigh_in_blocks
from kvfold.backends.pytorch.step import LayerwiseStep
from kvfold.formats import Layout, clusters


class TorchBackend:
    name = "torch"
    runs_ahead = False
    has_sparse = True
    interpreter = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def new_memory(self, layout: Layout) -> Memory:
        return Memory(layout, self.device)

    @torch.no_grad()
    def append(self, memory: Memory, table: Ids, stored: Counts, write: Write) -> int:
        return append_tokens(memory, table, stored, write)

    @torch.no_grad()
    def attend(self, jobs: Sequence[AttentionJob], softmax: Softmax) -> None:
        with torch.autocast(self.device.type, enabled=False):
            for job in jobs:
                if job.output.numel():
                    attend_in_blocks(job, softmax)

    @torch.no_grad()
    def weigh(self, job: AttentionJob, softmax: Softmax, by_maximum: bool) -> None:
        weigh_in_blocks(job, softmax, by_maximum)

    def cluster(self, memory: Memory, summary_memory: Memory, pages: Tensor, summaries: Tensor, latent: bool) -> None:
        with torch.autocast(self.device.type, enabled=False):
            clusters.cluster(memory.layout, pages, summaries, latent)

    def uncluster(self, memory: Memory, summary_memory: Memory, pages: Tensor, summaries: Tensor) -> None:
        clusters.uncluster(memory.layout, pages, summaries)

    def prepare(self, plan: Plan) -> PreparedStep:
        return LayerwiseStep(self, plan)

    def linear_kernel(self, rows: int) -> LinearKernel | None:
        return None

    delta_rule = staticmethod(delta.run)


def create(device: torch.device) -> TorchBackend:
    return TorchBackend(device)
