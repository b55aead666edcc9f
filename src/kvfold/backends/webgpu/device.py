"""The process's one WebGPU device, with its buffers and cached pipelines. Only this module imports wgpu."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kvfold.errors import BackendUnavailable, OutOfPages

# wgpu's GPUBuffer and GPUComputePipeline.
Buffer = Any
Pipeline = Any


class Device:
    """Work is queued in order, and `download` waits for it. A buffer is freed with its last reference."""

    def __init__(self, wgpu: ModuleType, adapter: Any) -> None:
        self._wgpu = wgpu
        self._pipelines: dict[tuple[str, str], Pipeline] = {}
        self.raw = adapter.request_device_sync(required_limits=adapter.limits)
        self.name: str = adapter.info["device"]
        self.is_software: bool = adapter.info["adapter_type"] == "CPU"
        limits = self.raw.limits
        self.max_binding_bytes: int = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        self.max_workgroups: int = limits["max-compute-workgroups-per-dimension"]

    def pipeline(self, source: str, entry: str = "main") -> Pipeline:
        """Compiles WGSL on first use."""
        if (source, entry) not in self._pipelines:
            stage = {"module": self.raw.create_shader_module(code=source), "entry_point": entry}
            self._pipelines[source, entry] = self.raw.create_compute_pipeline(layout="auto", compute=stage)
        return self._pipelines[source, entry]

    def zeros(self, nbytes: int, uniform: bool = False) -> Buffer:
        """A storage buffer, or a uniform one. `nbytes` is a positive multiple of 4."""
        usage = self._wgpu.BufferUsage
        kind = usage.UNIFORM if uniform else usage.STORAGE
        try:
            return self.raw.create_buffer(size=nbytes, usage=kind | usage.COPY_SRC | usage.COPY_DST)
        except self._wgpu.GPUError as error:
            raise OutOfPages(f"The WebGPU device {self.name} cannot allocate {nbytes:,} bytes: {error}") from error

    def upload(self, data: Tensor | bytes, uniform: bool = False) -> Buffer:
        """A new buffer that holds `data`."""
        buffer = self.zeros(len(data) if isinstance(data, bytes) else data.nbytes, uniform)
        self.write(buffer, data)
        return buffer

    def write(self, buffer: Buffer, data: Tensor | bytes, offset: int = 0) -> None:
        """A tensor goes in row-major order, in its own dtype."""
        if isinstance(data, bytes):
            self.raw.queue.write_buffer(buffer, offset, data)
        else:
            flat = data.detach().cpu().resolve_neg().contiguous().as_strided((data.numel(),), (1,))
            self.raw.queue.write_buffer(buffer, offset, flat.view(torch.uint8).numpy())

    def download(self, buffer: Buffer, dtype: torch.dtype, offset: int = 0, nbytes: int | None = None) -> Tensor:
        """A flat tensor on the CPU."""
        return torch.frombuffer(bytearray(self.raw.queue.read_buffer(buffer, offset, nbytes)), dtype=dtype)

    def dispatch(self, pipeline: Pipeline, buffers: Sequence[Buffer], workgroups: Sequence[int]) -> None:
        """Queues a shader, with `buffers[n]` at binding n of group 0. The shader has to mention each of them.

        Mesa's software adapter ends a thread's loops in silence after 65,535 iterations in all, and a desktop
        resets a GPU that is busy for seconds. So cut long work into several dispatches.
        """
        entries = [{"binding": n, "resource": {"buffer": buffer}} for n, buffer in enumerate(buffers)]
        bindings = self.raw.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        encoder = self.raw.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, bindings)
        compute.dispatch_workgroups(*workgroups)
        compute.end()
        self.raw.queue.submit([encoder.finish()])


@cache
def open_device() -> Device:
    try:
        wgpu = import_module("wgpu")
    except ImportError as error:
        raise BackendUnavailable(
            f'The webgpu backend needs the wgpu package ({error}). Run `pip install ".[webgpu]"` in a clone of kvfold.'
        ) from error
    # Triton crashes if it loads after the LLVM in Mesa's drivers, and PyTorch imports it whenever it is installed.
    with suppress(ImportError):
        import_module("triton._C.libtriton")
    try:
        return Device(wgpu, wgpu.gpu.request_adapter_sync(power_preference="high-performance"))
    except (RuntimeError, OSError, wgpu.GPUError) as error:
        raise BackendUnavailable(
            "WebGPU found no adapter that it can use. Install a Vulkan, Metal or DirectX 12 driver (Debian's "
            f"mesa-vulkan-drivers has a software one), or use backend='auto'. wgpu says: {error}"
        ) from error
