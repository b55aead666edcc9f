"""The kernels have no gradient. Asking for one has to fail, not come back incomplete."""

from typing import Any

import torch
from torch import Tensor

from kvfold.errors import InvalidInput


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise InvalidInput("kvfold's kernels are for inference and have no gradient. Train without them.")


def refuse_gradient(output: Tensor, *inputs: Tensor) -> Tensor:
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        output = _NoGradient.apply(output, *inputs)  # type: ignore[no-untyped-call]
    return output
