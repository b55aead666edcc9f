"""Connects one model to kvfold, and disconnects it. All that kvfold puts on a model goes on here."""

import os
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from kvfold.errors import BackendUnavailable, InvalidInput, UnsupportedModel
from kvfold.hf import internals
from kvfold.hf.attaching import latent, recurrent
from kvfold.hf.attaching.overrides import LinearOverride, ModelOverride, override, restore
from kvfold.hf.attaching.steps import ATTACHMENT, IMPLEMENTATIONS, Attachment, attachment_of, convert, probe
from kvfold.hf.attaching.traced import CompiledCall, compile_model
from kvfold.hf.caching import generate
from kvfold.hf.caching.automatic import AutomaticCache
from kvfold.hf.caching.cache import setting_options
from kvfold.hf.caching.forward import forward
from kvfold.hf.caching.prefix_store import PrefixStore
from kvfold.hf.caching.tokens import placeholder_ids
from kvfold.hf.model import architecture, is_latent, outer_model, pretrained_modules, text_config
from kvfold.hf.weights.checkpoint import finish_loading
from kvfold.hf.weights.owning import own_weights
from kvfold.setting import Setting
from kvfold.sizes import parse_size

Model = TypeVar("Model", bound=nn.Module)


def attach(
    model: Model,
    setting: str | Setting | None = None,
    store: str | os.PathLike[str] | PrefixStore | None = None,
    *,
    tokenizer: Any = None,
    max_bytes: int | str | None = None,
    **cache_options: Any,
) -> Model:
    """Lets this model, and no other of its class, run with a `kvfold.Cache`. Stock caches keep working.

    With a `setting` such as "int4", every generate() that is given no cache gets `Cache.from_setting(model, setting,
    tokenizer, **cache_options)`, and reuses the prefixes that earlier calls have read. Up to `max_bytes` of them (1GB
    unless given) stay in memory, and all of them in the `store`, if there is one. A store alone means "int8".

    It tries two tokens, and raises `UnsupportedModel` if the model does not follow the attention interface.
    """
    automatic, outer = None, outer_model(model)
    if setting is not None or store is not None:
        automatic = AutomaticCache(
            setting_options("int8" if setting is None else setting, tokenizer, cache_options),
            store if store is None or isinstance(store, PrefixStore) else PrefixStore(store),
            parse_size("1GB" if max_bytes is None else max_bytes, "max_bytes"),
        )
        automatic.memory_for(outer)  # so that a wrong option fails now, and changes nothing
        if not outer.can_generate():
            raise UnsupportedModel(f"{type(outer).__name__} has no generate() to use a setting. Load a causal model.")
    elif cache_options or tokenizer is not None or max_bytes is not None:
        raise InvalidInput('These options of attach need a setting. Add one, such as setting="int8".')
    _install(model)
    if automatic is not None:
        attachment_of(outer).automatic = automatic
    return model


def _install(model: nn.Module) -> None:
    architecture(model)
    modules, config = pretrained_modules(model), text_config(model)
    internals.check_internals(outer := modules[0], config)
    if not all(internals.has_attention_interface(module) for module in modules if module.config is config):
        raise UnsupportedModel(
            f"{type(outer).__name__} does not use transformers' attention interface. Use a stock cache."
        )
    current = internals.attention_name(config)
    if current in IMPLEMENTATIONS and ATTACHMENT in vars(outer):
        return

    finish_loading(outer)
    own_weights(model)
    # A model that shares its config with an attached one has our name already.
    original = current.removeprefix("kvfold_") if current else current
    eager = original == "eager" or not internals.supports_sdpa(outer) or getattr(config, "attn_logit_softcapping", None)
    has_images = any(map(internals.has_image_positions, modules))
    attachment = Attachment(original, config, has_images, placeholder_ids(outer.config))
    try:
        for module in modules:
            vars(module)[ATTACHMENT] = attachment
            _override_model(module, attachment)
        internals.set_attention_name(config, "kvfold_eager" if eager else "kvfold_sdpa")
        for part in outer.modules():
            if is_latent(part):
                override(part, internals.EXPAND_METHOD, latent.expand_kv)
            if type(part) is nn.Linear and "forward" not in vars(part):
                override(part, "forward", None, LinearOverride)
        recurrent.install(outer)
        _try_two_tokens(outer)
    except BaseException:
        detach(model)
        raise


def detach(model: Model) -> Model:
    """Undoes `attach`. A model that is not attached is left alone."""
    outer = outer_model(model)
    if (attachment := vars(outer).get(ATTACHMENT)) is not None:
        if internals.attention_name(attachment.config) in IMPLEMENTATIONS:
            internals.set_attention_name(attachment.config, attachment.original_attention)
        attachment.automatic = None
        recurrent.uninstall(outer)
        for module in reversed(list(outer.modules())):
            restore(module)
            if isinstance(compiled := module._compiled_call_impl, CompiledCall):
                module._compiled_call_impl = compiled.stock
            vars(module).pop(ATTACHMENT, None)
    return model


def _override_model(model: PreTrainedModel, attachment: Attachment) -> None:
    override(model, "forward", forward, ModelOverride)
    override(model, "_apply", convert, ModelOverride)
    override(model, "compile", compile_model, ModelOverride)
    if model.can_generate():
        override(model, "generate", generate.generate, ModelOverride)
        if hasattr(attachment.config, "original_max_position_embeddings"):
            override(model, "prepare_inputs_for_generation", generate.keep_cache, ModelOverride)
        if attachment.image_positions:
            override(model, internals.POSITIONS_METHOD, generate.shifted_positions, ModelOverride)


def _try_two_tokens(model: PreTrainedModel) -> None:
    try:
        probe(model)
    except BackendUnavailable:
        raise
    except Exception as error:
        way_out = "" if isinstance(error, UnsupportedModel) else " Use a stock cache."
        cause = "it computes on the cached keys itself." if "Handle" in str(error) else error
        raise UnsupportedModel(f"{type(model).__name__} cannot run with a kvfold cache: {cause}{way_out}") from error
