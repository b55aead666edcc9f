"""The prefix store on SmolLM2: the first token from cold and from disk, the cost of forks, and look-up time."""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from common import in_turns, load, start, table, texts, token_ids

import kvfold
from kvfold.storage.container import Contents
from kvfold.storage.prefixes.locations import open_location
from kvfold.storage.prefixes.tree import Branch


def first_token(model, ids, cache):
    return model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=1)[0, -1].item()


def cold_against_warm(model, ids, folder):
    """Cold has no store, so it pays for no writing. Each warm run opens a new store, which has only the files."""

    def warm():
        cache = kvfold.PrefixStore(folder).prefill(model, ids)
        assert cache.stats().reused_tokens == ids.shape[1] - 1
        return first_token(model, ids, cache)

    first_token(model, ids[:, :64], kvfold.Cache(model))
    began = time.perf_counter()
    token = first_token(model, ids, kvfold.prefill(model, ids[:, :-1], kvfold.Cache(model)))
    cold = time.perf_counter() - began
    began = time.perf_counter()
    kvfold.PrefixStore(folder).prefill(model, ids)
    storing = time.perf_counter() - began
    assert warm() == token
    seconds = in_turns({"warm": warm}, 7)["warm"]
    size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    row = [f"{ids.shape[1]:,}", f"{size / 1e6:.0f} MB", f"{cold:.1f} s", f"{storing:.1f} s", f"{seconds * 1e3:.0f} ms"]
    header = ["Tokens", "Stored", "Cold", "Cold, and storing", "Warm (system's file cache)", "Cold / warm"]
    table(header, [[*row, f"{cold / seconds:.0f}x"]])


def forks(cache, count=100):
    """Memory is traced, since resident memory would hide what fits in the heap's free space."""
    budget = cache.state.settings.pools.budget
    pages = budget.used
    tracemalloc.start()
    held = [cache.fork() for _ in range(count)]
    grown = tracemalloc.get_traced_memory()[0] + budget.used - pages
    tracemalloc.stop()
    seconds = in_turns({"forks": lambda: [cache.fork() for _ in range(count)]}, 5)["forks"]
    row = [str(len(held)), f"{seconds / count * 1e3:.2f} ms", f"{grown / 1e6:.1f} MB", f"{grown / cache.nbytes:.1%}"]
    table(["Forks", "Time for each", "Memory for all", "Of the cache"], [row])


def look_ups(folder, sizes=(100, 10_000), shared=40, tokens=200):
    """The entries begin with one system prompt. They hold no pages, since reading those is not look-up."""
    random = np.random.default_rng(0)
    opening, stores = random.integers(49152, size=shared), {}

    def new_prompt():
        return np.concatenate([opening, random.integers(49152, size=tokens - shared)])

    def follow(location, prompt):
        branch = Branch(location, "key", prompt)
        branch.follow()
        return branch

    def seconds(location, prompt, is_stored):
        began = time.perf_counter()
        assert (follow(location, prompt).length == tokens) == is_stored
        return time.perf_counter() - began

    for size in sizes:
        stores[size] = location, prompts = open_location(f"{folder}/{size}"), [new_prompt() for _ in range(size)]
        for prompt in prompts:
            follow(location, prompt).extend(lambda _: (Contents(), tokens))
    times = {size: ([], []) for size in sizes}
    for _ in range(500):
        for size, (location, prompts) in stores.items():
            times[size][0].append(seconds(location, prompts[random.integers(size)], True))
            times[size][1].append(seconds(location, new_prompt(), False))
    rows = [[f"{size:,}", *(f"{statistics.median(x) * 1e6:.0f} µs" for x in times[size])] for size in sizes]
    table(["Entries", "Look-up that hits", "Look-up that misses"], rows)


def configure(parser):
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])


if __name__ == "__main__":
    options = start(__doc__, configure)
    model, ids = load(getattr(torch, options.dtype)), token_ids(texts()["manual"], options.tokens)
    with tempfile.TemporaryDirectory() as folder:
        cold_against_warm(model, ids, folder)
        forks(kvfold.PrefixStore(folder).prefill(model, ids))
        look_ups(folder)
