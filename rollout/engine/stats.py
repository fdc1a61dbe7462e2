"""Combines the replicas' counters into the flat dict that `stats()` returns."""

_NOT_SUMMED = (
    "weight_updates",
    "last_update_seconds",
    "last_update_stall_seconds",
    "busy_seconds",
    "recent_busy_seconds",
    "kv_lost_seconds",
)


def combine(answers: list[dict[str, float]], replicas: int = 1) -> dict[str, float]:
    """`answers` are those of the `replicas` that are alive."""
    names = [name for name in answers[0] if name != "epoch"]
    totals = {name: (max if name in _NOT_SUMMED else sum)(own[name] for own in answers) for name in names}
    recent = {name.removeprefix("recent_"): totals.pop(name) for name in names if name.startswith("recent_")}
    return {
        **totals,
        "weight_version": max(answers, key=lambda own: own["epoch"])["weight_version"],
        "replicas": replicas,
        "kv_usage": totals["kv_used_tokens"] / totals["kv_capacity_tokens"],
        **_rates(totals),
        **{f"recent_{name}": rate for name, rate in _rates(recent).items()},
    }


def _rates(totals: dict[str, float]) -> dict[str, float]:
    ratios = {
        "tokens_per_second": (totals["generated_tokens"], totals["busy_seconds"]),
        "cache_hit_rate": (totals["cached_tokens"], totals["cached_tokens"] + totals["prefill_tokens"]),
        "recompute_rate": (totals["recomputed_tokens"], totals["prefill_tokens"]),
        "mean_queue_seconds": (totals["queue_seconds"], totals["started_sequences"]),
    }
    return {name: part / whole if whole else 0.0 for name, (part, whole) in ratios.items()}
