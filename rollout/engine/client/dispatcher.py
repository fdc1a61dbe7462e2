"""Gives jobs to replicas, and holds their futures until they are answered. What one cannot serve goes to another."""

import contextlib
import logging
import threading
from concurrent.futures import InvalidStateError
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...common.interrupts import deferring_interrupts
from ...errors import NotReadyError, RolloutError, WorkerDiedError, fresh_copy
from ..limits import require_queue_room
from ..protocol import Abort, Add, Command, Outcome, Request, Sample
from .future import RequestFuture
from .input_processor import Job
from .replica_client import ReplicaClient
from .replica_set import ReplicaSet
from .router import Router

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Pending:
    job: Job
    future: RequestFuture
    link: ReplicaClient | None = None
    accepted: bool = False
    """Whether any replica that it was sent to was serving then."""
    losses: int = 0
    aborted: bool = False


class Dispatcher:
    def __init__(self, replica_set: ReplicaSet, first_choice: int) -> None:
        """`first_choice` is the replica that is preferred among equally busy ones."""
        self._replica_set, self._first_choice = replica_set, first_choice
        self._lock = threading.RLock()
        self._next_number = 0
        self._pending: dict[int, _Pending] = {}
        self.queued_samples = 0
        self._seeded: set[int] | None = set()
        """The random keys of the seeded requests under way, until a repeat has been warned of."""
        self._router = Router(len(replica_set.links))
        replica_set.start(self._settle, self._strand)

    def dispatch(self, jobs: list[Job], owner: Any) -> list[RequestFuture]:
        """Queue all jobs, or none."""
        with self._lock:
            links = self._replica_set.reachable()
            require_queue_room(self.queued_samples + sum(len(job.starts) for job in jobs))
            first = self._next_number
            try:
                futures = [self._enter(job, owner) for job in jobs]
                # With none known to serve, the replicas decide: an update may be about to end.
                self._send(list(range(first, self._next_number)), _serving(links) or links)
            except BaseException:  # Ctrl-C
                with deferring_interrupts():
                    for number in range(first, self._next_number):
                        self._abort(number)
                        self._forget(number)
                raise
            return futures

    def refuse_to_block_a_link(self) -> None:
        if any(threading.current_thread() is link.collector for link in self._replica_set.links):
            raise RolloutError("a future's callback must not wait for the engine that runs it; use submit there")

    def _enter(self, job: Job, owner: Any) -> RequestFuture:
        if not job.starts:
            future: RequestFuture = RequestFuture()
            future.set_result(job.finish([]))
            return future
        number, self._next_number = self._next_number, self._next_number + 1
        pending = _Pending(job, RequestFuture(partial(self._abort, number), owner))
        self.queued_samples += len(job.starts)
        self._pending[number] = pending
        self._warn_if_repeated(job)
        return pending.future

    def _warn_if_repeated(self, job: Job) -> None:
        if self._seeded is None or job.params.seed is None or not job.params.temperature:
            return
        if job.starts[0].key not in self._seeded:
            return self._seeded.add(job.starts[0].key)
        self._seeded = None
        logger.warning(
            "two requests under way have the same prompt and seed=%d, so their samples will be equal; "
            "for different ones, use n, one generate call for both, different seeds, or no seed",
            job.params.seed,
        )

    def _send(self, numbers: list[int], links: list[ReplicaClient]) -> None:
        in_turn = sorted(links, key=lambda link: (link.index - self._first_choice) % len(self._replica_set.links))
        batches = {link.index: (link, list[Command]()) for link in in_turn}
        jobs = [self._pending[number].job for number in numbers]
        places = self._router.place(jobs, {link.index: link.status.load for link in in_turn})
        for number, job, place in zip(numbers, jobs, places, strict=True):
            pending, (link, commands) = self._pending[number], batches[place]
            pending.link, request_id = link, (link.id, number)
            moved, pending.accepted = bool(pending.losses) and pending.accepted, pending.accepted or link.status.serving
            request = Request(request_id, job.prompt, job.params, job.max_length, job.starts, job.scoring, moved)
            commands.append(Add(request))
            if pending.aborted:
                commands.append(Abort(request_id))
        for link, commands in batches.values():
            if commands:
                link.send(commands)

    def _abort(self, number: int) -> None:
        with self._lock:
            if (pending := self._pending.get(number)) and pending.link:
                pending.aborted = True
                pending.link.send([Abort((pending.link.id, number))])

    def _forget(self, number: int) -> _Pending | None:
        with self._lock:
            if pending := self._pending.pop(number, None):
                self.queued_samples -= len(pending.job.starts)
                if self._seeded:
                    self._seeded.discard(pending.job.starts[0].key)
                if pending.link:
                    self._router.release(pending.job, pending.link.index)
            return pending

    def _settle(self, link: ReplicaClient, outcome: Outcome) -> None:
        if isinstance(outcome.result, NotReadyError):
            return self._move(link, [outcome.id[1]], outcome.result)
        with self._lock:
            pending = self._forget(outcome.id[1]) if self._is_with(link, outcome.id[1]) else None
        if pending:
            _resolve(pending, outcome.result)

    def _strand(self, link: ReplicaClient) -> None:
        with self._lock:
            numbers = list(self._pending)
        self._move(link, numbers, fresh_copy(link.failure))

    def _is_with(self, link: ReplicaClient, number: int) -> bool:
        return number in self._pending and self._pending[number].link is link

    def _move(self, link: ReplicaClient, numbers: list[int], error: RolloutError) -> None:
        """Start the link's jobs over elsewhere, with the same random keys. With nowhere to go, they get the error."""
        # A job that brings workers down must not do so for ever, but all replicas may well be lost in turn.
        most_losses = len(self._replica_set.links) + 2
        with self._lock:
            others = [other for other in _serving(self._replica_set.links) if other is not link]
            if not others and isinstance(link.failure, WorkerDiedError):  # one that sleeps will keep them
                others = [
                    x for x in self._replica_set.links if not x.failure and x.status.epoch >= self._replica_set.epoch
                ]
            moving, failed = list[int](), list[_Pending]()
            for number in filter(partial(self._is_with, link), numbers):
                pending = self._pending[number]
                self._router.release(pending.job, link.index, answered=False)
                pending.link, pending.losses = None, pending.losses + bool(link.failure)
                if others and pending.losses < most_losses:
                    moving.append(number)
                else:
                    failed.append(pending)
                    self._forget(number)
            self._send(moving, others)
        for pending in failed:
            _resolve(pending, fresh_copy(error))


def _serving(links: list[ReplicaClient]) -> list[ReplicaClient]:
    return [link for link in links if not link.failure and link.status.serving]


def _resolve(pending: _Pending, result: list[Sample] | RolloutError) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled
        try:
            if isinstance(result, RolloutError):
                raise result
            value = pending.job.finish(result)
        except Exception as error:
            pending.future.set_exception(error)
        else:
            pending.future.set_result(value)
