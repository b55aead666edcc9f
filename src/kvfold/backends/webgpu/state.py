"""A recurrent state that stays on the WebGPU device between calls."""

from typing import Self

import torch
from torch import Tensor

from kvfold.backends.delta_call import check_floats
from kvfold.backends.webgpu.device import Buffer, open_device
from kvfold.errors import InvalidInput


class WebGPUState:
    """A copy of a [batch, heads, key width, value width] tensor. It never changes, so sharing it is a fork."""

    shape: torch.Size
    _buffers: list[Buffer]

    def __init__(self, state: Tensor) -> None:
        check_floats("state", state, ("batch", "heads", "key width", "value width"), None)
        if 0 in state.shape[1:]:
            raise InvalidInput(f"A state needs at least one head and one channel, not the shape {list(state.shape)}.")
        self.shape = state.shape
        self._buffers = [open_device().upload(state[rows].float()) for rows in row_groups(state.shape)]

    @classmethod
    def _holding(cls, shape: tuple[int, ...], buffers: list[Buffer]) -> Self:
        state = cls.__new__(cls)
        state.shape, state._buffers = torch.Size(shape), buffers
        return state

    @property
    def nbytes(self) -> int:
        return 4 * self.shape.numel()

    def to_tensor(self) -> Tensor:
        """A float32 copy on the CPU."""
        state = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        for rows, buffer in zip(row_groups(self.shape), self._buffers, strict=True):
            state[rows] = open_device().download(buffer, torch.float32).view(-1, *self.shape[1:])
        return state

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"WebGPUState(shape={list(self.shape)})"


def row_groups(shape: tuple[int, ...]) -> list[slice]:
    """Cuts a state's batch into runs of rows that each fit one buffer and one dispatch."""
    device = open_device()
    rows, heads, key_width, value_width = shape
    row_bytes = 4 * heads * key_width * value_width
    if row_bytes > device.max_binding_bytes or heads > device.max_workgroups:
        raise InvalidInput(
            f"One row of the state has {heads:,} heads and {row_bytes:,} bytes, but the WebGPU device allows "
            f"{device.max_workgroups:,} and {device.max_binding_bytes:,}. Pass fewer heads in a call."
        )
    step = min(device.max_binding_bytes // row_bytes, device.max_workgroups)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
