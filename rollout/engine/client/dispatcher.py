"""Owns a session's requests until they are answered. It sends each to a replica, and to another if that one fails."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...common.deadline import ANSWER_SECONDS, Deadline, answer
from ...common.interrupts import deferring_interrupts
from ...errors import NotReadyError, RolloutError, WorkerDiedError, fresh_copy
from ..limits import require_queue_room
from ..protocol import Abort, Add, Command, Counts, Outcome, Progress, ReplicaApi, Request, Sample
from .future import RequestFuture
from .input_processor import Job
from .replica_client import ReplicaClient
from .replica_set import ReplicaSet
from .router import Router

logger = logging.getLogger(__name__)

_COUNTS_SECONDS = 0.25
"""How long a progress bar waits for a replica."""


@dataclass(slots=True)
class _Pending:
    job: Job
    future: RequestFuture
    client: ReplicaClient | None = None
    accepted: bool = False
    """Whether any replica that it was sent to was serving then."""
    losses: int = 0
    aborted: bool = False


class Dispatcher:
    def __init__(self, replicas: ReplicaSet, first_choice: int) -> None:
        """`first_choice` is the replica that is preferred among equally busy ones."""
        self._replicas, self._first_choice, self._router = replicas, first_choice, Router(len(replicas.clients))
        self._lock = threading.RLock()
        self._pending: dict[int, _Pending] = {}
        self._next_number = self.queued_samples = 0
        self._seeded: set[int] | None = set()
        """The random keys of the seeded requests under way, until a repeat has been warned of."""
        replicas.start(self)

    def dispatch(self, jobs: list[Job], owner: Any, is_aborted: Callable[[], bool]) -> list[RequestFuture]:
        """Queue all jobs, or none. `is_aborted` is asked under the lock, so that no `abort_all` can slip between."""
        with self._lock:
            clients = self._replicas.reachable()
            require_queue_room(self.queued_samples + sum(len(job.starts) for job in jobs))
            first = self._next_number
            try:
                aborted = is_aborted()
                futures = [self._add(job, owner, aborted) for job in jobs]
                # With none known to serve, the replicas decide: an update may be about to end.
                serving = [client for client in clients if client.status.state.serving]
                self._send(list(range(first, self._next_number)), serving or clients)
            except BaseException:  # Ctrl-C
                with deferring_interrupts():
                    self._abort(range(first, self._next_number))
                    for number in range(first, self._next_number):
                        self._remove(number)
                raise
            return futures

    def abort_all(self) -> None:
        """Scoring is spared, since half a score is no result."""
        with self._lock:
            self._abort([number for number, pending in self._pending.items() if not pending.job.scoring])

    def counts(self) -> dict[Future, Counts]:
        """How far the requests under way have got, on the replicas that answer soon."""
        calls = {client.call(ReplicaApi.counts, client.id): client for client in self._replicas.clients}
        answers = [(calls[call], call.result()) for call in wait(calls, _COUNTS_SECONDS).done if not call.exception()]
        with self._lock:
            return {
                self._pending[number].future: counts
                for client, answered in answers
                for number, counts in answered.items()
                if self._is_with(client, number)
            }

    def refuse_to_block_a_collector(self) -> None:
        if any(threading.current_thread() is client.collector for client in self._replicas.clients):
            raise RolloutError("a future's callback must not wait for the engine that runs it; use submit there")

    def on_outcome(self, client: ReplicaClient, outcome: Outcome) -> None:
        if isinstance(outcome.result, NotReadyError):
            return self._move(client, [outcome.id[1]], outcome.result)
        with self._lock:
            pending = self._remove(outcome.id[1]) if self._is_with(client, outcome.id[1]) else None
        if pending:
            _resolve(pending, outcome.result)

    def on_progress(self, client: ReplicaClient, progress: Progress) -> None:
        with self._lock:  # or the request could move on from fewer tokens than its reader gets
            if self._is_with(client, progress.id[1]) and (stream := self._pending[progress.id[1]].job.stream):
                stream.add(progress.parts.items())

    def on_failure(self, client: ReplicaClient) -> None:
        with self._lock:
            numbers = list(self._pending)
        self._move(client, numbers, fresh_copy(client.failure))

    def on_roll_call(self) -> None:
        """A sleep waits until the requests of any replica that is lost have reached the others."""
        for client, probe in [(each, each.call(ReplicaApi.post, each.id, [], 0)) for each in self._replicas.clients]:
            try:
                answer(probe)
            except RolloutError as error:
                client.fail(error)
                self.on_failure(client)  # another thread may have failed it, and not have got this far
        self._replicas.flush(Deadline(ANSWER_SECONDS))

    def _add(self, job: Job, owner: Any, aborted: bool) -> RequestFuture:
        if not job.starts:
            future: RequestFuture = RequestFuture()
            future.set_result(job.finish([]))
            return future
        number, self._next_number = self._next_number, self._next_number + 1
        pending = _Pending(job, RequestFuture(partial(self._abort, (number,)), owner, len(job.starts)), aborted=aborted)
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

    def _send(self, numbers: list[int], clients: list[ReplicaClient]) -> None:
        preferred = sorted(clients, key=lambda each: (each.index - self._first_choice) % len(self._replicas.clients))
        batches = {client.index: (client, list[Command]()) for client in preferred}
        jobs = [self._pending[number].job for number in numbers]
        places = self._router.place(jobs, {client.index: client.status.load for client in preferred})
        for number, job, replica in zip(numbers, jobs, places, strict=True):
            pending, (client, commands) = self._pending[number], batches[replica]
            request_id, moved = (client.id, number), pending.accepted and pending.losses > 0
            pending.client, pending.accepted = client, pending.accepted or client.status.state.serving
            starts, streamed = (job.stream.remaining(job.starts), True) if job.stream else (job.starts, False)
            request = Request(request_id, job.prompt, job.params, job.max_length, starts, job.scoring, moved, streamed)
            commands += [Add(request), Abort(request_id)] if pending.aborted else [Add(request)]
        for client, commands in batches.values():
            if commands:
                client.enqueue(commands)

    def _abort(self, numbers: Iterable[int]) -> None:
        """A replica gets them in one batch, so that none starts in the room that another leaves."""
        with self._lock:
            batches: dict[ReplicaClient, list[Command]] = {}
            for number in numbers:
                if (pending := self._pending.get(number)) and pending.client:
                    pending.aborted = True
                    batches.setdefault(pending.client, []).append(Abort((pending.client.id, number)))
            for client, commands in batches.items():
                client.enqueue(commands)

    def _remove(self, number: int) -> _Pending | None:
        if pending := self._pending.pop(number, None):
            self.queued_samples -= len(pending.job.starts)
            if self._seeded:
                self._seeded.discard(pending.job.starts[0].key)
            if pending.client:
                self._router.release(pending.job, pending.client.index)
        return pending

    def _is_with(self, client: ReplicaClient, number: int) -> bool:
        return number in self._pending and self._pending[number].client is client

    def _move(self, client: ReplicaClient, numbers: list[int], error: RolloutError) -> None:
        """Send the jobs elsewhere, with the same random keys. With nowhere to go, they get the error.

        A streamed one goes on from the tokens that have arrived, and any other starts over.
        """
        # A job that brings workers down must not do so for ever, but all replicas may well be lost in turn.
        most_losses = len(self._replicas.clients) + 2
        with self._lock:
            others, moving, failed = self._fallbacks(client), list[int](), list[_Pending]()
            for number in filter(partial(self._is_with, client), numbers):
                pending = self._pending[number]
                self._router.release(pending.job, client.index, answered=False)
                pending.client, pending.losses = None, pending.losses + bool(client.failure)
                if others and pending.losses < most_losses:
                    moving.append(number)
                else:
                    failed.append(pending)
                    self._remove(number)
            self._send(moving, others)
        for pending in failed:
            _resolve(pending, fresh_copy(error))

    def _fallbacks(self, client: ReplicaClient) -> list[ReplicaClient]:
        """The other replicas that serve. If this one has died, one that sleeps will do, and keeps the requests."""
        others = [other for other in self._replicas.clients if other is not client and not other.failure]
        if self._replicas.closed.is_set():
            return []
        serving = [other for other in others if other.status.state.serving]
        if serving or not isinstance(client.failure, WorkerDiedError):
            return serving
        return [other for other in others if other.status.state.epoch >= self._replicas.epoch()]


def _resolve(pending: _Pending, result: list[Sample] | RolloutError) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled
        try:
            if isinstance(result, RolloutError):
                raise result
            if stream := pending.job.stream:
                stream.add(enumerate(result))
                result = stream.samples
            value = pending.job.finish(result)
            if failure := next((fresh_copy(sample.error) for sample in result if sample.error), None):
                failure.outputs = [value]
                raise failure
        except Exception as error:
            pending.future.set_exception(error)
        else:
            pending.future.set_result(value)
