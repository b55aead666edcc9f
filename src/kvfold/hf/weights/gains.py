"""Finds a model's key gains from its weights alone, so that every cache of the model has the same ones."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kvfold.checks import has_data
from kvfold.formats import EXACT
from kvfold.formats.gains import Energies, Floats, KeyGains, choose_gains
from kvfold.formats.weights import unpack_rows
from kvfold.hf import internals
from kvfold.hf.model import outer_model, rope_settings
from kvfold.hf.weights.modules import QuantizedLinear

_INPUTS = 256  # a row's size is judged from its first inputs
_NORMS = {"q": ("q_norm", "q_layernorm", "query_layernorm"), "k": ("k_norm", "k_layernorm", "key_layernorm")}
_PARTS = {"q_proj", "k_proj", "qkv_proj", "query_key_value", *_NORMS["q"], *_NORMS["k"]}

_known: WeakKeyDictionary[nn.Module, tuple[object, Floats | None]] = WeakKeyDictionary()


@torch.no_grad()
def key_gains(model: nn.Module, layers: Collection[int]) -> KeyGains | None:
    """None for an ordinary model. A layer whose projections cannot be read gets no gains, which is always valid."""
    found = {}
    for module in outer_model(model).get_decoder().modules():
        if (layer := vars(module).get("layer_idx")) in layers:
            # The norms and RoPE's pairing are the model's own code, which may want other arguments.
            with suppress(TypeError, ValueError, RuntimeError):
                stamp = _stamp(module)
                if module not in _known or _known[module][0] != stamp:
                    _known[module] = stamp, _layer_gains(module)
                if (gains := _known[module][1]) is not None:
                    found[layer] = gains
    return KeyGains(found) if found else None


def _stamp(attention: nn.Module) -> object:
    """Has a value from each row of the weights, since a change through `.data` leaves no other trace."""
    parts = [part for name, part in attention._modules.items() if name in _PARTS and part is not None]
    samples = [x[:, 0] if x.ndim == 2 else x.flatten() for part in parts for x in part.parameters() if _is_plain(x)]
    packed = [part.packed.data_ptr() for part in parts if isinstance(part, QuantizedLinear)]
    return packed, samples and torch.cat(samples).float().cpu().numpy().tobytes()


def _layer_gains(attention: nn.Module) -> Floats | None:
    if (sizes := _channel_sizes(attention)) is None:
        return None
    # RoPE turns each channel into its partner, so the two have to share their gain.
    partners = _rope_partners(attention, sizes[1].shape[3])
    energies = (np.square(x.cpu().numpy(), dtype=np.float64).mean(2) for x in sizes)
    return choose_gains(*(Energies(*(x + x[..., partners]) / 2) for x in energies))


def _channel_sizes(attention: Any) -> tuple[Tensor, Tensor] | None:
    """Of queries and of keys before RoPE: [without and with the bias, KV heads, heads in a group, width]."""
    parts, config = attention._modules, vars(attention).get("config")
    width = vars(attention).get("head_dim") or vars(attention).get("head_size")
    heads = getattr(config, "num_attention_heads", None)
    if type(width) is not int or type(heads) is not int:
        return None
    queries = keys = None
    if "q_proj" in parts:
        queries, keys = _row_sizes(parts["q_proj"]), _row_sizes(parts.get("k_proj"))
        if queries is not None and queries.shape[1] == 2 * heads * width:  # each head's query, and then its gate
            queries = queries.view(2, heads, 2, width)[:, :, 0].flatten(1)
    elif (fused := _row_sizes(parts.get("qkv_proj"))) is not None:
        queries, keys = fused[:, : heads * width], fused[:, heads * width :].chunk(2, 1)[0]
    elif (fused := _row_sizes(parts.get("query_key_value"))) is not None and fused.shape[1] == 3 * heads * width:
        queries, keys, _ = (x.flatten(1) for x in fused.view(2, heads, 3, width).unbind(2))
    if queries is None or keys is None or queries.shape[1] != heads * width:
        return None
    if not (kv_heads := keys.shape[1] // width) or keys.shape[1] % width or heads % kv_heads:
        return None
    queries, keys = (_normalised(parts, _NORMS[side], x) for side, x in (("q", queries), ("k", keys)))
    if queries is None or keys is None:
        return None
    return queries.reshape(2, kv_heads, -1, width), keys.reshape(2, kv_heads, 1, width)


def _row_sizes(linear: Any) -> Tensor | None:
    """[without and with the bias, outputs], for inputs of size 1."""
    linear = getattr(linear, "base_layer", linear)  # under an adapter
    if isinstance(linear, QuantizedLinear) and has_data(packed := linear.packed):
        rows, inputs = torch.arange(linear.out_features, device=packed.device), min(_INPUTS, linear.in_features)
        weight = unpack_rows(packed, linear.layout, rows, inputs)
    elif isinstance(linear, nn.Linear) and _is_plain(linear.weight) and len(linear.weight) == linear.out_features:
        weight = linear.weight[:, :_INPUTS]
    else:
        return None
    sizes = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32) * (linear.in_features / weight.shape[1]) ** 0.5
    return torch.stack([sizes, sizes.hypot(linear.bias.float()) if _is_plain(linear.bias) else sizes])


def _normalised(parts: Any, names: tuple[str, ...], sizes: Tensor) -> Tensor | None:
    """After the norm that goes by one of `names`. Its own code applies it, since some add 1 to their weight."""
    norm = next((parts[name] for name in names if parts.get(name) is not None), None)
    if (weight := getattr(norm, "weight", None)) is None:
        return sizes
    if not _is_plain(weight) or sizes.shape[1] % weight.numel():
        return None
    signs = 1 - 2 * (torch.arange(sizes.shape[1], device=weight.device) % 2)  # or a norm that centres would leave none
    x = (sizes.to(weight.device) * signs).to(weight.dtype).view(2, -1, *weight.shape)
    least, most = type(norm).forward(norm, x).float().abs().flatten(1)  # type: ignore[union-attr]
    return torch.stack([least, most.maximum(least)])


def _rope_partners(attention: Any, width: int) -> NDArray[np.int64]:
    """For each channel, the one that RoPE mixes it with, or itself."""
    partners = np.arange(width)
    if (rotate_half := internals.code_namespace(attention).get(internals.HALF_TURN_FUNCTION)) is not None:
        # A proportional RoPE pairs all channels, and leaves some pairs still.
        ropes = [rope for rope in rope_settings(attention.config) if rope.get("rope_type") != "proportional"]
        share = min((rope.get("partial_rotary_factor") or 1 for rope in ropes), default=1)
        turned = min(int(width * share), width) // 2 * 2
        partners[:turned] = rotate_half(torch.arange(turned, device="cpu")[None, None, None]).abs().flatten().numpy()
    return partners


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.dtype in EXACT and has_data(x)
