"""The `cpu` backend: the C++ kernel of `csrc/delta/`."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from kvfold import _native
from kvfold.backends import load_backend
from kvfold.delta.call import Call


def prepare(device: torch.device) -> None:
    load_backend("cpu", device)  # chooses the build and finds PyTorch's threads


def run(call: Call, state: Tensor | None) -> tuple[Tensor, Tensor]:
    output = torch.empty_like(call.v, memory_format=torch.contiguous_format)
    final = output.new_empty(call.state_shape, dtype=torch.float32)
    # DLPack cannot describe a lazily negated view.
    initial = None if state is None else to_dlpack(state.resolve_neg().float().contiguous())
    q, k, v, g, beta = [to_dlpack(x.resolve_neg()) for x in call[:5]]
    _native.delta_rule(q, k, v, g, beta, initial, to_dlpack(output), to_dlpack(final), *call[5:])
    return output, final
