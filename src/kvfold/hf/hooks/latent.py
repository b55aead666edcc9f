"""Multi-head latent attention over paged latents, with the up-projection absorbed into query and output."""

import warnings
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from kvfold.backends.base import Job, Softmax
from kvfold.cache.compression import Observation
from kvfold.cache.history import History
from kvfold.errors import InvalidInput
from kvfold.hf.passes.forward import Handle
from kvfold.hf.passes.linear import has_own_forward

_CANNOT_ABSORB = "The model's kv_b_proj is quantised, wrapped or offloaded"
_WAY_OUT = "merge adapters into it and keep it unquantised and in memory."
_FEW_TOKENS = 16

_warned: WeakValueDictionary[int, Any] = WeakValueDictionary()


def expand_kv(module: Any, original: Any, latent: Any, rotary_key: Any) -> Any:
    """Stands in for the module's own method, which would expand the whole history at every step."""
    if isinstance(latent, Handle):
        latent.projection = module
        return latent, latent
    return original(latent, rotary_key)


def attend_latent(handle: Handle, query: Tensor, latent: Tensor, rotary_key: Tensor, softmax: Softmax) -> Tensor:
    """Pages hold the rotary key as their key and the latent as their value, which also extends the key."""
    forward, module = handle.forward, handle.projection
    past = forward.past(handle.layer, rotary_key, latent)
    expanded, in_latents = softmax._replace(heads=query.shape[1]), softmax._replace(latent=True)
    can_absorb, is_observed = _can_absorb(module.kv_b_proj), forward.settings.compresses(handle.layer)
    if is_observed and not can_absorb:
        raise InvalidInput(f"{_CANNOT_ABSORB}, so its latents cannot be scored. Leave out evict=, or {_WAY_OUT}")
    plain_width, absorbed = query.shape[3] - rotary_key.shape[3], query
    if can_absorb:
        weight = module.kv_b_proj.weight.view(query.shape[1], -1, latent.shape[3])
        if is_observed or not past.is_empty:
            absorbed = _into_latents(query[..., :plain_width], weight)
            absorbed = torch.cat([absorbed, query[..., plain_width:]], -1)

    if past.is_empty:
        # With no history, expanding is the cheaper way.
        keys, values = module.expand_kv(latent, rotary_key)
        output = forward.attend(past, query, keys, values, expanded)
    elif can_absorb:
        mixed = forward.attend(past, absorbed, rotary_key, latent, in_latents)
        output = _out_of_latents(mixed.transpose(1, 2), weight, plain_width).transpose(1, 2)
    else:
        _warn_once(getattr(module, "config", module))
        output = _attend_expanded(handle, past, query, latent, rotary_key, expanded)
    forward.write(handle.layer, past, rotary_key, latent, Observation(absorbed, in_latents) if is_observed else None)
    return output


def _warn_once(config: Any) -> None:
    """For each model. Python forgets what it has shown whenever any code changes the warning filters."""
    if id(config) not in _warned:
        warnings.warn(f"{_CANNOT_ABSORB}, so each step expands the history. For full speed, {_WAY_OUT}", stacklevel=1)
        _warned[id(config)] = config


def _into_latents(queries: Tensor, weight: Tensor) -> Tensor:
    """`weight` is [heads, key and then value channels, latent]."""
    if _prefers_whole(queries):
        return _per_head(nn.functional.pad(queries, (0, weight.shape[1] - queries.shape[3])), weight)
    return _per_head(queries, weight[:, : queries.shape[3]])


def _out_of_latents(mixed: Tensor, weight: Tensor, key_width: int) -> Tensor:
    if _prefers_whole(mixed):
        return _per_head(mixed, weight.mT)[..., key_width:]
    return _per_head(mixed, weight[:, key_width:].mT)


def _prefers_whole(x: Tensor) -> bool:
    """On a CPU, a 16-bit product first copies a sliced weight. For few tokens that costs more than the other half."""
    return x.is_cpu and x.itemsize == 2 and len(x) * x.shape[2] <= _FEW_TOKENS


def _per_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[rows, heads, tokens, a] times [heads, a, b], without repeating the matrices for each row."""
    rows, heads, tokens, _ = x.shape
    return torch.bmm(x.transpose(0, 1).flatten(1, 2), matrices).view(heads, rows, tokens, -1).transpose(0, 1)


def _can_absorb(projection: Any) -> bool:
    """Whether calling the module is exactly a product with its `weight`."""
    return (
        type(projection) is nn.Linear
        and type(projection.weight) is nn.Parameter
        and projection.weight.is_floating_point()
        and not projection.weight.is_meta
        and projection.bias is None
        and not has_own_forward(projection)
        and not (projection._forward_hooks or projection._forward_pre_hooks)
    )


def _attend_expanded(
    handle: Handle, past: History, query: Tensor, latent: Tensor, rotary_key: Tensor, softmax: Softmax
) -> Tensor:
    real, module = handle.forward.real, handle.projection
    result = query.new_zeros(len(query), query.shape[2], query.shape[1], module.v_head_dim)
    for row in range(len(query)):
        columns = torch.from_numpy(np.arange(latent.shape[2]) if real is None else np.flatnonzero(real[row]))
        if len(columns):
            old_keys, old_latents = past.read(row)
            keys, values = module.expand_kv(
                torch.cat([old_latents.to(latent), latent[row][:, columns]], 1)[None],
                torch.cat([old_keys.to(rotary_key), rotary_key[row][:, columns]], 1)[None],
            )
            queries = query[row : row + 1, :, columns]
            output = queries.new_empty(*queries.shape[:3], values.shape[3])
            past.spec.body.backend.attend([Job(queries, output, [], None, keys, values)], softmax)
            result[row, columns] = output[0].transpose(0, 1)
    return result
