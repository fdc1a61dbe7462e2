"""The caller's side of a transaction: it claims the replicas, and goes on without those that die."""

import uuid
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from ..common.deadline import Deadline
from ..errors import WorkerDiedError
from .transports import Receiver


class LockGrant(NamedTuple):
    """A replica's answer when it is a caller's turn."""

    version: int
    epoch: int
    latest_epoch: int
    """The latest that it has heard of."""
    has_weights: bool
    """Whether they are all there and of one version, awake or asleep."""
    stages: bool
    """Whether it would go on generating while an update arrives."""
    receivers: list[Receiver]


class Replica(Protocol):
    """A worker, in this process or behind Ray. To a client, that of rank 0 stands for the replica."""

    id: str
    """The same for every handle on it, and after a restart."""

    def call(self, method: str, *args: Any) -> Future:
        """Start a method of `Worker`, `Coordinator` or `RankTransaction`. Calls may run at once and in any order."""

    def leave_note(self, topic: str, value: Any) -> None:
        """Record a change that it took no part in, where it will look when it is back."""


class Target(Protocol):
    """A link to a replica, whose calls fail once it is taken for lost."""

    id: str
    index: int
    replica: Replica

    def call(self, method: str, *args: Any) -> Future: ...


class Transaction:
    def __init__(self, deadline: Deadline) -> None:
        self.claims: dict[Target, LockGrant] = {}
        self.deadline, self.txn_id = deadline, uuid.uuid4().hex
        self._tried: list[Target] = []

    def claim(self, targets: list[Target]) -> None:
        """Wait for the turn of all that are alive. Raises if none is."""
        waiting = self._tried = sorted(targets, key=lambda target: target.replica.id)
        while waiting:
            # Whoever holds the first replica gets the others, so two callers cannot each hold some.
            batch, waiting = (waiting, []) if self.claims else (waiting[:1], waiting[1:])
            calls = {target: target.call("claim", self.txn_id, target.id, self.deadline.left) for target in batch}
            try:
                self.claims |= self._answers(calls, "another update or sleep to end")
            except WorkerDiedError:
                if not self.claims and not waiting:
                    raise

    def ask(self, what: str, method: str, *args: Any) -> dict[Target, Any]:
        """The answers of the claimed replicas that are still alive. Raises if none is."""
        return self._answers({target: target.call(method, self.txn_id, *args) for target in self.claims}, what)

    def commit(self, method: str, *args: Any) -> dict[Target, Any]:
        """Like `ask`, but a commit cannot be taken back, so it gets a moment more."""
        self.deadline = Deadline(self.deadline.left + 1)
        return self.ask("the commit, which may yet take effect", method, *args)

    def dismiss(self, targets: list[Target]) -> list[Future]:
        """Even one that is taken for lost is told, since it may wake up and find the claim."""
        self.claims = {target: claim for target, claim in self.claims.items() if target not in targets}
        return [target.replica.call("cancel", self.txn_id) for target in targets]

    def cancel(self) -> None:
        tried, self._tried = self._tried, []
        futures.wait(self.dismiss(tried), timeout=2)

    def _answers(self, calls: dict[Target, Future], what: str) -> dict[Target, Any]:
        answers = {}
        for left, (target, call) in zip(reversed(range(len(calls))), calls.items(), strict=True):
            try:
                (answers[target],) = self.deadline.results([call], what)
            except WorkerDiedError:
                self.dismiss([target])
                if not answers and not left:
                    raise
        return answers
