"""A replica's side of a weight update: one transaction at a time, ended by its deadline whatever the trainer does."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..errors import RolloutError, WeightSyncError
from ..weight_sync.buckets import Bucket
from ..weight_sync.deadline import Deadline, Replica
from ..weight_sync.manifest import Piece
from ..weight_sync.transfer import Claim
from ..weight_sync.transports import Invitation
from .intake import CANCELLED
from .link import answer
from .messages import Command, Pause, Resume

logger = logging.getLogger(__name__)

_TORN = "a weight update failed after it had begun to write; a full update_weights makes the engine usable again"
_BEHIND = "this replica has been restarted or has missed a weight update; it serves again after a full update_weights"


@dataclass
class _Transaction:
    ticket: str
    partial: bool
    deadline: Deadline
    expiry: threading.Timer
    pausing: bool = False
    paused_at: float = 0.0
    started: float = field(default_factory=time.perf_counter)


class Updates:
    """Commits are numbered by `epoch`, across all replicas. One that hears of a commit which it lacks stops serving."""

    def __init__(self, ranks: list[Replica], post: Callable[[list[Command]], None], whole: bool) -> None:
        """`post` gives commands to the cores of all `ranks`."""
        self._ranks, self._post = ranks, post
        self._turn = threading.Condition()
        self._current: _Transaction | None = None
        self._cancelled: deque[str] = deque(maxlen=256)
        # The core learns of these a moment later, with the command that resumes it.
        self.version, self.whole = 0, whole
        self.epoch = self.latest_epoch = 0
        self.stats = {"weight_updates": 0, "last_update_seconds": 0.0, "last_update_stall_seconds": 0.0}

    def hear_of(self, epoch: int) -> None:
        if epoch > self.latest_epoch:
            with self._turn:
                self.latest_epoch = max(self.latest_epoch, epoch)
                # While it is paused, the commit may be on its way, and requests wait for that.
                if self.whole and self.epoch < epoch and not (self._current and self._current.pausing):
                    self._doubt(_BEHIND)

    def missed(self, version: int, epoch: int, reason: str = _BEHIND) -> None:
        """Take over the label of weights that this replica had in an earlier life, and no longer has."""
        self.version, self.latest_epoch = version, epoch
        self._doubt(reason)

    def claim_update(self, ticket: str, partial: bool, seconds: float) -> Claim:
        deadline = Deadline(seconds)
        with self._turn:
            free = self._turn.wait_for(lambda: self._current is None or ticket in self._cancelled, seconds)
            if not free or ticket in self._cancelled:
                raise WeightSyncError("weight update failed: timed out waiting for another update to end")
            receivers = [answer(call) for call in self._call_ranks("open_intake", ticket, deadline.left)]
            expiry = threading.Timer(deadline.left + 1, self.cancel_update, [ticket])
            expiry.daemon = True
            self._current = _Transaction(ticket, partial, deadline, expiry)
            expiry.start()
            return Claim(self.version, self.epoch, self.latest_epoch, self.whole, receivers)

    def join_channels(self, ticket: str, invitations: list[Invitation]) -> None:
        deadline = self._transaction(ticket).deadline
        _await(
            [rank.call("tune_in", ticket, own) for rank, own in zip(self._ranks, invitations, strict=True)], deadline
        )

    def pause_for_update(self, ticket: str, running: str) -> None:
        with self._turn:
            update = self._transaction(ticket)
            if not update.pausing:
                update.pausing = True
                self._post([Pause(running, ticket)])
        _await(self._call_ranks("await_pause", ticket, running), update.deadline)
        update.paused_at = update.paused_at or time.perf_counter()

    def receive_bucket(self, ticket: str, number: int, pieces: list[Piece]) -> None:
        deadline = self._transaction(ticket).deadline
        _await(self._call_ranks("take_broadcast", ticket, number, pieces), deadline)

    def write_bucket(self, ticket: str, number: int, bucket: Bucket) -> None:
        deadline = self._transaction(ticket).deadline
        _await(self._call_ranks("take_bucket", ticket, number, bucket), deadline)

    def drop_channels(self, ticket: str) -> None:
        deadline = self._transaction(ticket).deadline
        _await(self._call_ranks("halt", ticket, False) + self._call_ranks("check_alive"), deadline)

    def commit_update(self, ticket: str, version: int, epoch: int) -> float:
        """Returns for how long generation stood still."""
        update = self._transaction(ticket)
        if not update.partial:
            _await(self._call_ranks("require_coverage", ticket), update.deadline)
        with self._turn:
            self._transaction(ticket)
            now = time.perf_counter()
            self.version, self.epoch, self.whole = version, epoch, True
            self.latest_epoch = max(self.latest_epoch, epoch)
            self.stats["weight_updates"] += 1
            self.stats["last_update_seconds"] = now - update.started
            self.stats["last_update_stall_seconds"] = now - update.paused_at
            self._end(update)
            self._post([Resume(version)])
            return now - update.paused_at

    def cancel_update(self, ticket: str) -> None:
        with self._turn, contextlib.suppress(RolloutError):  # a replica that has ended has nothing to undo
            self._cancelled.append(ticket)
            self._turn.notify_all()
            if (update := self._current) is None or update.ticket != ticket:
                return
            self._end(update)
            if any([answer(call) for call in self._call_ranks("halt", ticket, True)]):
                self._doubt(_TORN)
            elif self.whole and self.epoch < self.latest_epoch:
                self._doubt(_BEHIND)
            else:
                self._post([Resume()])

    def close(self) -> None:
        if update := self._current:
            self.cancel_update(update.ticket)

    def _transaction(self, ticket: str) -> _Transaction:
        if (update := self._current) is None or update.ticket != ticket:
            raise WeightSyncError(CANCELLED)
        return update

    def _call_ranks(self, method: str, *args: Any) -> list[Any]:
        return [rank.call(method, *args) for rank in self._ranks]

    def _end(self, update: _Transaction) -> None:
        update.expiry.cancel()
        self._current = None
        self._turn.notify_all()

    def _doubt(self, reason: str) -> None:
        logger.info(reason)
        self.whole = False
        self._post([Resume(doubt=reason)])


def _await(calls: list[Any], deadline: Deadline) -> None:
    try:
        Deadline(deadline.left + 1).results(calls, "a rank")  # a rank's own error says more, and is due first
    except TimeoutError as error:
        raise WeightSyncError(f"weight update failed: {error}") from None
