"""Attention over pages has no gradient. Asking for one has to fail, not come back incomplete."""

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
        raise InvalidInput("kvfold's attention is for inference and has no gradient. Train without a kvfold cache.")


def refuse_gradient(output: Tensor, *inputs: Tensor) -> Tensor:
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        output = _NoGradient.apply(output, *inputs)  # type: ignore[no-untyped-call]
    return output
