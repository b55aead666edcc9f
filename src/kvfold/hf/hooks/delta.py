"""Puts the delta-rule kernel, and the cache's recurrent state, into one model's delta layers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from kvfold.cache.delta_rule import gated_delta_rule
from kvfold.errors import UnsupportedModel
from kvfold.hf.hooks.overrides import Method, override
from kvfold.hf.model.parts import delta_layers


class _StandIn(nn.Module):
    """Takes the place of one of the functions that a layer routes through its own `_kernel_funcs`."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original


class _Rule(_StandIn):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        # Training, packed sequences and a GPU's long passes stay with transformers' choice of kernel.
        if (
            (torch.is_grad_enabled() and (q.requires_grad or g.requires_grad))
            or options.get("cu_seqlens") is not None
            or (v.device.type != "cpu" and v.shape[1] > 1)
            or v.dtype == torch.float64
        ):
            return self.original(q, k, v, g=g, beta=beta, **options)
        normalize = options.get("use_qk_l2norm_in_kernel", False)
        output, state = gated_delta_rule(q, k, v, g, beta, options.get("initial_state"), normalize_qk=normalize)
        return output, state if options.get("output_final_state") else None


class _Convolution(_StandIn):
    def forward(self, conv1d: Any, hidden_states: Tensor, cache: Any, layer_idx: int, **options: Any) -> Any:
        if not hasattr(cache, "_running_pass"):
            return self.original(conv1d, hidden_states, cache, layer_idx, **options)
        taps, tokens = conv1d.weight[:, 0].T.float().contiguous(), hidden_states.shape[2]
        inputs = cache._running_pass().recurrent.with_context(layer_idx, hidden_states.mT, len(taps) - 1).float()
        # A sum of shifted products: PyTorch's depthwise convolution is slow on CPU.
        output = inputs[:, :tokens] * taps[0] if conv1d.bias is None else inputs[:, :tokens] * taps[0] + conv1d.bias
        for shift in range(1, len(taps)):
            output.addcmul_(inputs[:, shift : shift + tokens], taps[shift])
        activation = options.get("activation")
        return (output if activation is None else ACT2FN[activation](output)).to(hidden_states.dtype).mT


_STAND_INS = {
    "chunk_gated_delta_rule": _Rule,
    "fused_recurrent_gated_delta_rule": _Rule,
    "chunk_kda": _Rule,
    "fused_recurrent_kda": _Rule,
    "causal_conv1d_forward": _Convolution,
}


def install(model: nn.Module) -> None:
    for layer in delta_layers(model):
        functions = getattr(layer, "_kernel_funcs", {})
        for name, function in list(functions.items()):
            if stand_in := _STAND_INS.get(getattr(function, "kernel_layer_name", "")):
                functions[name] = stand_in(function)
        if not any(isinstance(function, _Convolution) for function in functions.values()):
            raise UnsupportedModel(
                f"The functions of {type(layer).__name__} cannot be replaced. Install the kernels package, "
                "and leave USE_HUB_KERNELS on."
            )
        override(layer, "forward", _forward_in_pieces)


def uninstall(model: nn.Module) -> None:
    for layer in delta_layers(model):
        functions = getattr(layer, "_kernel_funcs", {})
        functions.update({name: f.original for name, f in functions.items() if isinstance(f, _StandIn)})


def _forward_in_pieces(
    layer: Any, forward: Method, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **options: Any
) -> Any:
    if not hasattr(cache, "_running_pass"):
        return forward(hidden_states, cache=cache, attention_mask=attention_mask, **options)
    running, outputs = cache._running_pass(), []
    for piece in running.begin_recurrent(layer.layer_idx):
        running.recurrent.enter(piece)
        mask = None if attention_mask is None else attention_mask[:, piece]
        outputs.append(forward(hidden_states[:, piece], cache=cache, attention_mask=mask, **options))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
