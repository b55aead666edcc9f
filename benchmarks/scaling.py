"""Time and memory at ten times the tokens, and over 10,000 decoding steps under a budget."""

import statistics
import time

import psutil
import torch
from common import in_turns, start, table
from transformers import AutoModelForCausalLM, LlamaConfig

import kvfold

LAYERS, STEPS = 4, 10_000


def tensor_interface() -> None:
    chunk, query = torch.randn(8, 512, 128).bfloat16(), torch.randn(32, 1, 128).bfloat16()
    rows, steps = [], {}
    for tokens in (32_768, 327_680):
        kv = kvfold.PagedKVCache(LAYERS, 8, 128, "int8", dtype=torch.bfloat16)
        seq, resident, began = kv.allocate_sequence(), psutil.Process().memory_info().rss, time.perf_counter()
        for index in range(LAYERS * tokens // 512):
            kv.append(index % LAYERS, seq, chunk, chunk)
        appending, resident = time.perf_counter() - began, psutil.Process().memory_info().rss - resident
        rows.append([f"{tokens:,}", f"{kv.nbytes / 1e6:,.0f}", f"{resident / 1e6:,.0f}", f"{appending:.2f}"])
        steps[f"{tokens:,}"] = lambda kv=kv, seq=seq: [kv.attend(layer, seq, query) for layer in range(LAYERS)]
    times = in_turns(steps, 7)
    header = ["Tokens", "nbytes, MB", "Resident, MB", "Appending, s", "A step, ms"]
    table(header, [[*row, f"{times[row[0]] * 1e3:.1f}"] for row in rows])


def long_decoding() -> None:
    config = LlamaConfig(
        vocab_size=99, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    model = kvfold.attach(AutoModelForCausalLM.from_config(config).eval())
    cache, times, sizes, residents = kvfold.Cache(model, "int4", kvfold.H2O(budget=512)), [], [], []
    for token in torch.randint(99, (STEPS, 1, 1)):
        began = time.perf_counter()
        model(token, cache=cache)
        times.append(time.perf_counter() - began)
        sizes.append(cache.nbytes)
        residents.append(psutil.Process().memory_info().rss)
    rows = [
        [
            f"{first:,} to {first + 1000:,}",
            f"{statistics.mean(times[part]) * 1e3:.2f}",
            f"{max(sizes[part]):,}",
            f"{max(residents[part]) / 1e6:,.0f}",
        ]
        for first in (1000, STEPS - 1000)
        for part in [slice(first, first + 1000)]
    ]
    table(["Steps", "A step, ms", "Peak nbytes", "Whole process, MB"], rows)


if __name__ == "__main__":
    start(__doc__)
    tensor_interface()
    long_decoding()
