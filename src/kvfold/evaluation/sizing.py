"""Which setting to use, given a memory limit and a context length."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from kvfold.cache.bundling import summary_bytes
from kvfold.evaluation.measure import Bench, Measurement
from kvfold.evaluation.reading import read_family
from kvfold.formats import PAGE_TOKENS
from kvfold.hf.attaching.steps import attachment_of
from kvfold.hf.caching.stats import CacheStats
from kvfold.policies import AttentionMatching
from kvfold.runtime.compression import BUDGETS_HELD
from kvfold.setting import Setting

_CHUNK_TOKENS = 512  # of a prefill
_RECORD_BYTES = 8  # a position and a score


class Sizer:
    """Sizes at a given length: measured if a prompt is long enough, else continued in a line."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._read = bench, cache(self._read_afresh)

    def project(self, setting: Setting, tokens: int) -> tuple[int, int]:
        """The bytes of one finished sequence, and the most that it holds while it is read."""
        longest = len(self._bench.trials[0].prompt)
        if tokens <= longest:
            stats, peak = self._read(setting, tokens, None)
            return stats.nbytes, peak
        size, (stats, peak) = self._finished(setting, tokens), self._read(setting, longest, 0)
        if setting.evict is None and setting.prune is None:
            return size, size + peak - stats.nbytes
        # Until the policies act, tokens are held as if there were none.
        settings, geometries = (
            self._bench.new_cache(setting).state.settings,
            attachment_of(self._bench.model).geometries,
        )
        policy, held = settings.evict, tokens
        if policy and policy.budget:
            held = min(
                tokens, policy.budget * (BUDGETS_HELD if policy.refits else 1) + _CHUNK_TOKENS - policy.reserved_tokens
            )
        plain = self._finished(Setting(",".join(settings.format), latent=setting.latent), held)
        snapshots = _snapshot_bytes(self._bench, setting, tokens)
        plain += snapshots - _snapshot_bytes(self._bench, setting, held)
        queries = policy.most_queries if isinstance(policy, AttentionMatching) else 0
        for layer in (geometries[x] for x in settings.compressed):
            width = layer.key_width + layer.value_width * settings.model.is_latent
            plain += layer.heads * (held * _RECORD_BYTES + queries * (width + 8))
        return size, max(plain + (size - snapshots) // len(settings.compressed), size, peak)

    def _finished(self, setting: Setting, tokens: int) -> int:
        """Tokens held and bytes for each are continued apart. Pages are whole, so the bytes of an evicting cache
        grow in steps, and a line through two of them could be far too flat."""
        longest = len(self._bench.trials[0].prompt)
        if tokens <= longest:
            return self._read(setting, tokens, None)[0].nbytes
        if setting.sparse is not None:  # a short prompt has no summaries, and a long one gains them in steps
            settings = self._bench.new_cache(setting).state.settings
            histories = settings.empty_histories(attachment_of(self._bench.model).geometries)
            return self._finished(replace(setting, sparse=None), tokens) + sum(
                summary_bytes(x, tokens) for x in histories
            )
        if not (span := longest // 2 // PAGE_TOKENS * PAGE_TOKENS):
            return math.ceil(self._read(setting, longest, None)[0].nbytes * tokens / longest)
        long, short = larger, smaller = [self._read(setting, x, 0)[0] for x in (longest, longest - span)]
        more_tokens = max(long.tokens_held - short.tokens_held, 0) / span * (tokens - longest)
        if setting.evict is not None:
            # Every policy's tokens take about the same bytes, and this one's are quickly found.
            budgets = longest // 3 + span, longest // 3  # a whole number of pages apart
            even = replace(setting, evict="h2o", compression_ratio=None, budget=budgets[0], adaptive=False)
            larger, smaller = (self._read(replace(even, budget=x), longest, 0)[0] for x in budgets)
            more_tokens += PAGE_TOKENS
        token_bytes = max(larger.nbytes - smaller.nbytes, 0) / max(larger.tokens_held - smaller.tokens_held, 1)
        return long.nbytes + math.ceil(more_tokens * token_bytes) + _snapshot_bytes(self._bench, setting, tokens)

    def _read_afresh(self, setting: Setting, tokens: int, snapshot_bytes: int | None) -> tuple[CacheStats, int]:
        bench = self._bench
        prompts = [bench.trials[0].prompt[:tokens]]
        (read,) = read_family(bench.model, bench.tokenizer, [setting], prompts, snapshot_bytes=snapshot_bytes)
        return read.cache.stats(), read.peak_nbytes


def _snapshot_bytes(bench: Bench, setting: Setting, tokens: int) -> int:
    """A hybrid model's snapshots of recurrent state follow tokens seen, and only up to their budget."""
    rule = bench.new_cache(setting).state.settings.snapshots
    return rule.row_bytes * min(rule.capacity(1), tokens // rule.stride(1, tokens) + 1)


def needed_bytes(measured: Measurement) -> int:
    return measured.projected_peak_nbytes or measured.projected_nbytes or 0


def candidates(measurements: Sequence[Measurement]) -> list[Measurement]:
    """With quantised weights, the reference is no choice."""
    return [x for x in measurements if x.weights == measurements[-1].weights]


def best_fit(measurements: Sequence[Measurement], memory_limit: int) -> Measurement | None:
    """Of those whose peak fits, the one that loses the fewest keys that the first finds, and then has the lowest KL."""
    reference = measurements[0].found_in_prompt + measurements[0].found_after

    def loss(measured: Measurement) -> tuple[int, float]:
        found = (measured.found_in_prompt or measured.found_after) + measured.found_after
        return sum(expected and not ours for expected, ours in zip(reference, found, strict=True)), measured.kl

    return min((x for x in candidates(measurements) if 0 < needed_bytes(x) <= memory_limit), key=loss, default=None)
