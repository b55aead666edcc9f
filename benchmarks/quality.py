"""KL from uncompressed SmolLM2 in float32: 4,096 tokens are compressed, and the next 256 are scored.

The peer is llama.cpp's q4_0 after a Hadamard rotation, simulated on a DynamicCache.
"""

import copy
from typing import Any

import torch
from common import load, start, table, texts, token_ids
from transformers import DynamicCache

import kvfold

PREFIX, SCORED = 4096, 256
FORMATS = ("int8", "int4")


def rotated_q4_0(x: torch.Tensor) -> torch.Tensor:
    hadamard = torch.ones(1, 1)
    while len(hadamard) < x.shape[-1]:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, hadamard)
    blocks = (x @ hadamard).unflatten(-1, (-1, 32))
    step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    codes = (blocks / step + 8.5).nan_to_num(8).floor().clamp(max=15)
    return ((codes - 8) * step.half().float()).flatten(-2) @ hadamard


def quantise_last(cache: DynamicCache, tokens: int) -> None:
    for layer in cache.layers:
        for x in (layer.keys, layer.values):
            x[:, :, -tokens:] = rotated_q4_0(x[:, :, -tokens:])


def continuation(model: Any, cache: Any, ids: torch.Tensor, stepwise: bool) -> torch.Tensor:
    logits = []
    for chunk in ids[:, PREFIX:].split(1 if stepwise else SCORED, 1):
        logits.append(model(chunk, cache=cache).logits[0])
        if stepwise and isinstance(cache, DynamicCache):
            quantise_last(cache, 1)
    return torch.cat(logits).log_softmax(-1)


def main() -> None:
    start(__doc__)
    model = load(torch.float32)
    results: dict[bool, list[list[str]]] = {False: [], True: []}
    for kind, text in texts().items():
        ids = token_ids(text, PREFIX + SCORED)
        caches: dict[str, Any] = {"rotated q4_0": DynamicCache(config=model.config)}
        caches |= {format: kvfold.Cache(model, format) for format in FORMATS}
        for cache in caches.values():
            model(ids[:, :PREFIX], cache=cache, logits_to_keep=1)
        exact = continuation(model, copy.deepcopy(caches["rotated q4_0"]), ids, stepwise=False)
        quantise_last(caches["rotated q4_0"], PREFIX)
        for stepwise, rows in results.items():
            kl = {
                name: float(
                    (exact.exp() * (exact - continuation(model, copy.deepcopy(cache), ids, stepwise))).sum(-1).mean()
                )
                for name, cache in caches.items()
            }
            rows.append([kind, *(f"{value:.5f}" for value in kl.values()), f"{kl['int4'] / kl['rotated q4_0']:.2f}"])
    table(["KL, 256 tokens in one pass", *caches, "int4 / q4_0"], results[False])
    table(["KL, one token at a time", *caches, "int4 / q4_0"], results[True])
    stats = [caches[format].stats() for format in FORMATS]
    table(["", *FORMATS], [["Bits per value", *(f"{32 * s.nbytes / s.uncompressed_nbytes:.2f}" for s in stats)]])


if __name__ == "__main__":
    main()
