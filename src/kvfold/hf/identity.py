"""What tells one model from another: its weights, its adapters, its config, and any arithmetic of its own."""

import enum
import functools
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from kvfold.cache.settings import Settings
from kvfold.errors import UnsupportedModel
from kvfold.hf.attaching.overrides import own_forward
from kvfold.hf.hooks import only_watches
from kvfold.hf.model import outer_model, text_config
from kvfold.hf.weights.modules import QuantizedEmbedding, QuantizedExperts
from kvfold.storage import migrations
from kvfold.storage.cache_file import add_settings
from kvfold.storage.container import Contents, bytes_of

# These never change a key or a value. The dtype is that of the weights themselves.
_IGNORED = {"architectures", "dtype", "id2label", "label2id", "return_dict", "transformers_version", "use_cache"}
_IGNORED |= {"bos_token_id", "eos_token_id", "pad_token_id", "output_attentions", "output_hidden_states"}
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
# What their code computes follows from the weights and the config.
_KNOWN_CODE = ("torch.nn.", "transformers.", "peft.", "accelerate.", "kernels.", "kvfold.")
_DEEPEST = 16
_SUM_WORDS = 1 << 22

_device_digests = WeakIdKeyDictionary()


def describe_model(model: nn.Module, with_idle_adapters: bool = False) -> dict[str, Any]:
    """The first release counted the adapters that are not in use, too."""
    outer, adapters, idle = outer_model(model), [], set[int]()
    for module in _adapter_layers(outer):
        state = {key: getattr(module, key, None) for key in _ADAPTER_STATE}
        if not with_idle_adapters:
            used = {
                *(state["merged_adapters"] or ()),
                *(() if state["disable_adapters"] else state["active_adapters"] or ()),
            }
            parts = [
                (name, part) for table in module.adapter_layer_names for name, part in _table(module, table).items()
            ]
            idle.update(id(x) for name, part in parts if name not in used for x in _tensors_of(part))
            if isinstance(state["scaling"], dict):
                state["scaling"] = {name: x for name, x in state["scaling"].items() if name in used}
            if parts and not any(name in used for name, _ in parts):
                continue
        adapters.append(list(state.values()))
    entries = outer.state_dict(keep_vars=True).values()
    tensors = [x for x in entries if isinstance(x, Tensor) and id(x) not in idle]
    arithmetic = [_described(x) for x in entries if not isinstance(x, Tensor)] + _arithmetic(outer, tensors)
    config = {k: v for k, v in text_config(outer).to_dict().items() if k not in _IGNORED and not k.startswith("_")}
    return {
        "weights": digest_json(_with_origins(outer, _entries(tensors))),
        "adapters": digest_json(adapters) if adapters else None,
        "config": json.loads(json.dumps(config, default=_plain)),
        "hooks": digest_json(hooks) if (hooks := _steering(outer)) else None,
    } | ({"arithmetic": digest_json(arithmetic)} if arithmetic else {})


def describe_wrapper(model: PreTrainedModel) -> str:
    """What a multimodal model's config says beyond its text model."""

    def settings(config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        return {str(k): settings(v) for k, v in config.items() if k not in _IGNORED and not str(k).startswith("_")}

    return digest_json(settings(model.config.to_dict() | {"text_config": None}))


def model_difference(saved: Any, model: nn.Module, version: int) -> str | None:
    """Keys that only one config has are passed over, because transformers adds some with each release."""
    now = describe_model(model)
    saved = migrations.saved_model(saved, version, now, lambda: describe_model(model, with_idle_adapters=True))
    for key in sorted(now["config"].keys() & saved["config"].keys()):
        if digest_json(was := saved["config"][key]) != digest_json(value := now["config"][key]):
            return f"its {key} was {was!r:.200}, and this one's is {value!r:.200}"
    if saved["weights"] != now["weights"]:
        return "its weights or their dtype differ"
    if any(saved.get(part) != now.get(part) for part in ("arithmetic", "hooks")):
        return "its layers are quantised, hooked or replaced in another way"
    return "its active adapters differ" if saved["adapters"] != now["adapters"] else None


def store_keys(model: PreTrainedModel, settings: Settings, length: int) -> list[str]:
    """Everything but the tokens that a sequence of that length depends on. A second key is the first release's."""
    switch, device = settings.model.rope_switch, model.device.type
    add_settings(contents := Contents(), settings)
    rest = [
        model.config.model_type,
        digest_tensors([*_steady_buffers(model), *contents.tensors.values()]),
        contents.manifest,
        str(model.dtype),
        torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device)),
        model.training,
        switch is not None and length > switch,
    ]
    if settings.model.rope_base is not None:  # the first release stored prompts past it, and they are wrong
        rest.append("within the base context")
    eras = (False, True) if len(getattr(model, "peft_config", None) or ()) > 1 else (False,)
    descriptions = [describe_model(model, era) for era in eras]
    for description in descriptions:
        if description["hooks"] is None:  # so that a plain model keeps its key
            del description["hooks"]
    return list(dict.fromkeys(digest_json([description, *rest]) for description in descriptions))


def _adapter_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "adapter_layer_names")]


def _table(module: Any, name: str) -> Any:
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) or {}


def _tensors_of(part: Any) -> Iterable[Tensor]:
    return part.state_dict(keep_vars=True).values() if isinstance(part, nn.Module) else [part]


def _steady_buffers(model: nn.Module) -> Iterator[Tensor]:
    """Two kinds of RoPE rewrite their frequencies as they run, and keep the first ones under another name."""
    experts = {part for x in model.modules() if isinstance(x, QuantizedExperts) for part in x.children()}
    for module in (x for x in model.modules() if x not in experts):  # those count among the weights alone
        moves = any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope"))
        has_origin = isinstance(module, QuantizedEmbedding) and module.origin
        for name, buffer in module._buffers.items():
            if buffer is not None and not (moves and "original" not in name) and not (has_origin and name == "packed"):
                yield buffer


def _arithmetic(model: nn.Module, tensors: list[Tensor]) -> list[Any]:
    """Whatever is not stock in how the weights are used. It is empty for an ordinary model."""
    found = [[index, _described(x)] for index, x in enumerate(tensors) if type(x) not in (Tensor, nn.Parameter)]
    for name, module in model.named_modules():
        if any("adapter_names" in getattr(hook, "keywords", ()) for hook in module._forward_pre_hooks.values()):
            raise UnsupportedModel("With adapter_names, each row has another model. Use set_adapter instead.")
        if not (isinstance(module, PreTrainedModel) or _is_known(type(module))):
            found.append([name, _described(type(module)), _described(_public(vars(module)))])
        if _is_within_a_layer(name):
            found += [[name, _described(x)] for x in _foreign_code(module)]
    return found


def _steering(model: nn.Module) -> list[Any]:
    """All other code that may change a result, wherever it sits, with the state that it reads."""
    registry, modules, found = nn.modules.module, dict(model.named_modules()), []
    everywhere = [*registry._global_forward_pre_hooks.values(), *registry._global_forward_hooks.values()]
    code = [("all", hook) for hook in everywhere if not (_is_known(hook) or only_watches(hook))]
    for kind in dict.fromkeys(type(module) for module in modules.values()):
        home = getattr(kind.forward, "__globals__", {}).get("__name__", "torch.")
        if _is_known(kind) and not home.startswith((*_KNOWN_CODE, "torch.", "typing_extensions", "warnings")):
            code.append((kind.__qualname__, kind.forward))  # patched for the whole process
    for name, module in modules.items():
        changers = [x for x in _foreign_code(module) if x is own_forward(module) or not only_watches(x)]
        if not _is_within_a_layer(name):
            code += [(name, x) for x in changers]
        elif state := [x for each in changers for x in _outside_state(each, modules.values())]:
            found.append([name, _described(state)])
        if (hook := vars(module).get("_hf_hook")) is not None:  # accelerate's kind
            code += [(name, x) for x in getattr(hook, "hooks", [hook]) if not _is_known(x)]
    return found + [[name, _described([x, *_outside_state(x, modules.values())])] for name, x in code]


def _outside_state(code: Any, own_modules: Iterable[nn.Module]) -> Iterator[Any]:
    """What `_described` does not see of some code: its global variables, its object's methods, and other modules."""
    pending, seen = [code], set(map(id, own_modules))
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Module):
            yield [list(value.parameters()), list(value.buffers()), [_public(vars(x)) for x in value.modules()]]
        elif isinstance(value, functools.partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, MethodType):
            pending += [value.__func__, value.__self__]
        elif isinstance(value, list | tuple | dict):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, FunctionType) and not value.__globals__.get("__name__", "").startswith(_KNOWN_CODE):
            pending += [*(cell.cell_contents for cell in value.__closure__ or ()), *(value.__defaults__ or ())]
            for name in sorted(_names(value.__code__) & value.__globals__.keys()):
                x = value.__globals__[name]
                is_imported = isinstance(x, FunctionType) and x.__globals__ is not value.__globals__
                if not (is_imported or isinstance(x, ModuleType | type | logging.Logger)):
                    yield [name, x]
                    pending.append(x)
        elif hasattr(value, "__dict__") and not (
            isinstance(value, Tensor | ModuleType | type | FunctionType | enum.Enum) or _is_known(value)
        ):
            methods = [x for x in vars(type(value)).values() if isinstance(x, FunctionType)]
            yield [method.__code__ for method in methods]
            pending += [*vars(value).values(), *methods]


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _is_within_a_layer(name: str) -> bool:
    return any(part.isdigit() for part in name.split(".")[:-1])


def has_hooked_layers(model: nn.Module) -> bool:
    """Such a hook may steer the model, by state of its own that no description shows."""
    lists = (x for x in model.modules() if isinstance(x, nn.ModuleList))
    return any(_foreign_code(layer) for layers in lists for layer in layers if layer is not None)


def _foreign_code(module: nn.Module) -> list[Any]:
    code = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), own_forward(module)]
    return [x for x in code if x is not None and not _is_known(getattr(x, "func", x))]


def _is_known(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith(_KNOWN_CODE)


def _public(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: x for name, x in attributes.items() if not name.startswith("_") and name not in ("training", "forward")
    }


def _described(value: Any, depth: int = 0) -> Any:
    """Plain data that is the same in any process. What has no such description cannot be identified."""
    parts: Any = None
    if value is None or isinstance(
        value, str | int | float | bytes | enum.Enum | torch.dtype | torch.device | torch.qscheme
    ):
        return repr(value)
    if isinstance(value, type | ModuleType | nn.Module) or type(value).__name__ == "builtin_function_or_method":
        named: Any = type(value) if isinstance(value, nn.Module) else value
        return f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', named.__name__)}"
    if hasattr(value, "__tensor_flatten__"):
        names, options = value.__tensor_flatten__()
        parts = [options, [type(x) if type(x := getattr(value, name)) is Tensor else x for name in names]]
    elif isinstance(value, Tensor):
        plain = value.dequantize() if value.is_quantized else value.as_subclass(Tensor)
        parts = [str(value.dtype), digest_tensors([plain]), _public(vars(value))]
    elif isinstance(value, Mapping):
        parts = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value if isinstance(value, list | tuple) else sorted(value, key=str)
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, cells]
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif hasattr(value, "__dict__"):
        parts = [vars(value)]
    if parts is None or depth > _DEEPEST:
        raise UnsupportedModel(
            f"The model computes with a {type(value).__name__} that cannot be identified, so a stored cache cannot be "
            "matched to it. Neither save nor store its cache."
        )
    return [type(value).__qualname__, *(_described(part, depth + 1) for part in parts)]


def digest_json(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=_plain).encode())


def note_origin(module: QuantizedExperts | QuantizedEmbedding, floats: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Experts and Gemma 4's second table go by the floats that they came from, as the first releases left them."""
    entries = []
    for stack in floats:
        digest = xxhash.xxh3_128()
        for x in stack.detach().chunk(1024):
            digest.update(bytes_of(x.to(dtype)))
        entries.append([dtype.itemsize, *stack.shape, digest.hexdigest()])
    module.origin = _entries(module.state_dict().values()), entries


def _with_origins(model: nn.Module, entries: list[Any]) -> list[Any]:
    """Modules that have changed since they were rounded stand for themselves."""
    for rounded, floats in (
        x.origin for x in model.modules() if isinstance(x, QuantizedExperts | QuantizedEmbedding) and x.origin
    ):
        if (at := next((i for i in range(len(entries)) if entries[i : i + len(rounded)] == rounded), None)) is not None:
            entries[at : at + len(rounded)] = floats
    return entries


def digest_tensors(tensors: Iterable[Tensor]) -> str:
    return digest_json(_entries(tensors))


def _entries(tensors: Iterable[Tensor]) -> list[Any]:
    """Reads every byte each time: a change through `.data`, as in merging an adapter, leaves no other trace."""
    parts = [part for x in tensors for part in _plain_tensors(x)]
    distinct = list({id(x): x for x in parts}.values())
    threads = torch.get_num_threads()
    shares = [sorted(distinct, key=lambda x: -x.nbytes)[index::threads] for index in range(threads)]
    digests: dict[int, str] = {}
    on_devices = {id(x): _device_digest(x) for x in distinct if not x.is_cpu}
    with ThreadPoolExecutor(threads) as pool:
        for some in pool.map(lambda share: {id(x): _digest(x) for x in share if x.is_cpu}, shares):
            digests |= some
    digests |= on_devices
    return [[x.element_size(), *x.shape, digests[id(x)]] for x in parts]


def _plain_tensors(x: Any) -> Iterator[Tensor]:
    if hasattr(x, "__tensor_flatten__"):  # quantised weights
        for name in x.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(x, name))
    elif x.is_meta or x.is_quantized or x.layout != torch.strided:
        raise UnsupportedModel(
            "Some weights are offloaded or packed, so a stored cache cannot be matched to them. "
            "Load the whole model into memory, or neither save nor store its cache."
        )
    else:
        yield x


def _digest(x: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(bytes_of(x) if x.numel() else b"")


def _device_digest(x: Tensor) -> str:
    """Copies to the host only if a sum taken on the device, or PyTorch's count of changes, has moved."""
    words = x.detach().reshape(-1).view(torch.uint8)
    if len(words) % 4 == 0 and words.storage_offset() % 4 == 0:
        words = words.view(torch.int32)
    weights = torch.arange(1, 2 * min(len(words), _SUM_WORDS) + 1, 2, device=x.device)
    sums = torch.stack([(part * weights[: len(part)]).sum() for part in words.split(_SUM_WORDS)])
    stamp = x.data_ptr(), 0 if x.is_inference() else x._version, sums.tolist()
    if _device_digests.get(x, (None,))[0] != stamp:
        _device_digests[x] = stamp, _digest(x)
    return str(_device_digests[x][1])


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value.tolist() if hasattr(value, "tolist") else str(value)
