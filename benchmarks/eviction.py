"""What eviction costs and saves in a prefill of 8,000 tokens, on SmolLM2 in bfloat16; and how it scales."""

import time
from typing import Any

import torch
from common import in_turns, load, start, table, texts, token_ids, watching
from transformers import AutoModelForCausalLM, LlamaConfig

import kvfold
from kvfold.cache.sequence import unpaged_bytes
from kvfold.pages import Allocator
from kvfold.runtime.compression import Observer

TOKENS, BUDGET, CHUNK = 8000, 1024, 512


def budgeted(model: Any, ids: torch.Tensor) -> int:
    """Returns the most bytes that the cache held, counting pages at the moment that they are taken."""
    cache, peaks = kvfold.Cache(model, "exact", kvfold.SnapKV(budget=BUDGET)), [0]

    def record(allocator: Allocator, _: float) -> None:
        if allocator.budget is cache.state.settings.pools.budget:
            peaks.append(allocator.budget.used + unpaged_bytes(cache.state.rows.sequences))

    with watching(Allocator, "register", record):
        kvfold.prefill(model, ids, cache, chunk_size=CHUNK, progress=False)
    return max(peaks)


def main() -> None:
    start(__doc__)
    stock, model, ids = load(torch.bfloat16, attached=False), load(torch.bfloat16), token_ids(texts()["manual"], TOKENS)
    room = kvfold.prefill(model, ids[:, : BUDGET + CHUNK], kvfold.Cache(model, "exact"), progress=False).nbytes
    marks = [time.perf_counter()]
    stock(ids, logits_to_keep=1)
    marks.append(time.perf_counter())
    peak = budgeted(model, ids)
    marks.append(time.perf_counter())
    # Timed inside one prefill, because two whole prefills differ by more than the policy costs.
    storing: list[float] = []
    with watching(Observer, "see", lambda _, seconds: storing.append(seconds)):
        model(ids, cache=kvfold.Cache(model, "exact", kvfold.SnapKV(0.75)), logits_to_keep=1)
    stock_time, chunked, whole = marks[1] - marks[0], marks[2] - marks[1], time.perf_counter() - marks[2]

    config = LlamaConfig(
        vocab_size=99, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    config.max_position_embeddings = 10**5
    tiny, long = kvfold.attach(AutoModelForCausalLM.from_config(config).eval()), torch.randint(99, (1, 81920))
    prompts = {"short": long[:, :8192], "long": long}
    times = in_turns({name: lambda ids=ids: budgeted(tiny, ids) for name, ids in prompts.items()}, 3)
    growth = budgeted(tiny, prompts["long"]) / budgeted(tiny, prompts["short"])
    rows = [
        [
            f"Chunks of {CHUNK} under a budget of {BUDGET:,}",
            f"{chunked:.1f} s, {stock_time / chunked:.1f}x as fast as stock",
        ],
        ["Its peak, over the bytes of the budget and a chunk", f"{peak / room:.2f}"],
        ["SnapKV's scoring and compaction, in one pass", f"{sum(storing) / (whole - sum(storing)):.1%} more time"],
        [
            "Ten times the prompt, on a tiny model",
            f"{times['long'] / times['short']:.1f}x the time, {growth:.2f}x the peak",
        ],
    ]
    table(["Prefill", "Result"], rows)


if __name__ == "__main__":
    main()
