"""Combines the replicas' counters into the flat dict that `stats()` returns."""

_NOT_SUMMED = ("weight_version", "weight_updates", "last_update_seconds", "last_update_stall_seconds", "busy_seconds")


def combine(replicas: list[dict[str, float]]) -> dict[str, float]:
    stats = {name: (max if name in _NOT_SUMMED else sum)(own[name] for own in replicas) for name in replicas[0]}
    seen = stats["cached_tokens"] + stats["prefill_tokens"]
    return stats | {
        "replicas": len(replicas),
        "tokens_per_second": stats["generated_tokens"] / stats["busy_seconds"] if stats["busy_seconds"] else 0.0,
        "kv_usage": stats["kv_used_tokens"] / stats["kv_capacity_tokens"],
        "cache_hit_rate": stats["cached_tokens"] / seen if seen else 0.0,
    }
