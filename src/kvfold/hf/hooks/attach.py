"""Connects one model to kvfold, and disconnects it."""

import inspect
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from kvfold.errors import BackendUnavailable, UnsupportedModel
from kvfold.hf.cache import Cache
from kvfold.hf.hooks import attention, delta, latent, masks
from kvfold.hf.hooks.overrides import Method, override, restore
from kvfold.hf.model.parts import input_device, is_latent, outer_model, pretrained_modules, text_config
from kvfold.hf.model.plan import plan_layers
from kvfold.hf.passes.inputs import warn_of_other_tokens
from kvfold.hf.passes.transactions import IMPLEMENTATIONS

Model = TypeVar("Model", bound=nn.Module)

_ORIGINAL = "_kvfold_original_attention"


def attach(model: Model) -> Model:
    """Lets this model, and no other of its class, run with a `kvfold.Cache`. Stock caches keep working.

    It tries two tokens, and raises `UnsupportedModel` if the model does not follow the attention interface.
    """
    plan_layers(model)
    modules, config = pretrained_modules(model), text_config(model)
    outer, current = modules[0], config._attn_implementation
    if not all(type(module)._can_set_attn_implementation() for module in modules if module.config is config):
        raise UnsupportedModel(
            f"{type(outer).__name__} does not use transformers' attention interface. Use a stock cache."
        )
    if current in IMPLEMENTATIONS and hasattr(outer, _ORIGINAL):
        return model

    _register()
    # A model that shares its config with an attached one has our name already.
    original = current.removeprefix("kvfold_") if current else current
    eager = original == "eager" or not outer._supports_sdpa or getattr(config, "attn_logit_softcapping", None)
    try:
        vars(outer)[_ORIGINAL] = original
        config._attn_implementation_internal = "kvfold_eager" if eager else "kvfold_sdpa"
        for module in modules:
            override(module, "forward", _forward)
            if module.can_generate():
                override(module, "generate", _generate)
            if hasattr(config, "original_max_position_embeddings") and module.can_generate():
                override(module, "prepare_inputs_for_generation", _keep_cache)
        for part in outer.modules():
            if is_latent(part):
                override(part, "expand_kv", latent.expand_kv)
        delta.install(outer)
        _try_two_tokens(outer)
    except BaseException:
        detach(model)
        raise
    return model


def detach(model: Model) -> Model:
    """Undoes `attach`. A model that is not attached is left alone."""
    outer, config = outer_model(model), text_config(model)
    if _ORIGINAL in vars(outer):
        original = vars(outer).pop(_ORIGINAL)
        if config._attn_implementation in IMPLEMENTATIONS:
            config._attn_implementation_internal = original
        for module in outer.modules():
            restore(module)
        delta.uninstall(outer)
    return model


def _register() -> None:
    AttentionInterface.register("kvfold_sdpa", attention.attention_or_sdpa)
    AttentionInterface.register("kvfold_eager", attention.attention_or_eager)
    AttentionMaskInterface.register("kvfold_sdpa", masks.mask_or_sdpa)
    AttentionMaskInterface.register("kvfold_eager", masks.mask_or_eager)


def _forward(model: nn.Module, forward: Method, *args: Any, **kwargs: Any) -> Any:
    """The outermost model that gets a kvfold cache makes the whole call one transaction."""
    cache = _find_cache(args, kwargs)
    if cache is None or cache._pass is not None:
        return forward(*args, **kwargs)
    return _transaction(model, cache, forward, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _transaction(model: nn.Module, cache: Cache, forward: Method, args: Any, kwargs: Any) -> Any:
    arguments = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs if args else kwargs
    return cache._run_pass(model, arguments, lambda: forward(*args, **kwargs))


def _generate(model: nn.Module, generate: Method, *args: Any, **kwargs: Any) -> Any:
    if (cache := _find_cache(args, kwargs)) is None:
        return generate(*args, **kwargs)
    prompt = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    warn_of_other_tokens(cache._state, prompt, kwargs.get("attention_mask"))
    mode = cache._mode  # assisted decoding switches recording on, and never off
    try:
        return generate(*args, **kwargs)
    finally:
        cache._mode = mode


def _keep_cache(model: nn.Module, prepare: Method, *args: Any, **kwargs: Any) -> Any:
    """Phi-3 drops the caller's cache where long RoPE begins, and feeds every token again. Ours rewinds."""
    inputs, cache = prepare(*args, **kwargs), _find_cache(args, kwargs)
    return inputs if cache is None else inputs | {"cache": cache}


def _find_cache(args: Any, kwargs: Any) -> Cache | None:
    for value in (*kwargs.values(), *args):
        if isinstance(value, Cache):
            return value
    return None


def _try_two_tokens(model: PreTrainedModel) -> None:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            model(input_ids=torch.ones(1, 2, dtype=torch.long, device=input_device(model)), cache=Cache(model, "exact"))
    except BackendUnavailable:
        raise
    except Exception as error:
        way_out = "" if isinstance(error, UnsupportedModel) else " Use a stock cache."
        cause = "it computes on the cached keys itself." if "Handle" in str(error) else error
        raise UnsupportedModel(f"{type(model).__name__} cannot run with a kvfold cache: {cause}{way_out}") from error
    finally:
        for module in training:
            module.training = True
