"""Recognises the decoder layers, and the parts of layers, that a backend can run as blocks.

A module is recognised by what its code refers to, never by its name. A probe cannot stand in for that: it would pass a
clip that only large values reach, or a scale that only late positions get.
"""

import inspect
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvfold.backends.blocks import Attention, Block, Norm
from kvfold.backends.matrices import Matrix
from kvfold.checks import has_data
from kvfold.hf import internals
from kvfold.hf.attaching.overrides import STOCK_LINEAR, own_forward
from kvfold.hf.weights.modules import QuantizedLinear

# The attributes that a block's numbers come from.
NUMBERS = ["variance_epsilon", "eps", "residual_multiplier", "scaling", "attn_logit_softcapping", "head_dim"]
NUMBERS += ["layer_idx", "is_causal", "bits", "approximate", "act", "attention_dropout", "p"]

_STOCK_QUANTIZED = QuantizedLinear.forward


class Unrecognised(Exception):
    """Says why a module has to run on its own code."""


def kind_of(module: nn.Module) -> str | None:
    """A key of `internals.BLOCK_NAMES`, from its class alone."""
    kind = _kind_of_code(type(module).forward)
    if kind == "layer":
        parts = (module._modules.get(name) for name in ("self_attn", "mlp"))
        return kind if [x and kind_of(x) for x in parts] == ["attention", "mlp"] else None
    return kind


def passes_layers_on(decoder: nn.Module) -> bool:
    """Whether each layer's output is the next one's input, untouched."""
    names = _names_in(type(decoder).forward)
    return names is not None and names <= internals.DECODER_NAMES and own_forward(decoder) is None


def is_plain_decoder(decoder: nn.Module) -> bool:
    """Whether its code is nothing but its embedding, RoPE's tables, its layers and its norm."""
    names = _names_in(type(decoder).forward) or set()
    return {"embed_tokens", "rotary_emb", "norm"} <= names <= internals.DECODER_NAMES - internals.SPECIAL_DECODER_NAMES


def recognisable(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or else the largest recognisable parts of it."""
    if kind_of(module):
        yield module
    else:
        for child in module.children():
            yield from recognisable(child)


def blocks_of(module: nn.Module) -> list[Block]:
    """Attention's scale, cap and window are left for a probe to find."""
    for name, part in module.named_modules():
        name = f"its {name}" if name else "it"
        if any(
            not internals.is_capturing_hook(x)
            for x in (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
        ):
            raise Unrecognised(f"{name} has a hook")
        if own_forward(part) is not None or part._compiled_call_impl is not None:
            raise Unrecognised(f"{name} has a method of its own")
        if part.training and (getattr(part, "attention_dropout", 0) or getattr(part, "p", 0)):
            raise Unrecognised(f"{name} applies dropout")
        if any("forward" in vars(function) for function in internals.routed_functions(part).values()):
            raise Unrecognised(f"{name} has kernels of its own")
    kind = kind_of(module)
    layer: Any = module
    if kind != "layer":
        return [_attention(module) if kind == "attention" else _mlp(module) if kind == "mlp" else _norm_alone(module)]
    if any(type(x) is not nn.Dropout for name, x in module.named_children() if "dropout" in name):
        raise Unrecognised("its dropout is replaced")
    share = float(getattr(module, "residual_multiplier", 1.0))
    if not share:
        raise Unrecognised("it adds nothing to its input")
    attention = _attention(layer.self_attn)._replace(before=_norm(layer.input_layernorm), residual=share)
    mlp, between = _mlp(layer.mlp)._replace(residual=share), _norm(layer.post_attention_layernorm)
    if "pre_feedforward_layernorm" not in module._modules:
        return [attention, mlp._replace(before=between)]
    before, after = _norm(layer.pre_feedforward_layernorm), _norm(layer.post_feedforward_layernorm)
    return [attention._replace(after=between), mlp._replace(before=before, after=after)]


def _attention(module: Any) -> Block:
    names = ["qkv_proj"] if "qkv_proj" in module._modules else ["q_proj", "k_proj", "v_proj"]
    inward, outward = tuple(_matrix(module, name) for name in names), _matrix(module, "o_proj")
    if not _is_stock(internals.rope_function(module)):
        raise Unrecognised("its RoPE is replaced")
    heads = outward.inputs // module.head_dim
    kv_heads = (sum(matrix.outputs for matrix in inward) // module.head_dim - heads) // 2
    norms = (_norm(getattr(module, name)) if name in module._modules else None for name in ("q_norm", "k_norm"))
    attention = Attention(module.layer_idx, heads, kv_heads, module.head_dim, next(norms), next(norms))
    return Block(outward.outputs, None, inward, outward, attention)


def _mlp(module: Any) -> Block:
    is_joined = "gate_up_proj" in module._modules
    inward = tuple(_matrix(module, name) for name in (["gate_up_proj"] if is_joined else ["gate_proj", "up_proj"]))
    activation, outward = module.activation_fn if is_joined else module.act_fn, _matrix(module, "down_proj")
    grid = torch.cat(
        [torch.linspace(-12, 12, 97, dtype=torch.float32, device="cpu"), torch.tensor([-1e4, 1e4], device="cpu")]
    )
    for is_gelu, expected in enumerate((functional.silu(grid), functional.gelu(grid, approximate="tanh"))):
        if _is_stock(type(activation).forward) and torch.allclose(activation(grid.clone()), expected, atol=1e-6):
            return Block(outward.outputs, None, inward, outward, is_gelu=bool(is_gelu))
    raise Unrecognised("its activation is neither SiLU nor GELU in the tanh form")


def _norm_alone(module: Any) -> Block:
    norm = _norm(module)
    return Block(len(norm.weight), norm)


def _norm(module: Any) -> Norm:
    if kind_of(module) != "norm":
        raise Unrecognised(f"it has a {type(module).__name__} for a norm")
    weight = _tensor(module._parameters.get("weight"))
    epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    ones = torch.ones_like(weight)
    gains = type(module).forward(module, 1024 * ones).float()
    return Norm(weight, float(epsilon), float((gains - weight.float()).median().round().clamp(0, 1)))


def _matrix(owner: nn.Module, name: str) -> Matrix:
    module = owner._modules.get(name)
    if type(module) is QuantizedLinear and QuantizedLinear.forward is _STOCK_QUANTIZED:
        matrix = module.matrix()
    elif type(module) is nn.Linear and nn.Linear.forward is STOCK_LINEAR:
        weight = _tensor(module._parameters.get("weight"))
        matrix = Matrix(weight, module.bias, 0, weight.shape[0], weight.shape[-1])
    else:
        raise Unrecognised(f"its {name} is no plain linear layer ({type(module).__module__}.{type(module).__name__})")
    return matrix._replace(weight=_tensor(matrix.weight), bias=None if matrix.bias is None else _tensor(matrix.bias))


def _tensor(x: Any) -> Tensor:
    if type(x) not in (Tensor, nn.Parameter) or not (has_data(x) and x.is_cpu and x.is_contiguous()) or x.is_neg():
        raise Unrecognised("a weight is not a plain, contiguous tensor on the CPU")
    return x  # type: ignore[no-any-return]


@cache
def _kind_of_code(forward: Any) -> str | None:
    names = _names_in(forward) or set()
    return next((kind for kind, (needed, allowed) in internals.BLOCK_NAMES.items() if needed <= names <= allowed), None)


@cache
def _names_in(function: Any) -> set[str] | None:
    return set(inspect.unwrap(function).__code__.co_names) if _is_stock(function) else None


def _is_stock(function: Any) -> bool:
    """Whether it and all that it wraps are the libraries' own code."""
    if isinstance(function, nn.Module):
        return "forward" not in vars(function) and _is_stock(type(function).forward)
    code, inner = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    return code is not None and code.co_filename.startswith(_library_folders()) and (inner is None or _is_stock(inner))


@cache
def _library_folders() -> tuple[str, ...]:
    specs = map(find_spec, ("torch", "transformers", "kernels"))
    return tuple(f"{folder}/" for spec in specs if spec for folder in spec.submodule_search_locations or ())
