"""The engine's statistics as Prometheus metrics: some under vLLM's names, and all under our own."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...kernels.kv_layout import PAGE

_GAUGES = {
    "vllm:kv_cache_usage_perc": ["kv_usage"],
    "vllm:num_requests_running": ["running_sequences"],
    "vllm:num_requests_waiting": ["waiting_sequences", "held_requests"],
}
_COUNTERS = {
    "vllm:num_preemptions": ["preemptions"],
    "vllm:generation_tokens": ["generated_tokens"],
    "vllm:prompt_tokens": ["prefill_tokens", "cached_tokens"],
    "vllm:prefix_cache_queries": ["prefill_tokens", "cached_tokens"],
    "vllm:prefix_cache_hits": ["cached_tokens"],
}
"""Each is the sum of these statistics."""
_LABELS = ("engine", "model_name")


class Metrics(Collector):
    """One reading, with a series for each replica. The requests that a pause holds back count towards the first."""

    def __init__(self, model_name: str, replica_stats: dict[int, dict[str, float]], held_requests: int) -> None:
        self._series = {
            (str(replica), model_name): stats | {"held_requests": held_requests if replica == min(replica_stats) else 0}
            for replica, stats in replica_stats.items()
        }

    def collect(self) -> Iterator[Metric]:
        ours = {f"rollout_{key}": [key] for key in next(iter(self._series.values()))}
        for kind, names in ((GaugeMetricFamily, _GAUGES | ours), (CounterMetricFamily, _COUNTERS)):
            for name, keys in names.items():
                family = kind(name, " plus ".join(keys).replace("_", " "), labels=_LABELS)
                for labels, stats in self._series.items():
                    family.add_metric(labels, sum(stats[key] for key in keys))
                yield family
        sizes = ("block_size", "kv_cache_size_tokens")
        info = GaugeMetricFamily("vllm:cache_config_info", "the size of the KV cache", labels=(*_LABELS, *sizes))
        for labels, stats in self._series.items():
            info.add_metric((*labels, str(PAGE), str(int(stats["kv_capacity_tokens"]))), 1)
        yield info
