"""Updates whose weights come straight from a trainer's own broadcasts, as in vLLM's protocol.

Every worker is a rank of the trainer's group. This process is not: it runs the transaction, and tells the workers what
the trainer has announced.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch

from ..common.deadline import Deadline, raise_failed
from ..common.failures import BadWeightError, StepError
from ..distributed.process_group import GroupInitInfo
from ..weights.coverage import Coverage
from ..weights.manifest import Manifest
from .broadcasts import Broadcasts
from .replica_state import ReplicaState
from .transaction import LockGrant, Target, Transaction, TransactionApi, Update

_LEAVE_SECONDS = 3
_NO_CHANGE = Update("keep", partial=True, version=0, epoch=0)
"""Is prepared, to pause a replica, and never committed."""


class BroadcastGroup:
    """The workers in a trainer's group. `watch` raises once there is no point in waiting for that trainer."""

    def __init__(self, first: GroupInitInfo, workers: int, watch: Callable[[], None]) -> None:
        """The `workers` take the ranks from `first.rank` on."""
        self._first, self._workers, self._watch = first, workers, watch
        self._members: list[Target] = []

    def join(self, targets: Sequence[Target], deadline: Deadline) -> None:
        with _only_cancelled(deadline) as transaction:
            transaction.lock(targets)
            if (found := len(transaction.receivers)) != self._workers:
                raise StepError(f"{self._workers} workers were to join the trainer's group, but {found} are alive")
            self._members = list(transaction.grants)
            transaction.prepare(_NO_CHANGE, _has_own_group)
            ranks = (self._first._replace(rank=self._first.rank + number) for number in range(found))
            self.wait(transaction.join_group(ranks), deadline, "the trainer's group to form")

    def lock(self, transaction: Transaction, targets: Sequence[Target]) -> None:
        """A replica that was absent when the group formed is left out, and so misses the update."""
        transaction.lock(targets)
        grants, name = transaction.grants, self._first.id
        transaction.dismiss([each for each in grants if any(name not in to.channels for to in grants[each].receivers)])
        if len(transaction.receivers) != self._workers:
            raise ConnectionError("a worker has been lost, or has left the trainer's group")

    def discard(self, broadcasts: Broadcasts, targets: Sequence[Target], deadline: Deadline) -> None:
        """Receive what has been refused. The trainer sends it before it reads the refusal, and would wait for ever."""
        with _only_cancelled(deadline) as transaction:
            self.lock(transaction, targets)
            transaction.prepare(_NO_CHANGE, _has_own_group)
            self.wait(transaction.receive_broadcasts(None, broadcasts), deadline, "the trainer's broadcasts")

    def leave(self) -> None:
        calls = [member.worker.call(TransactionApi.leave_group, self._first.id) for member in self._members]
        futures.wait(calls, _LEAVE_SECONDS)

    def wait(self, calls: list[Future], deadline: Deadline, what: str) -> list[Any]:
        """The group cannot go on without a replica, so the first failure ends the wait."""

        def watch() -> None:
            self._watch()
            raise_failed(calls)

        deadline.poll(lambda: all(call.done() for call in calls), what, watch)
        return [call.result() for call in calls]


class BroadcastUpdate:
    """One full update, which may take many calls. After any error it must be cancelled.

    Such trainers send only parameters. So weights that are buffers may be left out, if the replicas have real ones.
    """

    def __init__(self, group: BroadcastGroup, manifest: Manifest, deadline: Deadline) -> None:
        self.deadline = deadline
        self._group, self._manifest, self._coverage = group, manifest, Coverage(manifest)
        self._transaction = Transaction(deadline)

    def begin(self, targets: Sequence[Target]) -> None:
        self._group.lock(self._transaction, targets)
        newest = self._transaction.newest_state
        states = [grant.state for grant in self._transaction.grants.values()]
        keeps_buffers = bool(self._manifest.buffers) and all(each.has_weights and not each.random for each in states)
        self._update = Update("keep", partial=keeps_buffers, version=newest.version + 1, epoch=newest.latest_epoch + 1)

    def admit(self, broadcasts: Broadcasts) -> None:
        """Check the names, dtypes and shapes, before any of these tensors is received."""
        for name, dtype, shape in broadcasts.tensors:
            if found := self._manifest.identify((name, torch.empty(shape, dtype=dtype, device="meta"))):
                self._coverage.admit(*found)

    def receive(self, broadcasts: Broadcasts, last: bool = False) -> None:
        """After a `BadWeightError` the group is still sound, and after any other error it is not."""
        self._transaction.prepare(self._update, lambda grant: not grant.stages or _has_own_group(grant))
        calls = self._transaction.receive_broadcasts(self._update, broadcasts, last)
        if fault := next(filter(None, self._group.wait(calls, self.deadline, "the trainer's broadcasts")), None):
            raise BadWeightError(fault)

    def commit(self, version: int | None) -> tuple[int, dict[str, ReplicaState]]:
        """Returns the version, and the new states by the replicas' ids."""
        for buffer in filter(None, map(self._manifest.locate, self._manifest.buffers if self._update.partial else ())):
            self._coverage.add(buffer)
        self._coverage.require_all()
        self.receive(Broadcasts([]), last=True)
        update = self._update if version is None else dataclasses.replace(self._update, version=version)
        return update.version, self._transaction.commit(update)[0]

    def cancel(self) -> None:
        """Does nothing after a commit."""
        self._transaction.cancel()


@contextmanager
def _only_cancelled(deadline: Deadline) -> Iterator[Transaction]:
    """A transaction that changes nothing, and only keeps others out."""
    transaction = Transaction(deadline)
    try:
        yield transaction
    finally:
        transaction.cancel()


def _has_own_group(grant: LockGrant) -> bool:
    """Then it must pause while the trainer's is at work, since two NCCL groups on the same GPUs can deadlock."""
    return len(grant.receivers) > 1
