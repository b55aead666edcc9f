"""The engine's memory: the bytes of 32 conversations, and a soak of mixed requests under a tight limit.

Neither figure depends on the clock. The conversations run on random weights with SmolLM2-135M's keys and values. Every
layer holds the same bytes, so `--layers` runs a few of its 30 and scales the result.
"""

import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from common import start, table

import kvfold
from kvfold.serving.requests import Delta, TooLarge

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from models import build, generate, pair, prompt

LAYERS, LIMIT = 30, 10**9
TIGHT = {"llama": 250_000, "gemma3_text": 200_000, "qwen3_5_text": 200_000}


def configure(parser: Any) -> None:
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--requests", type=int, default=1000, help="for each kind of model")


def conversations(layers: int) -> list[str]:
    shape = {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 64, "hidden_size": 48}
    model = build("llama", num_hidden_layers=layers, **shape).bfloat16()
    with kvfold.Engine(model, setting="int4", max_bytes=LIMIT * layers // LAYERS) as engine:
        turns, reused = [prompt(3960, seed=seed)[0].tolist() for seed in range(32)], []
        for _ in range(2):
            results = [job.result() for job in [engine.submit(kvfold.Request(x, 16)) for x in turns]]
            reused = [result.usage.reused_tokens for result in results]
            turns = [x + result.choices[0].token_ids + [1] * 9 for x, result in zip(turns, results, strict=True)]
        stats = engine.stats()
    return [str(stats.prefixes), f"{min(reused):,}", f"{stats.used_bytes * LAYERS / layers / 1e6:,.0f}"]


def soak(family: str, count: int) -> list[str]:
    (stock, model), stems = pair(family), [prompt(130, seed=seed)[0].tolist() for seed in range(3)]
    prompts = [stem[:cut] + [tail] * tail for stem in stems for cut in (3, 63, 130) for tail in (1, 20)]
    expected = [generate(stock, torch.tensor([x]), new=10)[0][0, len(x) :].tolist() for x in prompts]
    peaks = []

    def client(seed: int) -> bool:
        """Whether all went as it should."""
        dice = random.Random(seed)
        index, new, kind = dice.randrange(len(prompts)), dice.randint(1, 10), dice.random()
        if kind < 0.1:
            try:
                engine.generate(kvfold.Request(dice.choice([[], [-1], [1] * 5000])))
            except (kvfold.InvalidInput, TooLarge):
                return True
            return False
        past = dice.randrange(new)  # some prompts go on from an earlier answer
        options = {"n": dice.choice([1, 1, 2]), "echo": kind > 0.95, "cache_salt": dice.choice([None, "a"])}
        job = engine.submit(kvfold.Request(prompts[index] + expected[index][:past], new - past, **options))
        peaks.append(engine.stats().used_bytes)
        if kind < 0.25:
            with closing(iter(job)) as events:
                got = [x.token_id for x in islice(events, dice.randint(1, 4)) if isinstance(x, Delta) and not x.choice]
            return got == expected[index][past : past + len(got)]
        return all(choice.token_ids == expected[index][past:new] for choice in job.result().choices)

    with (
        tempfile.TemporaryDirectory() as store,
        kvfold.Engine(model, None, "exact", store, TIGHT[family], chunk_size=64) as engine,
        ThreadPoolExecutor(64) as clients,
    ):
        wrong = count - sum(clients.map(client, range(count)))
    stats = engine.stats()
    counts = wrong, stats.failed, stats.cancelled, stats.preemptions, max(peaks), stats.max_bytes, stats.used_bytes
    return [family, *(f"{x:,}" for x in counts)]


def main() -> None:
    options = start(__doc__, configure)
    if options.layers:
        table(["Conversations held", "Fewest tokens reused", "MB in int4"], [conversations(options.layers)])
    if options.requests:
        names = ["Model", "Wrong", "Failed", "Cancelled", "Preempted", "Most bytes", "Limit", "Leaked bytes"]
        table(names, [soak(family, options.requests) for family in TIGHT])


if __name__ == "__main__":
    main()
