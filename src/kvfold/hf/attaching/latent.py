"""Multi-head latent attention over paged latents, with the up-projection absorbed into query and output."""

import warnings
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from kvfold.backends.base import AttentionJob, Softmax, tokens_of
from kvfold.errors import InvalidInput
from kvfold.formats.codecs import saturated
from kvfold.hf.attaching.overrides import own_forward
from kvfold.hf.attaching.running import Handle, running
from kvfold.hf.attaching.traced import TracedCache
from kvfold.runtime.step import Step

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


@torch.no_grad()
def attend_latent(
    step: Step, layer: int, module: Any, query: Tensor, latent: Tensor, rotary_key: Tensor, softmax: Softmax
) -> Tensor:
    """Pages hold the rotary key as their key and the latent as their value, which also extends the key."""
    expanded, in_latents = softmax._replace(heads=query.shape[1]), softmax._replace(latent=True)
    can_absorb, is_observed = _can_absorb(module.kv_b_proj), layer in step.settings.compressed
    if not can_absorb and isinstance(step, TracedCache):
        return _outside_the_graph(layer, module, query, latent, rotary_key, softmax)
    if is_observed and not can_absorb:
        raise InvalidInput(f"{_CANNOT_ABSORB}, so its latents cannot be scored. Leave out evict=, or {_WAY_OUT}")
    plain_width, seen = query.shape[3] - rotary_key.shape[3], None
    if can_absorb and (step.listeners or step.has_history):
        weight = module.kv_b_proj.weight.view(query.shape[1], -1, latent.shape[3])
        absorbed = torch.cat([_into_latents(query[..., :plain_width], weight), query[..., plain_width:]], -1)
        if step.has_history:
            mixed = step.attend(layer, absorbed, rotary_key, latent, in_latents)
            return _out_of_latents(mixed.transpose(1, 2), weight, plain_width).transpose(1, 2)
        seen = absorbed, in_latents
    step.append(layer, rotary_key, latent, seen)
    if not step.has_history:  # then expanding is the cheaper way
        keys, values = module.expand_kv(latent, rotary_key)
        return step.attend_afresh(query, keys, values, expanded)
    _warn_once(getattr(module, "config", module))
    return _attend_expanded(step, layer, module, query, latent, rotary_key, expanded)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(*arguments: Any) -> Tensor:
    assert running.forward is not None
    return attend_latent(running.forward.step, *arguments)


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
    return (
        torch.bmm(x.transpose(0, 1).flatten(1, 2), matrices)
        .view(heads, rows, tokens, matrices.shape[2])
        .transpose(0, 1)
    )


def _can_absorb(projection: Any) -> bool:
    """Whether calling the module is exactly a product with its `weight`."""
    return (
        type(projection) is nn.Linear
        and type(projection.weight) is nn.Parameter
        and projection.weight.is_floating_point()
        and not projection.weight.is_meta
        and projection.bias is None
        and own_forward(projection) is None
        and not (projection._forward_hooks or projection._forward_pre_hooks)
    )


def _attend_expanded(
    step: Step, layer: int, module: Any, query: Tensor, latent: Tensor, rotary_key: Tensor, softmax: Softmax
) -> Tensor:
    output = query.new_empty(len(query), query.shape[2], query.shape[1], module.v_head_dim)
    for row, place in enumerate(zip(step.firsts, step.counts, strict=False)):
        if step.counts[row]:
            past = step.past(row, layer)
            if past.has_biases:
                raise InvalidInput(
                    f"{_CANNOT_ABSORB}, so the cache's logit biases cannot be applied. To go on, {_WAY_OUT}"
                )
            old_keys, old_latents = past.decode()
            keys, values = module.expand_kv(
                torch.cat([saturated(old_latents, latent.dtype)[None], tokens_of(latent, *place)], 2),
                torch.cat([saturated(old_keys, rotary_key.dtype)[None], tokens_of(rotary_key, *place)], 2),
            )
            job = AttentionJob(
                tokens_of(query, *place), tokens_of(output.transpose(1, 2), *place), [], None, keys, values
            )
            past.spec.body.backend.attend([job], softmax)
    return output
