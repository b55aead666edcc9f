"""What tells one model from another: its weights, its adapters and its config."""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from kvfold.errors import UnsupportedModel
from kvfold.hf.model.parts import outer_model, text_config
from kvfold.storage.container import bytes_of

# These never change a key or a value. The dtype is that of the weights themselves.
_IGNORED = {"architectures", "dtype", "id2label", "label2id", "return_dict", "transformers_version", "use_cache"}
_IGNORED |= {"bos_token_id", "eos_token_id", "pad_token_id", "output_attentions", "output_hidden_states"}
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_SUM_WORDS = 1 << 22

_device_digests = WeakIdKeyDictionary()


def describe_model(model: nn.Module) -> dict[str, Any]:
    outer = outer_model(model)
    tensors = [x for x in outer.state_dict(keep_vars=True).values() if isinstance(x, Tensor)]
    adapters = [
        [getattr(module, key, None) for key in _ADAPTER_STATE]
        for module in outer.modules()
        if hasattr(type(module), "adapter_layer_names")
    ]
    config = {k: v for k, v in text_config(outer).to_dict().items() if k not in _IGNORED and not k.startswith("_")}
    return {
        "weights": digest_tensors(tensors),
        "adapters": digest_json(adapters) if adapters else None,
        "config": json.loads(json.dumps(config, default=_plain)),
    }


def model_difference(saved: Any, model: nn.Module) -> str | None:
    """Keys that only one config has are passed over, because transformers adds some with each release."""
    now = describe_model(model)
    for key in sorted(now["config"].keys() & saved["config"].keys()):
        if digest_json(was := saved["config"][key]) != digest_json(value := now["config"][key]):
            return f"its {key} was {was!r:.200}, and this one's is {value!r:.200}"
    if saved["weights"] != now["weights"]:
        return "its weights or their dtype differ"
    return "its active adapters differ" if saved["adapters"] != now["adapters"] else None


def digest_json(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=_plain).encode())


def digest_tensors(tensors: Iterable[Tensor]) -> str:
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
    return digest_json([[x.element_size(), *x.shape, digests[id(x)]] for x in parts])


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
