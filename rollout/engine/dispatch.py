"""Gives jobs to replicas, and holds their futures until they are answered."""

import contextlib
import threading
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any, NamedTuple

from ..errors import RolloutError
from ..weight_sync.deadline import Replica
from .future import RequestFuture
from .jobs import Job, require_queue_room
from .link import Link
from .messages import Abort, Add, Command, Outcome, Request
from .routing import Router


class _Pending(NamedTuple):
    job: Job
    link: Link
    future: RequestFuture


class Dispatcher:
    def __init__(self, replicas: list[Replica], handle: str) -> None:
        self._handle = handle
        self._lock = threading.RLock()
        self._next_number = 0
        self._pending: dict[int, _Pending] = {}
        self._samples = 0
        self.links = [Link(replica, handle, self._settle, self._fail) for replica in replicas]
        self._router = Router(self.links)

    def dispatch(self, jobs: list[Job], owner: Any) -> list[RequestFuture]:
        """Queue all jobs, or none."""
        with self._lock:
            if not (alive := [link for link in self.links if not link.failure]):
                raise _copy(self.links[0].failure)
            require_queue_room(self._samples + sum(len(job.starts) for job in jobs))
            first, adds = self._next_number, {link: list[Command]() for link in alive}
            try:
                futures = [self._assign(job, adds, owner) for job in jobs]
            except BaseException:  # Ctrl-C
                for number in range(first, self._next_number):
                    self._forget(number)
                raise
            for link, commands in adds.items():
                if commands:
                    link.send(commands, len(commands))
            return futures

    def _assign(self, job: Job, adds: dict[Link, list[Command]], owner: Any) -> RequestFuture:
        if not job.starts:
            future = RequestFuture()
            future.set_result(job.finish([]))
            return future
        link, request_id = self._router.place(job, adds), (self._handle, self._next_number)
        self._next_number += 1
        pending = _Pending(job, link, RequestFuture(partial(link.send, [Abort(request_id)], 0), owner))
        self._samples += len(job.starts)
        self._pending[request_id[1]] = pending
        adds[link].append(Add(Request(request_id, job.prompt, job.params, job.max_length, job.starts, job.scoring)))
        return pending.future

    def refuse_to_block_a_link(self) -> None:
        if any(threading.current_thread() is link.collector for link in self.links):
            raise RolloutError("a future's callback must not wait for the engine that runs it; use submit there")

    def close(self, error: RolloutError) -> list[Future]:
        """Fail what is pending, and take leave of the replicas."""
        with self._lock:
            aborts = [Abort((self._handle, number)) for number in self._pending]
            alive = [link for link in self.links if not link.failure]
            for link in self.links:
                link.failure = error
        for link in self.links:
            link.fail(error)
        return [link.replica.call("leave", self._handle, aborts) for link in alive]

    def _forget(self, number: int) -> _Pending | None:
        with self._lock:
            if pending := self._pending.pop(number, None):
                self._samples -= len(pending.job.starts)
                self._router.release(pending.job, pending.link)
            return pending

    def _settle(self, outcome: Outcome) -> None:
        if (pending := self._forget(outcome.id[1])) is None:
            return
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            try:
                if isinstance(outcome.result, RolloutError):
                    raise outcome.result
                result = pending.job.finish(outcome.result)
            except Exception as error:
                pending.future.set_exception(error)
            else:
                pending.future.set_result(result)

    def _fail(self, link: Link) -> None:
        with self._lock:
            numbers = [number for number, pending in self._pending.items() if pending.link is link]
        for number in numbers:
            self._settle(Outcome((self._handle, number), _copy(link.failure)))


def _copy(error: RolloutError | None) -> RolloutError:
    """An exception that is raised again and again keeps every frame that it has passed through."""
    assert error is not None
    fresh = type(error)(*error.args)
    fresh.__cause__ = error.__cause__
    return fresh
