"""A replica's side of an update, a sleep or a wake: one at a time, ended by its deadline whatever the caller does."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ...common.deadline import Deadline, answer, in_thread
from ...common.failures import StepError
from ...errors import RolloutError, WorkerDiedError
from ...weight_sync.transaction import LockGrant, Replica
from ...weight_sync.transfer import ReceiveSpec
from ..protocol import Command, Pause, Resume, Sleep, Wake
from .offload import WeightOffloader
from .rank_transaction import CANCELLED

logger = logging.getLogger(__name__)

_TORN = "a weight update failed after it had begun to write; a full update_weights makes the engine usable again"
_BEHIND = "this replica has been restarted or has missed a weight update; it serves again after a full update_weights"
_DROPPED = "the engine has slept with keep_weights=False; it serves again after a full update_weights"


@dataclass
class _Transaction:
    txn_id: str
    link_id: str
    deadline: Deadline
    expiry: threading.Timer
    running: str | None = None
    """What becomes of earlier requests, once that is known."""
    pausing: bool = False
    started: float = field(default_factory=time.perf_counter)


class Coordinator:
    """Commits are numbered by `epoch`, across all replicas. One that hears of a commit which it lacks stops serving."""

    def __init__(
        self,
        ranks: list[Replica],
        offloader: WeightOffloader,
        post: Callable[[list[Command]], None],
        fail: Callable[[RolloutError], None],
        has_weights: bool,
    ) -> None:
        """`post` gives commands to the cores of all `ranks`, and `fail` ends them. `offloader` is the first rank's."""
        self._ranks, self._offloader, self._post, self._fail = ranks, offloader, post, fail
        self._turn = threading.Condition()
        self._current: _Transaction | None = None
        self._cancelled: deque[str] = deque(maxlen=4096)
        """Tickets, and the ids of links whose clients are gone."""
        self.remember: Callable[[str, Any], None] = lambda topic, value: None
        """Keeps what a restart must know."""
        # The core learns of these a moment later, with the command that resumes it.
        self.version, self.has_weights, self.asleep = 0, has_weights, False
        self.epoch = self.latest_epoch = 0
        self.stats = {"weight_updates": 0, "last_update_seconds": 0.0, "last_update_stall_seconds": 0.0}

    @property
    def serving(self) -> bool:
        return self.has_weights and not self.asleep

    def hear_of(self, epoch: int) -> None:
        if epoch > self.latest_epoch:
            with self._turn:
                self.latest_epoch = max(self.latest_epoch, epoch)
                if self.epoch < epoch and self._current and self._current.running:
                    self._begin_pause(self._current)  # the commit may be on its way, so requests wait for that
                else:
                    self._not_ready_reason_if_behind()

    def missed(self, version: int, epoch: int, reason: str = _BEHIND) -> None:
        """Take over the label of weights that this replica had in an earlier life, and no longer has."""
        self.version, self.latest_epoch = version, epoch
        self._not_ready_reason(reason)

    def claim(self, txn_id: str, link_id: str, seconds: float) -> LockGrant:
        def cancelled() -> bool:
            return txn_id in self._cancelled or link_id in self._cancelled

        deadline = Deadline(seconds)
        with self._turn:
            if not self._turn.wait_for(lambda: self._current is None or cancelled(), seconds) or cancelled():
                raise StepError("timed out waiting for another update or sleep to end")
            receivers = self._ask_ranks("enter", txn_id, deadline.left)
            expiry = threading.Timer(deadline.left + 1, self.cancel, [txn_id])
            expiry.daemon = True
            self._current = _Transaction(txn_id, link_id, deadline, expiry)
            expiry.start()
            return LockGrant(
                self.version, self.epoch, self.latest_epoch, self.has_weights, self._offloader.stages, receivers
            )

    def pause(self, txn_id: str, running: str) -> None:
        with self._turn:
            current = self._transaction(txn_id)
            current.running = running
            self._begin_pause(current)
        _await(self._call_ranks("await_pause", txn_id, running), current.deadline)

    def receive_update(self, txn_id: str, specs: list[ReceiveSpec]) -> None:
        """Lasts until the sender hangs up. If it does so before its commit, it has died or given up."""

        def cancel_if_abandoned(call: Future) -> None:
            if not call.exception() and call.result():
                in_thread(self.cancel, txn_id)

        with self._turn:
            current = self._transaction(txn_id)
            current.running = specs[0].running
            if not self.epoch:  # after a commit, no restart serves the loader's weights anyway
                self.remember("updating", True)
            if not self._offloader.stages:
                self._begin_pause(current)
        calls = [rank.call("receive", txn_id, own) for rank, own in zip(self._ranks, specs, strict=True)]
        for call in calls:
            call.add_done_callback(cancel_if_abandoned)
        _await(calls, current.deadline)

    def halt_update(self, txn_id: str) -> None:
        deadline = self._transaction(txn_id).deadline
        _await(self._call_ranks("halt", txn_id) + self._call_ranks("check_alive"), deadline)

    def commit_update(self, txn_id: str, version: int, epoch: int) -> tuple[float, bool]:
        """Returns for how long generation stood still, and whether the replica serves."""
        current = self._transaction(txn_id)
        self.remember("commit", (version, epoch))  # first, so that no restart can come back to older weights unawares
        if self._offloader.stages:
            self.pause(txn_id, current.running or "wait")
        with self._turn:
            self._transaction(txn_id)
            paused_at = self._ask_ranks("adopt", txn_id)[0]
            self.version, self.epoch, self.has_weights = version, epoch, True
            self.latest_epoch = max(self.latest_epoch, epoch)
            self._end(current, Resume(version))
            now = time.perf_counter()
            self.stats["weight_updates"] += 1
            self.stats["last_update_seconds"] = now - current.started
            self.stats["last_update_stall_seconds"] = now - paused_at
            return now - paused_at, self.serving

    def prepare_sleep(self, txn_id: str, keep_weights: bool, running: str) -> None:
        if keep_weights and self.has_weights:
            _await(self._call_ranks("find_host_memory", txn_id), self._transaction(txn_id).deadline)
        self.pause(txn_id, running)

    def commit_sleep(self, txn_id: str, keep_weights: bool, running: str) -> bool:
        with self._turn:
            current = self._transaction(txn_id)
            self.remember("sleep", {"keep_weights": keep_weights})
            self._change_ranks("fall_asleep", txn_id, keep_weights and self.has_weights)
            self.asleep, self.has_weights = True, self.has_weights and keep_weights
            self._end(current, Sleep(running, None if keep_weights else _DROPPED))
            return self.serving

    def prepare_wake_up(self, txn_id: str) -> None:
        _await(self._call_ranks("find_device_memory", txn_id), self._transaction(txn_id).deadline)

    def commit_wake_up(self, txn_id: str) -> bool:
        with self._turn:
            current = self._transaction(txn_id)
            self.remember("sleep", None)
            self._change_ranks("wake", txn_id)
            self.asleep = False
            self._end(current, Wake())
            return self.serving

    def cancel(self, txn_id: str) -> None:
        with self._turn:
            self._cancelled.append(txn_id)
            self._turn.notify_all()
            if (current := self._current) is None or current.txn_id != txn_id:
                return
            try:
                torn = any(self._ask_ranks("abandon", txn_id))
                self.has_weights = self.has_weights and not torn
                if self.has_weights and not self.epoch:
                    self.remember("updating", False)
                self._end(current, Resume(not_ready_reason=_TORN if torn else self._note_if_behind()))
            except RolloutError as error:
                self._release(current)
                self._fail(WorkerDiedError(f"a replica could not leave a failed update or sleep: {error}"))

    def cancel_claims(self, link_id: str) -> None:
        with self._turn:
            self._cancelled.append(link_id)
            self._turn.notify_all()
            if (current := self._current) and current.link_id == link_id:
                self.cancel(current.txn_id)

    def close(self) -> None:
        if current := self._current:
            self.cancel(current.txn_id)

    def _transaction(self, txn_id: str) -> _Transaction:
        if (current := self._current) is None or current.txn_id != txn_id:
            raise StepError(CANCELLED)
        return current

    def _call_ranks(self, method: str, *args: Any) -> list[Future]:
        return [rank.call(method, *args) for rank in self._ranks]

    def _ask_ranks(self, method: str, *args: Any) -> list[Any]:
        return [answer(call) for call in self._call_ranks(method, *args)]

    def _change_ranks(self, method: str, *args: Any) -> None:
        """After a failure nobody knows which memory is mapped, so the replica ends."""
        try:
            self._ask_ranks(method, *args)
        except RolloutError as error:
            self._fail(failure := WorkerDiedError(f"a replica could not {method.replace('_', ' ')}: {error}"))
            raise failure from error

    def _begin_pause(self, current: _Transaction) -> None:
        if current.running and not current.pausing:
            current.pausing = True
            self._post([Pause(current.running, current.txn_id)])

    def _end(self, current: _Transaction, command: Command) -> None:
        self._release(current)
        self._post([command])
        self._not_ready_reason_if_behind()

    def _release(self, current: _Transaction) -> None:
        current.expiry.cancel()
        self._current = None
        self._turn.notify_all()

    def _note_if_behind(self) -> str | None:
        behind = self.has_weights and self.epoch < self.latest_epoch
        self.has_weights = self.has_weights and not behind
        return _BEHIND if behind else None

    def _not_ready_reason_if_behind(self) -> None:
        if reason := self._note_if_behind():
            self._not_ready_reason(reason)

    def _not_ready_reason(self, reason: str) -> None:
        logger.info(reason)
        self.has_weights = False
        self._post([Resume(not_ready_reason=reason)])


def _await(calls: list[Future], deadline: Deadline) -> None:
    try:
        Deadline(deadline.left + 2).results(calls, "a rank")  # a rank's own error says more, and is due first
    except TimeoutError as error:
        raise StepError(str(error)) from None
