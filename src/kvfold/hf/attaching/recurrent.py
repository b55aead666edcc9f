"""Puts the delta-rule kernel, and the cache's recurrent state, into one model's recurrent layers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from kvfold.cache.delta_rule import gated_delta_rule
from kvfold.errors import UnsupportedModel
from kvfold.hf import internals
from kvfold.hf.attaching.overrides import Method, override
from kvfold.hf.attaching.running import PassCache
from kvfold.hf.model import recurrent_layers


class _StandIn(nn.Module):
    """Takes the place of one of the functions that a layer routes through a table of its own."""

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
        is_bare = cache is None and hidden_states.is_cpu and not any(isinstance(x, Tensor) for x in options.values())
        if not (isinstance(cache, PassCache) or (is_bare and hidden_states.dtype != torch.float64)):
            return self.original(conv1d, hidden_states, cache, layer_idx, **options)
        taps, tokens, inputs = conv1d.weight[:, 0].T.float().contiguous(), hidden_states.shape[2], hidden_states.mT
        forward = None if is_bare else cache.running_pass()
        state = forward and forward.piece_state
        earlier = inputs.new_zeros(len(inputs), len(taps) - 1, inputs.shape[2]) if state is None else state.convolution
        inputs = torch.cat([earlier, inputs], 1)
        if forward:
            forward.piece_inputs = inputs
        inputs = inputs.float()
        # A sum of shifted products: PyTorch's depthwise convolution is slow on CPU.
        output = inputs[:, :tokens] * taps[0] if conv1d.bias is None else inputs[:, :tokens] * taps[0] + conv1d.bias
        for shift in range(1, len(taps)):
            output.addcmul_(inputs[:, shift : shift + tokens], taps[shift])
        activation = options.get("activation")
        return (output if activation is None else ACT2FN[activation](output)).to(hidden_states.dtype).mT


_STAND_INS = dict.fromkeys(internals.DELTA_RULES, _Rule) | {internals.DELTA_CONVOLUTION: _Convolution}


def install(model: nn.Module) -> None:
    for layer in recurrent_layers(model):
        functions = internals.routed_functions(layer)
        for name, function in list(functions.items()):
            if stand_in := _STAND_INS.get(internals.routed_name(function)):
                functions[name] = stand_in(function)
        if not any(isinstance(function, _Convolution) for function in functions.values()):
            raise UnsupportedModel(
                f"The functions of {type(layer).__name__} cannot be replaced. Install the kernels package, "
                "and leave USE_HUB_KERNELS on."
            )
        override(layer, "forward", _forward_in_pieces)


def uninstall(model: nn.Module) -> None:
    for layer in recurrent_layers(model):
        functions = internals.routed_functions(layer)
        functions.update({name: f.original for name, f in functions.items() if isinstance(f, _StandIn)})


def _forward_in_pieces(
    layer: Any, stock: Method, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **options: Any
) -> Any:
    """The layer sees only real tokens, and rows with equally many run together."""
    if not isinstance(cache, PassCache):
        return stock(hidden_states, cache=cache, attention_mask=attention_mask, **options)
    forward = cache.running_pass()
    assert forward.step.recurrent is not None
    packing, pieces = forward.packing, forward.step.recurrent.pieces
    tokens = (hidden_states if packing is None else packing.pack(hidden_states)).flatten(0, 1)
    output = torch.empty_like(tokens)
    has_delta_rule = any(forward.step.settings.model.recurrent[layer.layer_idx].matrix)
    for piece in pieces:
        forward.piece, forward.piece_state = piece, piece.state(layer.layer_idx)
        if len(pieces) == 1:
            output = stock(tokens.view(-1, piece.length, tokens.shape[1]), cache=cache, **options).flatten(0, 1)
        else:
            places = torch.tensor(piece.firsts)[:, None] + torch.arange(piece.length)
            output[places] = stock(tokens[places], cache=cache, **options).to(output.dtype)
        if not has_delta_rule:  # such a layer tells the cache nothing
            no_matrix = tokens.new_empty(len(piece.firsts), 0, 0, 0, dtype=torch.float32)
            piece.record(layer.layer_idx, forward.piece_inputs, [no_matrix] * len(piece.results))
    forward.piece = forward.piece_state = forward.piece_inputs = None
    return output.view_as(hidden_states) if packing is None else packing.unpack(output[None])
