"""The engine's statistics in TRL's log."""

from typing import Any

from ...engine.client.engine_client import EngineClient

_LOGGED = (
    *("generated_tokens", "recent_tokens_per_second", "recent_cache_hit_rate", "recent_recompute_rate"),
    *("recent_mean_queue_seconds", "preemptions", "kv_lost_seconds"),
    *("weight_version", "last_update_seconds", "last_update_stall_seconds"),
)


def log_stats(trainer: Any, engine: EngineClient) -> None:
    """Only the latest values are kept, since TRL logs each list's mean."""
    stats, metrics = engine.stats(), trainer._metrics["train" if trainer.model.training else "eval"]
    metrics.update({f"engine/{name}": [stats[name]] for name in _LOGGED})
