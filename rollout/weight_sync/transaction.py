"""The protocol by which an update, a sleep or a wake changes the replicas. None commits until all have got ready.

1. `lock`: the caller gets each replica to itself, until it commits, cancels, dies or passes its deadline.
2. `prepare`: each replica gets the memory that the change needs, and pauses between two steps.
3. `receive`, for an update: the weights arrive. A replica that stages them pauses only after this step.
4. `commit`: each replica takes its new state, and resumes.

A failure before the commit ends in `cancel`, and the replicas resume as they were. If an update has begun to overwrite
the live weights by then, they refuse requests until the next full update. So does a replica that misses the commit.

A trainer that speaks vLLM's protocol broadcasts the weights itself. The workers enter its group with `join_group`, and
step 3 is then any number of `receive_broadcasts`. `broadcast_update.py` runs those.

`TransactionApi` is a replica's side, which `engine/worker/coordinator.py` implements. `Transaction` is the caller's.
"""

import socket
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from ..common.deadline import Deadline
from ..common.rpc import Callee, Result, WorkerHandle
from ..distributed.process_group import GroupInitInfo
from ..errors import WorkerDiedError
from .broadcasts import Broadcasts
from .control_socket import Address
from .replica_state import ReplicaState
from .transports import Receiver


@dataclass(frozen=True)
class Update:
    running: str
    partial: bool
    version: int
    epoch: int
    keep_cache: bool = False


@dataclass(frozen=True)
class Sleep:
    running: str
    keep_weights: bool


@dataclass(frozen=True)
class Wake:
    running = None


Change = Update | Sleep | Wake
"""`running` says what becomes of the requests under way: "wait", "keep" or "abort"."""


def record_of(change: Change) -> tuple[str, Any]:
    """What a replica must know of the change after a restart, as a topic and a value."""
    if isinstance(change, Update):
        return "update", [change.version, change.epoch]
    return "sleep", [change.running, change.keep_weights] if isinstance(change, Sleep) else None


class LockGrant(NamedTuple):
    state: ReplicaState
    stages: bool
    """Whether it would go on generating while an update arrives."""
    receivers: list[Receiver]


class ReceiveSpec(NamedTuple):
    """What one rank needs to receive an update."""

    sender: Address | socket.socket
    number: int
    """By which the sender knows this rank."""
    capacity: int
    carrier: GroupInitInfo | bytes | torch.Tensor
    """A group to join, the IPC handle of the sender's buffers, or those buffers."""


class TransactionApi(Protocol):
    def lock(self, txn_id: str, client_id: str, seconds: float) -> LockGrant: ...

    def prepare(self, txn_id: str, change: Change) -> None: ...

    def receive(self, txn_id: str, update: Update, specs: list[ReceiveSpec]) -> None:
        """Lasts until the sender hangs up. If it does so before its commit, it has died or given up."""

    def join_group(self, txn_id: str, init_infos: list[GroupInitInfo]) -> None:
        """The ranks stay in the trainer's group after the transaction, until it fails or they join another."""

    def receive_broadcasts(self, txn_id: str, update: Update | None, broadcasts: Broadcasts, last: bool) -> str | None:
        """Returns what is wrong with the weights, if anything. Without an `update`, they are thrown away."""

    def leave_group(self, group_id: str) -> None:
        """Needs no lock."""

    def halt(self, txn_id: str) -> None:
        """End `receive`, so that it can begin again without a peer that has died."""

    def commit(self, txn_id: str, change: Change) -> tuple[ReplicaState, float]:
        """Prepares first, if need be. Returns the new state, and for how many seconds generation stood still."""

    def cancel(self, txn_id: str) -> None: ...

    def catch_up(self) -> None:
        """Take in the changes that were recorded for this replica while it could not be reached."""


class Target(Callee):
    """A client's connection to one replica. Its calls fail as soon as the replica counts as lost."""

    index: int
    worker: WorkerHandle


class Transaction:
    """It goes on without replicas that die, and raises `WorkerDiedError` only if none is left."""

    def __init__(self, deadline: Deadline) -> None:
        self.grants: dict[Target, LockGrant] = {}
        self.deadline, self.id = deadline, uuid.uuid4().hex
        self._targets: list[Target] = []

    @property
    def receivers(self) -> list[Receiver]:
        return [receiver for grant in self.grants.values() for receiver in grant.receivers]

    @property
    def newest_state(self) -> ReplicaState:
        return max((grant.state for grant in self.grants.values()), key=lambda state: (state.latest_epoch, state.epoch))

    def lock(self, targets: Iterable[Target]) -> None:
        """One after the other, in an order that all callers share, so that no two wait for each other."""
        self._targets = sorted(targets, key=lambda target: target.worker.id)
        for target in self._targets:
            call = target.call(TransactionApi.lock, self.id, target.id, self.deadline.left)
            try:
                self.grants |= self._answers({target: call}, "another update or sleep to end")
            except WorkerDiedError:
                if target is self._targets[-1]:
                    raise

    def prepare(self, change: Change, which: Callable[[LockGrant], bool] = lambda _: True) -> None:
        chosen = [target for target, grant in self.grants.items() if which(grant)]
        calls = {target: target.call(TransactionApi.prepare, self.id, change) for target in chosen}
        self._answers(calls, "the workers to get ready" + (f" (running={change.running!r})" if change.running else ""))

    def receive(self, update: Update, specs: Iterator[ReceiveSpec]) -> list[Future]:
        """Does not wait. There is a spec for each of the `receivers`, and `transfer.py` sends them the weights."""
        shares = {target: [next(specs) for _ in grant.receivers] for target, grant in self.grants.items()}
        return [target.call(TransactionApi.receive, self.id, update, share) for target, share in shares.items()]

    def join_group(self, init_infos: Iterator[GroupInitInfo]) -> list[Future]:
        """Does not wait. There is an init info for each of the `receivers`."""
        shares = {target: [next(init_infos) for _ in grant.receivers] for target, grant in self.grants.items()}
        return [target.call(TransactionApi.join_group, self.id, share) for target, share in shares.items()]

    def receive_broadcasts(self, update: Update | None, broadcasts: Broadcasts, last: bool = False) -> list[Future]:
        """Does not wait."""
        return [each.call(TransactionApi.receive_broadcasts, self.id, update, broadcasts, last) for each in self.grants]

    def halt(self) -> None:
        calls = {target: target.call(TransactionApi.halt, self.id) for target in self.grants}
        self._answers(calls, "the workers to leave a broken group")

    def commit(self, change: Change) -> tuple[dict[str, ReplicaState], float]:
        """Returns the new states by the replicas' ids, and the longest time for which one stood still."""
        self.deadline = Deadline(self.deadline.left + 1)  # a commit cannot be taken back, so it gets a moment more
        calls = {target: target.call(TransactionApi.commit, self.id, change) for target in self.grants}
        try:
            answers = self._answers(calls, "the commit, which may yet take effect")
        finally:
            for absent in (target.worker for target in self._targets if target not in self.grants):
                absent.record(*record_of(change))
                absent.call(TransactionApi.catch_up)  # in case it is back already
        self._targets = []
        return {target.worker.id: state for target, (state, _) in answers.items()}, max(s for _, s in answers.values())

    def cancel(self) -> None:
        """Does nothing after a commit."""
        targets, self._targets = self._targets, []
        futures.wait(self.dismiss(targets), timeout=2)

    def dismiss(self, targets: list[Target]) -> list[Future]:
        """Go on without these. Even one that counts as lost is told, since it may wake up and find its lock."""
        self.grants = {target: grant for target, grant in self.grants.items() if target not in targets}
        return [target.worker.call(TransactionApi.cancel, self.id) for target in targets]

    def _answers(self, calls: dict[Target, Future[Result]], what: str) -> dict[Target, Result]:
        answers = {}
        for target, call in calls.items():
            try:
                (answers[target],) = self.deadline.results([call], what)
            except WorkerDiedError:
                self.dismiss([target])
                if not self.grants:
                    raise
        return answers
