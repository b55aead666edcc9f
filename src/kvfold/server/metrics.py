"""Figures for Prometheus, under the names that vLLM's dashboards know."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvfold.serving.requests import EngineStats

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, stats: Callable[[], EngineStats]) -> None:
        self._stats, self._registry = stats, CollectorRegistry()
        self._at_start = stats()  # the engine's warm-up is no client's request
        self.first_token = self._times("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.between_tokens = self._times("inter_token_latency_seconds", "Between two tokens of one choice.")
        self.whole_request = self._times("e2e_request_latency_seconds", "From a request's arrival to its last token.")

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, meaning, value in (
            ("num_requests_running", "Requests in the running batch.", stats.running),
            ("num_requests_waiting", "Requests in the queue.", stats.waiting),
            ("kv_cache_usage_perc", "The share of --max-bytes in use.", stats.used_bytes / max(stats.max_bytes, 1)),
            ("kv_cache_used_bytes", "Bytes held by running requests and idle prefixes.", stats.used_bytes),
            ("kv_cache_max_bytes", "The limit on those bytes.", stats.max_bytes),
            ("idle_prefixes", "Prefixes in memory that no request is using.", stats.prefixes),
        ):
            yield GaugeMetricFamily(f"kvfold:{name}", meaning, value)
        for name, meaning, count in (
            ("prefix_cache_queries", "Prompt tokens that were looked up.", "prompt_tokens"),
            ("prefix_cache_hits", "Prompt tokens that came from memory or the store.", "reused_tokens"),
            ("prompt_tokens", "Prompt tokens, reused or not.", "prompt_tokens"),
            ("generation_tokens", "New tokens.", "new_tokens"),
            ("num_preemptions", "Times that a running request had to wait for memory.", "preemptions"),
            ("spec_decode_num_draft_tokens", "Tokens that were guessed ahead.", "drafted_tokens"),
            ("spec_decode_num_accepted_tokens", "Those of them that were right.", "accepted_tokens"),
            ("request_success", "Requests that were answered.", "finished"),
            ("request_failure", "Requests that failed in the engine.", "failed"),
            ("request_cancelled", "Requests whose client left.", "cancelled"),
        ):
            yield CounterMetricFamily(f"kvfold:{name}", meaning, getattr(stats, count) - getattr(self._at_start, count))
        yield from self._registry.collect()

    def _times(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"kvfold:{name}", meaning, buckets=_SECONDS, registry=self._registry)
