"""A replica's statistics, and the warning that its cache is too small."""

import logging
import time
from collections import deque

from ...kernels.kv_layout import PAGE
from .request_tracker import RequestTracker
from .scheduler import Scheduler

logger = logging.getLogger(__name__)

RECENT_SECONDS = 10.0
_EFFICIENT_ROWS = 256
"""With more rows than this, a step takes about as much longer as it does more work."""
LEAST_LOSS_SECONDS = 0.5
_LEAST_SHARE_OF_LIFETIME, _LEAST_SHARE_OF_RECENT = 0.25, 0.5
"""Samples grow during training, so a cache may become too small after hours of good service."""
_LEAST_TOKENS = 512
"""A shorter run says little about the cache, and much about the machine's other load."""


class Meter:
    def __init__(self, scheduler: Scheduler, tracker: RequestTracker, warns: bool) -> None:
        self._scheduler, self._tracker, self._warns = scheduler, tracker, warns
        self._busy_seconds = self._queue_seconds = self._lost_seconds = 0.0
        self._recomputed = self._tokens = self._waiting = 0
        self._prefilled = deque([0], maxlen=2)
        """The total after each of the last rounds. A round's time may go into the step of the round before."""
        self._clock = time.monotonic()
        self._history = deque([self._snapshot()])

    def tick(self, busy_seconds: float) -> None:
        """After each round of the loop, of which so much went into steps."""
        scheduler, now = self._scheduler, time.monotonic()
        self._queue_seconds += self._waiting * (now - self._clock)
        self._clock, self._waiting = now, len(scheduler.waiting)
        self._busy_seconds += busy_seconds
        self._lost_seconds += busy_seconds * self._lost_share()
        if self._busy_seconds - self._history[-1]["busy_seconds"] > RECENT_SECONDS / 20:
            self._history.append(self._snapshot())
            while self._busy_seconds - self._history[0]["busy_seconds"] > RECENT_SECONDS and len(self._history) > 2:
                self._history.popleft()
        lost, busy, earlier = self._lost_seconds, self._busy_seconds, self._history[0]
        self._warn_if_costly(lost, busy, _LEAST_SHARE_OF_LIFETIME)
        self._warn_if_costly(lost - earlier["lost_seconds"], busy - earlier["busy_seconds"], _LEAST_SHARE_OF_RECENT)

    def stats(self) -> dict[str, float]:
        scheduler, totals, earlier = self._scheduler, self._totals(), self._history[0]
        pages, tables = scheduler.cache.pool, len(scheduler.limits.needs.windows)
        return {
            **totals,
            **{f"recent_{name}": total - earlier[name] for name, total in totals.items()},
            "finished_requests": self._tracker.finished_requests,
            "running_sequences": len(scheduler.running),
            "waiting_sequences": len(scheduler.waiting) + self._tracker.held_sequences,
            "draft_tokens": scheduler.drafts.drafted,
            "accepted_draft_tokens": scheduler.drafts.accepted,
            "preemptions": scheduler.preemptions,
            "reloaded_tokens": scheduler.cache.host.loaded_pages * PAGE // tables,
            "kv_used_tokens": (pages.size - pages.available) * PAGE // tables,
            "kv_capacity_tokens": pages.size * PAGE // tables,
            "kv_lost_seconds": self._lost_seconds,
        }

    def _warn_if_costly(self, lost: float, busy: float, least_share: float) -> None:
        if self._warns and lost > max(LEAST_LOSS_SECONDS, least_share * busy) and self._tokens >= _LEAST_TOKENS:
            self._warns = False
            logger.warning(
                "the KV cache is too small, which has cost about %.0f%% of the last %.1f s of work: sequences wait for "
                "room (preemptions: %d, tokens computed again: %d). Raise gpu_memory_utilization or "
                "kv_cache_bytes, and for episodes of several turns host_cache_bytes, or use more GPUs",
                100 * lost / busy,
                busy,
                self._scheduler.preemptions,
                self._scheduler.recomputed_tokens,
            )

    def _snapshot(self) -> dict[str, float]:
        return self._totals() | {"lost_seconds": self._lost_seconds}

    def _totals(self) -> dict[str, float]:
        return {
            "generated_tokens": self._tracker.generated_tokens,
            "prefill_tokens": self._scheduler.prefilled_tokens,
            "cached_tokens": self._scheduler.cached_tokens,
            "recomputed_tokens": self._scheduler.recomputed_tokens,
            "started_sequences": self._scheduler.started_sequences,
            "busy_seconds": self._busy_seconds,
            "queue_seconds": self._queue_seconds,
        }

    def _lost_share(self) -> float:
        """An estimate for the last round: its share of repeated tokens, or of the rows that had no room."""
        scheduler, tokens = self._scheduler, self._scheduler.prefilled_tokens + self._tracker.generated_tokens
        repeated = (scheduler.recomputed_tokens - self._recomputed) / max(tokens - self._tokens, 1)
        self._recomputed, self._tokens = scheduler.recomputed_tokens, tokens
        rows = len(scheduler.running) + scheduler.prefilled_tokens - self._prefilled[0]
        self._prefilled.append(scheduler.prefilled_tokens)
        wanted = min(len(scheduler.running) + len(scheduler.waiting), scheduler.limits.slots, _EFFICIENT_ROWS)
        return max(repeated, 1 - rows / wanted if scheduler.lacks_room and wanted else 0)
