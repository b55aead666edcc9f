"""SmolLM2 in bfloat16 under a stock generate(): the first prefill and a decoding step, against DynamicCache."""

import argparse
import statistics
import time
from typing import Any

import torch
from common import StepClock, in_turns, load, start, table, texts, token_ids
from transformers import DynamicCache

import kvfold

FORMATS = ("int8", "int4")
STEPS = 8


def step_times(model: Any, cache: Any, ids: torch.Tensor) -> list[float]:
    """The cache holds all of `ids` but the last."""
    clock = StepClock()
    options = {"max_new_tokens": STEPS, "eos_token_id": None, "do_sample": False, "stopping_criteria": [clock]}
    model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, **options)
    return [later - earlier for earlier, later in zip(clock.times, clock.times[1:], strict=False)]


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-batch", action="store_true")


def main() -> None:
    options = start(__doc__, arguments)
    stock, attached = load(torch.bfloat16, attached=False), load(torch.bfloat16)
    models = {"DynamicCache": stock} | dict.fromkeys(FORMATS, attached)
    text = token_ids(texts()["manual"], 8001)
    prefills, steps = [], []
    for rows, tokens in [(1, 64), (1, 8000)] + [(8, 4000)] * (not options.skip_batch):
        ids = torch.cat([text[:, 100 * row :][:, : tokens + 1] for row in range(rows)])
        caches: dict[str, Any] = {}

        def fill(name: str, ids: torch.Tensor = ids, caches: dict[str, Any] = caches) -> float:
            began = time.perf_counter()
            caches[name] = DynamicCache(config=stock.config) if name == "DynamicCache" else kvfold.Cache(attached, name)
            models[name](ids[:, :-1], cache=caches[name], logits_to_keep=1)
            return time.perf_counter() - began

        short = tokens < 1000
        filled = in_turns({n: lambda n=n: fill(n) for n in models}, 20) if short else {n: fill(n) for n in models}
        samples: dict[str, list[float]] = {name: [] for name in models}
        for _ in range(12 if short else 4):
            for name, model in models.items():
                samples[name] += step_times(model, caches[name], ids)
                caches[name].crop(-STEPS)
        stepped = {name: statistics.median(values) for name, values in samples.items()}
        for results, times in ((prefills, filled), (steps, stepped)):
            peer = times["DynamicCache"]
            ours = [f"{times[name] * 1e3:,.1f} ({peer / times[name]:.2f}x)" for name in FORMATS]
            results.append([f"{rows} x {tokens:,} tokens", f"{peer * 1e3:,.1f}", *ours])
    table(["Decoding step, ms", *models], steps)
    table(["First prefill, ms", *models], prefills)


if __name__ == "__main__":
    main()
