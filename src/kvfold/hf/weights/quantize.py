"""`quantize_weights`."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kvfold.backends.matrices import Matrix, discard, from_floats
from kvfold.checks import has_data
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.formats.weights import WEIGHT_BITS
from kvfold.hf.attaching.overrides import own_forward
from kvfold.hf.attaching.steps import forget_weights
from kvfold.hf.model import is_latent, outer_model, pretrained_modules
from kvfold.hf.weights.modules import QuantizedEmbedding, QuantizedExperts, QuantizedLinear

Model = TypeVar("Model", bound=nn.Module)

_ROUTERS = ("gate", "router", "shared_expert_gate")


def quantize_weights(model: Model, format: str = "int8") -> Model:
    """Rounds the decoder's linear layers and experts to blocks of 32 with a scale, in place, and returns the model.

    The output head and the token embeddings get 8 bits in either format. The original weights are freed.
    """
    return replace_weights(model, format, is_disposable=False)


def check_weights(format: Any) -> int:
    if not isinstance(format, str) or format not in WEIGHT_BITS:
        raise InvalidInput(f"Unknown format {format!r} for weights. Use {' or '.join(WEIGHT_BITS)}.")
    return WEIGHT_BITS[format]


@torch.no_grad()
def replace_weights(
    model: Model, format: str, is_disposable: bool, dtypes: Mapping[nn.Module, torch.dtype] = {}
) -> Model:
    """A disposable model is lost if this fails. In return, its weights leave memory as they are read.

    The weight of a module in `dtypes` is treated as if it had been converted to that dtype.
    """
    bits, outer = check_weights(format), outer_model(model)
    _refuse_other_changes(outer)
    embedding, head = outer.get_input_embeddings(), outer.get_output_embeddings()
    chosen: dict[Any, int] = dict.fromkeys(_decoder_layers(outer), bits)
    if type(head) is nn.Linear:
        chosen[head] = 8
    is_scaled = type(embedding).__name__.endswith("ScaledWordEmbedding") and hasattr(embedding, "embed_scale")
    if (type(embedding) is nn.Embedding or is_scaled) and embedding.max_norm is None:
        chosen[embedding] = 8
    experts: list[Any] = [module for module in outer.get_decoder().modules() if _has_plain_experts(module)]
    weights = [x.weight for x in chosen] + [x for module in experts for x in module.parameters()]
    if not all(type(x.data) is Tensor and has_data(x) for x in weights) or not weights:
        raise UnsupportedModel("The weights are quantised or offloaded already. Load the plain model, in memory.")
    if any(own_forward(x) or x._forward_hooks or x._forward_pre_hooks for x in (*chosen, *experts)):
        raise UnsupportedModel("A linear layer has a hook, which would be lost. Quantise first, and add it afterwards.")

    replacements: dict[nn.Module, nn.Module] = {}
    matrices: dict[int, Matrix] = {}  # a head may be tied to the embeddings
    for module, n in chosen.items():
        weight, dtype = module.weight, dtypes.get(module, module.weight.dtype)
        if id(weight) not in matrices:
            matrices[id(weight)] = from_floats(weight.T if type(module) is Conv1D else weight, n, dtype, is_disposable)
        if module is embedding:
            scale = torch.as_tensor(module.embed_scale) if is_scaled else None
            replacements[module] = QuantizedEmbedding(matrices[id(weight)], dtype, scale)
        else:
            replacements[module] = QuantizedLinear(matrices[id(weight)]._replace(bias=module.bias), dtype)
    for module in experts:
        dtype = dtypes.get(module, module.down_proj.dtype)
        replacements[module] = _rounded_experts(module, bits, dtype, is_disposable)
    _swap(outer, {old: new.train(old.training) for old, new in replacements.items()})
    floats = sum(x.nbytes for name, x in outer.get_decoder().named_parameters() if x.ndim > 1 and "bias" not in name)
    if floats > sum(x.nbytes for x in outer.buffers()) / 4:
        warnings.warn(
            f"{floats:,} bytes of weights are in no linear layer and stay as they were.",
            stacklevel=4,
        )
    return model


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


def _rounded_experts(module: Any, bits: int, dtype: torch.dtype, is_disposable: bool) -> QuantizedExperts:
    def halves(x: Tensor) -> tuple[Tensor, ...]:
        return x.chunk(2, 1) if module.is_concatenated else (x[:, 0::2], x[:, 1::2])

    inward, down = (x.mT if module.is_transposed else x for x in (module.gate_up_proj, module.down_proj))
    matrices = [from_floats(x, bits, dtype, is_disposable) for x in (*halves(inward), down)]
    if module.has_bias:
        biases = (*halves(module.gate_up_proj_bias), module.down_proj_bias)
        matrices = [x._replace(bias=bias.to(dtype)) for x, bias in zip(matrices, biases, strict=True)]
    if is_disposable:  # transposed rows could not leave one by one
        discard(module.gate_up_proj)
        discard(module.down_proj)
    return QuantizedExperts(matrices[0], matrices[1], matrices[2], dtype, module)


def _swap(model: PreTrainedModel, replacements: dict[nn.Module, nn.Module]) -> None:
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
