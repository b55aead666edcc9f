"""`quantize_weights`, and its steps, which the loader takes one module at a time."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kvfold.backends.matrices import Matrix, from_floats
from kvfold.checks import has_data
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.formats.weights import WEIGHT_BITS
from kvfold.hf.attaching.overrides import own_forward
from kvfold.hf.attaching.steps import forget_weights
from kvfold.hf.identity import note_origin
from kvfold.hf.model import is_latent, outer_model, pretrained_modules
from kvfold.hf.weights.modules import QuantizedEmbedding, QuantizedExperts, QuantizedLinear

Model = TypeVar("Model", bound=nn.Module)

_ROUTERS = ("gate", "router", "shared_expert_gate")
_SECOND_TABLE = "embed_tokens_per_layer"  # nearly half of a small Gemma 4


@torch.no_grad()
def quantize_weights(model: Model, format: str = "int8") -> Model:
    """Rounds the decoder's linear layers and experts to blocks of 32 with a scale, in place, and returns the model.

    The output head and the token embeddings get 8 bits in either format. The original weights are freed.
    """
    chosen = chosen_modules(outer := outer_model(model), format)
    _refuse_other_changes(outer)
    weights = {module: [getattr(module, name) for name in matrix_names(module)] for module in chosen}
    if not chosen or not all(type(x.data) is Tensor and has_data(x) for each in weights.values() for x in each):
        raise UnsupportedModel("The weights are quantised or offloaded already. Load the plain model, in memory.")
    if any(own_forward(x) or x._forward_hooks or x._forward_pre_hooks for x in chosen):
        raise UnsupportedModel("A linear layer has a hook, which would be lost. Quantise first, and add it afterwards.")

    made: dict[int, list[Matrix]] = {}  # a head may be tied to the embeddings
    for module, each in weights.items():
        if id(each[0]) not in made:
            made[id(each[0])] = rounded_matrices(module, each, chosen[module])
    paths = {module: path for path, module in outer.named_modules()}
    swap_modules(outer, {x: quantized_module(x, paths[x], made[id(each[0])], each) for x, each in weights.items()})
    floats = sum(x.nbytes for name, x in outer.get_decoder().named_parameters() if x.ndim > 1 and "bias" not in name)
    if floats > sum(x.nbytes for x in outer.buffers()) / 4:
        warnings.warn(f"{floats:,} bytes of weights are in no linear layer and stay as they were.", stacklevel=3)
    return model


def check_weights(format: Any) -> int:
    if not isinstance(format, str) or format not in WEIGHT_BITS:
        raise InvalidInput(f"Unknown format {format!r} for weights. Use {' or '.join(WEIGHT_BITS)}.")
    return WEIGHT_BITS[format]


def chosen_modules(model: PreTrainedModel, format: str) -> dict[nn.Module, int]:
    """Those to quantise, with their bits."""
    experts = filter(_has_plain_experts, model.get_decoder().modules())
    chosen = dict.fromkeys([*_decoder_layers(model), *experts], check_weights(format))
    if type(head := model.get_output_embeddings()) is nn.Linear:
        chosen[head] = 8
    tables: tuple[Any, ...] = model.get_input_embeddings(), getattr(model.get_decoder(), _SECOND_TABLE, None)
    return chosen | dict.fromkeys(filter(_is_plain_embedding, tables), 8)


def _is_plain_embedding(module: Any) -> bool:
    is_scaled = type(module).__name__.endswith("ScaledWordEmbedding") and hasattr(module, "embed_scale")
    return (type(module) is nn.Embedding or is_scaled) and module.max_norm is None


def matrix_names(module: nn.Module) -> tuple[str, ...]:
    return ("weight",) if hasattr(module, "weight") else ("gate_up_proj", "down_proj")


def rounded_matrices(module: Any, weights: Sequence[Tensor], bits: int) -> list[Matrix]:
    """Of `weights`, which are laid out as the module's own, and are taken as having their dtype."""
    dtype = getattr(module, matrix_names(module)[0]).dtype
    if len(weights) == 1:
        return [from_floats(weights[0].T if type(module) is Conv1D else weights[0], bits, dtype)]
    inward, down = (x.mT if module.is_transposed else x for x in weights)
    return [from_floats(x, bits, dtype) for x in (*_halves(module, inward), down)]


def quantized_module(module: Any, path: str, matrices: Sequence[Matrix], floats: Sequence[Tensor]) -> nn.Module:
    """What takes the place of `module`. It has that one's biases and dtype. `floats` are what was rounded, if any."""
    new: nn.Module
    dtype = getattr(module, matrix_names(module)[0]).dtype
    if isinstance(module, nn.Embedding):
        scale = getattr(module, "embed_scale", None)
        new = QuantizedEmbedding(matrices[0], dtype, None if scale is None else torch.as_tensor(scale))
        if floats and path.endswith(_SECOND_TABLE):
            note_origin(new, floats, dtype)
    elif len(matrices) == 1:
        new = QuantizedLinear(matrices[0]._replace(bias=module.bias), dtype)
    else:
        biases = (*_halves(module, module.gate_up_proj_bias), module.down_proj_bias) if module.has_bias else [None] * 3
        gate, up, down = (x._replace(bias=bias) for x, bias in zip(matrices, biases, strict=True))
        new = QuantizedExperts(gate, up, down, dtype, module)
        if floats:
            own = dict(module.named_parameters()) | dict(zip(matrix_names(module), floats, strict=True))
            note_origin(new, own.values(), dtype)
    return new.train(module.training)


def _refuse_other_changes(model: PreTrainedModel) -> None:
    if any(isinstance(module, QuantizedLinear) for module in model.modules()):
        raise InvalidInput("The weights are quantised already. Load the model again for another format.")
    if any(hasattr(type(module), "adapter_layer_names") for module in model.modules()):
        raise UnsupportedModel("The model has adapters. Merge them with merge_and_unload(), and then quantise.")


def _decoder_layers(model: PreTrainedModel) -> Iterator[nn.Module]:
    """A router's choices and MLA's absorbed matrix need their own precision, and are small."""
    for parent in model.get_decoder().modules():
        for name, module in parent.named_children():
            if (
                type(module) in (nn.Linear, Conv1D)
                and name not in _ROUTERS
                and not (is_latent(parent) and name == "kv_b_proj")
            ):
                yield module


def _has_plain_experts(module: Any) -> bool:
    """Whether it is one of transformers' fused experts modules, with a gate that `QuantizedExperts` knows."""
    gate = getattr(getattr(type(module), "_apply_gate", None), "__qualname__", None)
    if gate != ("_default_apply_gate" if hasattr(module, "act_fn") else "GptOssExperts._apply_gate"):
        return False
    names = {name for name, _ in module.named_parameters()} - {"gate_up_proj_bias", "down_proj_bias"}
    return names == {"gate_up_proj", "down_proj"} and not getattr(module, "has_post_expert_norm", False)


def _halves(experts: Any, x: Tensor) -> tuple[Tensor, ...]:
    return x.chunk(2, 1) if experts.is_concatenated else (x[:, 0::2], x[:, 1::2])


def swap_modules(model: PreTrainedModel, replacements: dict[nn.Module, nn.Module]) -> None:
    places = [
        (x._modules, name, old) for x in model.modules() for name, old in x._modules.items() if old in replacements
    ]
    owners = pretrained_modules(model)
    try:
        for owner in owners:
            forget_weights(owner)
            vars(owner)["save_pretrained"] = _refuse_saving
        for children, name, old in places:
            children[name] = replacements[old]
    except BaseException:
        for children, name, old in places:
            children[name] = old
        for owner in owners:
            vars(owner).pop("save_pretrained", None)
        raise


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise InvalidInput(
        "from_pretrained could not read quantised weights. Keep the original, and quantise it on loading."
    )
