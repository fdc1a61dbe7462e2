"""A replica's side of the protocol in `weight_sync/transaction.py`. It runs on rank 0, and owns the replica's state."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...common.deadline import Deadline, answer, in_thread
from ...common.failures import StepError
from ...common.rpc import Callee
from ...distributed.process_group import GroupInitInfo
from ...errors import PlacementError, RolloutError, WorkerDiedError
from ...weight_sync.broadcasts import Broadcasts
from ...weight_sync.replica_state import TORN, ReplicaState
from ...weight_sync.transaction import Change, LockGrant, ReceiveSpec, Sleep, TransactionApi, Update, Wake, record_of
from ..protocol import Command, Pause, Resume, Unpark
from .rank_transaction import CANCELLED, RankTransaction

logger = logging.getLogger(__name__)

_CATCH_UP_SECONDS = 600


class Records(Protocol):
    """What outlasts the replica's process."""

    def keep(self, topic: str, value: Any) -> object: ...

    def recall(self, topic: str) -> Any: ...


@dataclass
class _Transaction:
    id: str
    client_id: str
    deadline: Deadline
    expiry: threading.Timer
    change: Change | None = None
    paused: bool = False
    started: float = field(default_factory=time.perf_counter)


class Coordinator(TransactionApi):
    def __init__(
        self,
        ranks: Sequence[Callee],
        state: ReplicaState,
        has_staging: bool,
        post: Callable[[list[Command]], None],
        fail: Callable[[RolloutError], None],
    ) -> None:
        """`post` gives commands to the step loops of all `ranks`, and `fail` ends them."""
        self.state, self._ranks, self._has_staging, self._post, self._fail = state, ranks, has_staging, post, fail
        self.records: Records | None = None
        self.stats = {"weight_updates": 0, "last_update_seconds": 0.0, "last_update_stall_seconds": 0.0}
        self._changed = threading.Condition()
        self._current: _Transaction | None = None
        self._cancelled: deque[str] = deque(maxlen=4096)
        """The ids of transactions, and of clients that are gone."""

    def lock(self, txn_id: str, client_id: str, seconds: float) -> LockGrant:
        def cancelled() -> bool:
            return txn_id in self._cancelled or client_id in self._cancelled

        deadline = Deadline(seconds)
        with self._changed:
            if not self._changed.wait_for(lambda: self._current is None or cancelled(), seconds) or cancelled():
                raise StepError("timed out waiting for another update or sleep to end")
            state, stages = self.state, self._has_staging and not self.state.asleep
            calls = [rank.call(RankTransaction.begin, txn_id, deadline.left, state, stages) for rank in self._ranks]
            grant = LockGrant(state, stages, list(map(answer, calls)))
            expiry = threading.Timer(deadline.left + 1, self.cancel, [txn_id])
            expiry.daemon = True
            self._current = _Transaction(txn_id, client_id, deadline, expiry)
            expiry.start()
            return grant

    def prepare(self, txn_id: str, change: Change) -> None:
        txn = self._transaction(txn_id)
        if not isinstance(change, Update):
            self._reserve_memory(txn, change)
        with self._changed:
            self._transaction(txn_id).change = change
            self._pause(txn)
        if change.running:
            _await([rank.call(RankTransaction.await_pause, txn_id, change) for rank in self._ranks], txn.deadline)

    def receive(self, txn_id: str, update: Update, specs: list[ReceiveSpec]) -> None:
        def cancel_if_abandoned(call: Future[bool]) -> None:
            if not call.exception() and call.result():  # the sender hangs up after a commit too, which then stands
                in_thread(self.cancel, txn_id)

        txn = self._begin_receiving(txn_id, update)
        pairs = zip(self._ranks, specs, strict=True)
        calls = [rank.call(RankTransaction.receive, txn_id, update, spec) for rank, spec in pairs]
        for call in calls:
            call.add_done_callback(cancel_if_abandoned)
        _await(calls, txn.deadline)

    def join_group(self, txn_id: str, init_infos: list[GroupInitInfo]) -> None:
        deadline, pairs = self._transaction(txn_id).deadline, zip(self._ranks, init_infos, strict=True)
        _await([rank.call(RankTransaction.join_group, txn_id, init_info) for rank, init_info in pairs], deadline)

    def receive_broadcasts(self, txn_id: str, update: Update | None, broadcasts: Broadcasts, last: bool) -> str | None:
        txn = self._begin_receiving(txn_id, update) if update else self._transaction(txn_id)
        calls = [
            rank.call(RankTransaction.receive_broadcasts, txn_id, update, broadcasts, last) for rank in self._ranks
        ]
        _await(calls, txn.deadline)
        return next(filter(None, (call.result() for call in calls)), None)

    def leave_group(self, group_id: str) -> None:
        for call in [rank.call(RankTransaction.leave_group, group_id) for rank in self._ranks]:
            answer(call)

    def halt(self, txn_id: str) -> None:
        _await([rank.call(RankTransaction.halt, txn_id) for rank in self._ranks], self._transaction(txn_id).deadline)

    def commit(self, txn_id: str, change: Change) -> tuple[ReplicaState, float]:
        if isinstance(change, Update) and self._has_staging:
            self.prepare(txn_id, change)
        with self._changed:
            txn = self._transaction(txn_id)
            self._record(*record_of(change))  # first, so that no restart can come back to an older state unawares
            paused_at = self._commit_ranks(txn_id, change)
            now = time.perf_counter()
            if isinstance(change, Update):
                self.stats["weight_updates"] += 1
                self.stats.update(last_update_seconds=now - txn.started, last_update_stall_seconds=now - paused_at)
                self._end(txn, self.state.updated(change.version, change.epoch), change)
            elif isinstance(change, Sleep):
                self._end(txn, self.state.slept(change.keep_weights), change)
            else:
                self._end(txn, self.state.woken(), change)
            return self.state, now - paused_at

    def cancel(self, txn_id: str) -> None:
        """The id may also be that of a client which is gone."""
        with self._changed:
            self._cancelled.append(txn_id)
            self._changed.notify_all()
            if (txn := self._current) is None or txn_id not in (txn.id, txn.client_id):
                return
            try:
                torn = any(list(map(answer, [rank.call(RankTransaction.cancel, txn.id) for rank in self._ranks])))
                self._end(txn, self.state.lost_weights(TORN) if torn else self.state)
            except RolloutError as error:
                self._unlock(txn)
                self._fail(WorkerDiedError(f"a replica could not leave a failed update or sleep: {error}"))
            if self.state.has_weights and not self.state.epoch:
                self._record("receiving", False)

    def catch_up(self) -> None:
        if not self.records:
            return
        if update := self.records.recall("update"):
            self.hear_of(update[1])
        if bool(self.records.recall("sleep")) != self.state.asleep:
            self.lock(txn_id := uuid.uuid4().hex, txn_id, _CATCH_UP_SECONDS)
            try:
                change = Sleep(*sleep) if (sleep := self.records.recall("sleep")) else Wake()  # as it is by now
                self.prepare(txn_id, change)
                self.commit(txn_id, change)
            finally:
                self.cancel(txn_id)

    def hear_of(self, epoch: int) -> None:
        """Clients say with every call which update is the latest that they know of."""
        if epoch > self.state.latest_epoch:
            with self._changed:
                if (txn := self._current) and txn.change and txn.change.running:
                    self.state = self.state.heard_of(epoch)
                    self._pause(txn)  # its commit may be on the way, so requests wait to see
                else:
                    self.set_state(self.state.heard_of(epoch))

    def set_state(self, state: ReplicaState, change: Change | None = None) -> None:
        """The step loops get it too, and go on if they were paused."""
        if state.not_ready_reason not in (None, self.state.not_ready_reason):
            logger.info(state.not_ready_reason)
        self.state = state
        self._post([Resume(state, change)])

    def close(self) -> None:
        if txn := self._current:
            self.cancel(txn.id)

    def _transaction(self, txn_id: str) -> _Transaction:
        if (txn := self._current) is None or txn.id != txn_id:
            raise StepError(CANCELLED)
        return txn

    def _begin_receiving(self, txn_id: str, update: Update) -> _Transaction:
        with self._changed:
            txn = self._transaction(txn_id)
            txn.change = update
            if not self.state.epoch:  # after a first update, no restart serves the loader's weights anyway
                self._record("receiving", True)
            return txn

    def _reserve_memory(self, txn: _Transaction, change: Sleep | Wake) -> None:
        """Parked pages, which a sleep would drop anyway, go first if the weights have no room beside them."""

        def on_all_ranks(method: Callable[..., None], *args: Any) -> None:
            _await([rank.call(method, txn.id, *args) for rank in self._ranks], txn.deadline)

        try:
            on_all_ranks(RankTransaction.reserve_memory, change)
        except PlacementError:
            if isinstance(change, Wake):
                raise
            with self._changed:  # so that it cannot follow the `Resume` of a cancel
                self._post([Unpark(self._transaction(txn.id).id)])
            on_all_ranks(RankTransaction.await_unpark)
            on_all_ranks(RankTransaction.reserve_memory, change)

    def _pause(self, txn: _Transaction) -> None:
        if txn.change and txn.change.running and not txn.paused:
            txn.paused = True
            self._post([Pause(txn.change.running, txn.id)])

    def _commit_ranks(self, txn_id: str, change: Change) -> float:
        """Returns since when the step loop has stood still."""
        calls = [rank.call(RankTransaction.commit, txn_id, change) for rank in self._ranks]
        try:
            return list(map(answer, calls))[0]  # noqa: RUF015
        except RolloutError as error:
            if isinstance(change, Update):  # the cancel that follows finds the weights torn
                raise
            what = "fall asleep" if isinstance(change, Sleep) else "wake"
            self._fail(failure := WorkerDiedError(f"a replica could not {what}: {error}"))  # its memory is unknown
            raise failure from error

    def _end(self, txn: _Transaction, state: ReplicaState, change: Change | None = None) -> None:
        self._unlock(txn)
        self.set_state(state, change)

    def _unlock(self, txn: _Transaction) -> None:
        txn.expiry.cancel()
        self._current = None
        self._changed.notify_all()

    def _record(self, topic: str, value: Any) -> None:
        if self.records:
            self.records.keep(topic, value)


def _await(calls: list[Future], deadline: Deadline) -> None:
    try:
        Deadline(deadline.left + 2).results(calls, "a rank")  # a rank's own error says more, and is due first
    except TimeoutError as error:
        raise StepError(str(error)) from None
