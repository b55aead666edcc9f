"""`quantize_weights`."""

import ctypes
import mmap
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kvfold.backends.memory import map_bytes
from kvfold.checks import has_data
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.formats.weights import PANEL, WEIGHT_BITS, pack_weight, packed_shape, scales_of
from kvfold.hf.attaching.overrides import own_forward
from kvfold.hf.attaching.steps import forget_weights
from kvfold.hf.model import is_latent, outer_model, pretrained_modules
from kvfold.hf.weights.modules import QuantizedEmbedding, QuantizedLinear

Model = TypeVar("Model", bound=nn.Module)

_VALUES_AT_ONCE = 1 << 19
_ROUTERS = ("gate", "router", "shared_expert_gate")


def quantize_weights(model: Model, format: str = "int8") -> Model:
    """Rounds the decoder's linear layers to blocks of 32 with a scale, in place, and returns the model.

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
    weights = {id(x.weight): (x.weight.T if isinstance(x, Conv1D) else x.weight, n) for x, n in chosen.items()}
    likes = {id(x.weight): x.weight.new_empty(0, dtype=dtypes.get(x)) for x in chosen}
    if not all(type(x.data) is Tensor and has_data(x) for x, _ in weights.values()) or not weights:
        raise UnsupportedModel("The weights are quantised or offloaded already. Load the plain model, in memory.")
    if any(own_forward(x) or x._forward_hooks or x._forward_pre_hooks for x in chosen):
        raise UnsupportedModel("A linear layer has a hook, which would be lost. Quantise first, and add it afterwards.")

    packed = {key: _packed(weight, n, likes[key].dtype, is_disposable) for key, (weight, n) in weights.items()}
    replacements: dict[nn.Module, nn.Module] = {}
    for module, n in chosen.items():
        weight, _ = weights[id(module.weight)]
        parts = packed[id(module.weight)], n, weight.shape[0], weight.shape[1], likes[id(module.weight)]
        if module is embedding:
            scale = torch.as_tensor(module.embed_scale) if is_scaled else None
            replacements[module] = QuantizedEmbedding(*parts, scale).train(module.training)
        else:
            replacements[module] = QuantizedLinear(*parts, module.bias).train(module.training)
    _swap(outer, replacements)
    floats = sum(x.nbytes for x in outer.get_decoder().parameters() if x.ndim > 1)
    if floats > sum(x.nbytes for x in packed.values()) / 4:
        warnings.warn(
            f"{floats:,} bytes of weights, such as experts', are in no linear layer and stay as they were.",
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


def _packed(weight: Tensor, bits: int, dtype: torch.dtype, is_disposable: bool) -> Tensor:
    shape = packed_shape(weight.shape[0], weight.shape[1], bits)
    packed = map_bytes(shape) if weight.is_cpu else weight.new_empty(shape, dtype=torch.uint8)
    panels = max(_VALUES_AT_ONCE // (PANEL * weight.shape[1]), 1)
    for target, part in zip(packed.split(panels), weight.split(panels * PANEL), strict=True):
        values = part.to(dtype)
        if not (values.isfinite().all() and scales_of(target.copy_(pack_weight(values, bits))).isfinite().all()):
            raise InvalidInput(
                "A weight is not finite, or is too large for a float16 scale. Use the weights as they are."
            )
        if is_disposable and part.is_cpu and part.is_contiguous():
            _discard(part)
    return packed


def _discard(x: Tensor) -> None:
    """Gives its whole pages back, whether they are a mapped file's or the heap's."""
    start = -(-x.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    if (size := (x.data_ptr() + x.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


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
