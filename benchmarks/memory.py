"""Resident memory beside `nbytes`: SmolLM2 in bfloat16 holding 8,000 tokens, a new process for each cache.

What a cache holds is the fall in resident memory when it is dropped.
"""

import ctypes
import gc
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

import psutil
import torch
from common import load, start, table, texts, token_ids
from transformers import DynamicCache

import kvfold


def resident() -> int:
    gc.collect()
    with suppress(AttributeError):  # glibc keeps freed activations otherwise
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


@torch.no_grad()
def measure(name: str) -> list[str]:
    model, ids = load(torch.bfloat16), token_ids(texts()["manual"], 8000)
    if name == "DynamicCache":
        cache = DynamicCache(config=model.config)
        model(ids, cache=cache, logits_to_keep=1)
        claimed = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    else:
        cache = kvfold.prefill(model, ids, kvfold.Cache(model, name), progress=False)
        claimed = cache.nbytes
    holding = resident()
    del cache
    return [name, f"{claimed / 1e6:.1f}", f"{(holding - resident()) / 1e6:.1f}", f"{holding / 1e6:.0f}"]


if __name__ == "__main__":
    start(__doc__)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(pool.map(measure, ["DynamicCache", "int8", "int4"]))
    table(["Cache", "nbytes, MB", "Resident for the cache, MB", "Whole process, MB"], rows)
