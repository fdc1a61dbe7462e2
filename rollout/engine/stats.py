"""Combines the replicas' counters into the flat dict that `stats()` returns."""

_NOT_SUMMED = ("weight_updates", "last_update_seconds", "last_update_stall_seconds", "busy_seconds")


def combine(answers: list[dict[str, float]], replicas: int = 1) -> dict[str, float]:
    """`answers` are those of the `replicas` that are alive."""
    names = [name for name in answers[0] if name != "epoch"]
    stats = {name: (max if name in _NOT_SUMMED else sum)(own[name] for own in answers) for name in names}
    seen = stats["cached_tokens"] + stats["prefill_tokens"]
    return stats | {
        "weight_version": max(answers, key=lambda own: own["epoch"])["weight_version"],
        "replicas": replicas,
        "tokens_per_second": stats["generated_tokens"] / stats["busy_seconds"] if stats["busy_seconds"] else 0.0,
        "kv_usage": stats["kv_used_tokens"] / stats["kv_capacity_tokens"],
        "cache_hit_rate": stats["cached_tokens"] / seen if seen else 0.0,
    }
