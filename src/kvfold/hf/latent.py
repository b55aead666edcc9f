"""Multi-head latent attention over paged latents, with the up-projection absorbed into query and output."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kvfold.backends.base import Job, Softmax
from kvfold.cache.history import History
from kvfold.hf.forward import Handle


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
    expanded = softmax._replace(heads=query.shape[1])
    if past.is_empty:
        # With no history, expanding is the cheaper way.
        keys, values = module.expand_kv(latent, rotary_key)
        output = forward.attend(past, query, keys, values, expanded)
    elif _can_absorb(module.kv_b_proj):
        plain_width = query.shape[3] - rotary_key.shape[3]
        weight = module.kv_b_proj.weight.view(query.shape[1], -1, latent.shape[3])
        absorbed = _per_head(query[..., :plain_width], weight[:, :plain_width])
        absorbed = torch.cat([absorbed, query[..., plain_width:]], -1)
        mixed = forward.attend(past, absorbed, rotary_key, latent, softmax._replace(latent=True))
        output = _per_head(mixed.transpose(1, 2), weight[:, plain_width:].mT).transpose(1, 2)
    else:
        warnings.warn(
            "kv_b_proj is quantised, wrapped or offloaded, so kvfold expands the history at each step, which is "
            "slow. For full speed, merge adapters into it and keep it unquantised and in memory.",
            stacklevel=1,
        )
        output = _attend_expanded(handle, past, query, latent, rotary_key, expanded)
    forward.write(handle.layer, past, rotary_key, latent)
    return output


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
        and "forward" not in vars(projection)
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
