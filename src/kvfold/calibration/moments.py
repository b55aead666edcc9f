"""Measures which directions of a model's keys and values its attention uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvfold.cache.spec import RECENT_TOKENS
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.attaching.watching import LayerTensors, observe
from kvfold.hf.model import architecture, context_length, text_config
from kvfold.progress import progress_bar
from kvfold.text.samples import right_padded

_QUERIES_PER_SAMPLE = 256
_WHOLE_KEY_WEIGHT = 0.02  # of the keys that a cache does not narrow; not zero, so that short samples count
_VALUE_SHARE = 0.1  # of single values beside attention's outputs, which average rare directions away


class Moments(NamedTuple):
    """Sums of outer products, each [KV heads, width, width] in float64."""

    queries: Tensor  # weighted by how far an error in their logits moves the output
    keys: Tensor  # weighted by the attention that they get
    key_weight: Tensor  # [KV heads, 1, 1]: the sum of those weights
    values: Tensor


def measure_moments(model: Any, samples: Sequence[list[int]], progress: bool = False) -> dict[int, Moments]:
    windows, config = architecture(model).windows, text_config(model)
    sums: dict[int, Moments] = {}

    def see(seen: LayerTensors) -> None:
        new = _moments(seen, windows[seen.layer])
        if not all(x.isfinite().all() for x in new):
            raise InvalidInput(f"Layer {seen.layer} gives keys or values that are not finite. Try --dtype float32.")
        sums[seen.layer] = Moments(*map(torch.add, sums[seen.layer], new)) if seen.layer in sums else new

    # RoPE turns keys as the position grows, so a basis fitted at the start of the context fails further on.
    context = (context_length(config) or 0) if getattr(config, "rope_parameters", None) else 0
    with progress_bar(progress) as bar:
        for index, sample in enumerate(bar.track(samples, description="Measuring samples")):
            with _starting_at(model, max(context - len(sample), 0) * index // max(len(samples) - 1, 1)):
                observe(model, *right_padded([sample]), see)
    if not sums or set(sums) != set(windows):
        raise UnsupportedModel(f"{type(model).__name__} does not cache keys in its attention layers. Use no latents.")
    return dict(sorted(sums.items()))


@contextmanager
def _starting_at(model: Any, position: int) -> Iterator[None]:
    def add_positions(module: Any, args: Any, options: dict[str, Any]) -> Any:
        ids = options["input_ids"]
        positions = torch.arange(position, position + ids.shape[1], device=ids.device)[None]
        return args, options | ({"position_ids": positions} if position else {})

    with model.register_forward_pre_hook(add_positions, with_kwargs=True):
        yield


def _moments(seen: LayerTensors, window: int) -> Moments:
    keys, values = seen.keys.float(), seen.values.float()
    (heads, tokens, width), asked = keys.shape, seen.queries.shape[1]
    chosen = torch.arange(asked - 1, -1, -1, device=keys.device)[:: -(-asked // _QUERIES_PER_SAMPLE)]
    queries = seen.queries[:, chosen].float().reshape(heads, -1, width)
    places = torch.arange(tokens, device=keys.device)
    age = (chosen + tokens - asked).repeat(len(seen.queries) // heads)[:, None] - places
    hidden = (age < 0) | (age >= (window or tokens))
    attention = (queries @ keys.mT * width**-0.5).masked_fill_(hidden, -torch.inf).softmax(-1)
    outputs = attention @ values

    # To first order, errors e in the logits move an output by the sum of p e (value - output).
    narrowed = attention * torch.where((age >= RECENT_TOKENS) & (places > 0), 1.0, _WHOLE_KEY_WEIGHT)
    if_alike = (narrowed @ values - narrowed.sum(-1, True) * outputs).square().sum(-1, True)
    if_independent = (narrowed * torch.cdist(outputs, values)).square().sum(-1, True)
    key_weights, received = narrowed.sum(1)[..., None], attention.sum(1)[..., None]
    moments = (
        queries.mT @ (queries * (if_alike + if_independent)) / width,
        keys.mT @ (keys * key_weights),
        key_weights.sum(1, True),
        torch.lerp(outputs.mT @ outputs, values.mT @ (values * received), _VALUE_SHARE),
    )
    return Moments(*(x.cpu().double() for x in moments))
