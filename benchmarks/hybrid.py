"""Prefill and decoding on a Qwen3.5 with random weights, against stock transformers. Eight layers, in bfloat16."""

import copy
import statistics
from typing import Any

import torch
from common import in_turns, start, table
from generation import step_times
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import kvfold

TOKENS = 2048
WIDTHS = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def main() -> None:
    start(__doc__)
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=1000, num_hidden_layers=8, **WIDTHS)
    stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    attached, ids = kvfold.attach(copy.deepcopy(stock)), torch.randint(1000, (1, TOKENS + 1))
    models, caches = {"transformers": stock, "kvfold": attached}, {}

    def fill(name: str) -> Any:
        caches[name] = kvfold.Cache(attached) if name == "kvfold" else DynamicCache(config=config)
        models[name](ids[:, :-1], cache=caches[name], logits_to_keep=1)

    prefill = in_turns({name: lambda name=name: fill(name) for name in models}, 1)
    steps: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(4):
        for name, model in models.items():
            steps[name] += step_times(model, copy.deepcopy(caches[name]), ids)
    step = {name: statistics.median(values) for name, values in steps.items()}
    rows = [
        [label, *(f"{times[name] * 1e3:,.0f}" for name in models), f"{times['transformers'] / times['kvfold']:.1f}"]
        for label, times in ((f"Prefill of {TOKENS:,} tokens", prefill), ("Decoding step", step))
    ]
    table(["ms", *models, "Times as fast"], rows)


if __name__ == "__main__":
    main()
