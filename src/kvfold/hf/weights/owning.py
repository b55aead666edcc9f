"""Copies weights out of the files that they are mapped from, as transformers leaves them.

Whoever overwrites such a file changes the running model, and whoever truncates it ends the process.
"""

from pathlib import Path

import torch
from torch import Tensor, nn


def own_weights(model: nn.Module) -> None:
    spans, copies = _mapped_files(), dict[object, Tensor]()
    for x in (*model.parameters(), *model.buffers()):
        if type(x) not in (Tensor, nn.Parameter) or not x.is_cpu or x.layout != torch.strided or x.is_quantized:
            continue
        if spans is None:  # memory that PyTorch did not allocate cannot be resized
            is_mapped = not x.untyped_storage().resizable() and not x.is_shared()
        else:
            is_mapped = any(x.data_ptr() in span for span in spans)
        if is_mapped:
            with torch.inference_mode(x.is_inference()):
                if (view := (x.data_ptr(), x.dtype, x.shape, x.stride())) not in copies:
                    copies[view] = x.detach().clone()
                x.data = copies[view]


def _mapped_files() -> list[range] | None:
    """None where the system does not list them. Shared memory counts as deleted, and nobody can overwrite it."""
    try:
        rows = [line.split(None, 5) for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return None
    files = (row for row in rows if row[-1].startswith(b"/") and not row[-1].endswith(b" (deleted)"))
    return [range(*(int(address, 16) for address in row[0].split(b"-"))) for row in files]
