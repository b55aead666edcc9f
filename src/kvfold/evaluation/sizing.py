"""Which setting to use, given a memory limit and a context length."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kvfold.evaluation.measure import Bench, Measurement
from kvfold.formats import PAGE_TOKENS
from kvfold.hf.stats import CacheStats
from kvfold.setting import Setting


def project_bytes(bench: Bench, setting: Setting, context_length: int) -> int:
    """The bytes for one sequence of that length: measured if a prompt is long enough, else continued in a line.

    Tokens held and bytes for each are continued apart. Pages are whole, so the bytes of an evicting cache
    grow in steps, and a line through two of them could be far too flat.
    """
    prompt = bench.trials[0].prompt
    if context_length <= len(prompt):
        return bench.read(setting, [prompt[:context_length]]).nbytes
    span = len(prompt) // 2 // PAGE_TOKENS * PAGE_TOKENS
    if not span:
        return math.ceil(bench.read(setting, [prompt]).nbytes * context_length / len(prompt))

    def stats(setting: Setting, ids: list[int]) -> CacheStats:
        return bench.read(setting, [ids], snapshot_bytes=0).stats()

    long, short = larger, smaller = stats(setting, prompt), stats(setting, prompt[:-span])
    more_tokens = max(long.tokens_held - short.tokens_held, 0) / span * (context_length - len(prompt))
    if setting.evict is not None:
        budgets = len(prompt) // 3 + span, len(prompt) // 3  # a whole number of pages apart
        larger, smaller = (stats(replace(setting, compression_ratio=None, budget=x), prompt) for x in budgets)
        more_tokens += PAGE_TOKENS
    token_bytes = max(larger.nbytes - smaller.nbytes, 0) / max(larger.tokens_held - smaller.tokens_held, 1)
    return long.nbytes + math.ceil(more_tokens * token_bytes) + _snapshot_bytes(bench, setting, context_length)


def _snapshot_bytes(bench: Bench, setting: Setting, tokens: int) -> int:
    """A hybrid model's snapshots of recurrent state follow tokens seen, and only up to their budget."""
    rule = bench.new_cache(setting)._settings.snapshots
    return rule.row_bytes * min(rule.capacity(1), tokens // rule.stride(1, tokens) + 1)


def best_fit(measurements: Sequence[Measurement], memory_limit: int) -> Measurement | None:
    """Of those that fit, the one that loses the fewest keys that the first finds, and then has the lowest KL."""
    reference = measurements[0].found_in_prompt + measurements[0].found_after

    def loss(measured: Measurement) -> tuple[int, float]:
        found = measured.found_in_prompt + measured.found_after
        return sum(expected and not ours for expected, ours in zip(reference, found, strict=True)), measured.kl

    fitting = [x for x in measurements if x.projected_nbytes is not None and x.projected_nbytes <= memory_limit]
    return min(fitting, key=loss, default=None)
