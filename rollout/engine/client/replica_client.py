"""A session's connection to one replica. Commands that pile up during a call go out together in the next."""

import contextlib
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol

from ...common.deadline import answer
from ...common.rpc import WorkerHandle
from ...errors import RolloutError, WorkerDiedError, fresh_copy
from ...weight_sync.transaction import Target
from ..protocol import Command, Handshake, Outcome, Progress, ReplicaApi, Status


class Listener(Protocol):
    def on_outcome(self, client: "ReplicaClient", outcome: Outcome) -> None: ...

    def on_progress(self, client: "ReplicaClient", progress: Progress) -> None: ...

    def on_failure(self, client: "ReplicaClient") -> None: ...

    def on_roll_call(self) -> None: ...


class ReplicaClient(Target):
    """It lasts until its first failure. The replica is asked about once a second, so that one soon shows."""

    def __init__(self, worker: WorkerHandle, index: int, session_id: str, epoch: Callable[[], int]) -> None:
        """`epoch` gives the latest update that the session knows of. If the handshake fails, so has the client."""
        self.worker, self.index, self.id, self._epoch = worker, index, f"{session_id}/{uuid.uuid4().hex}", epoch
        self.status = Status()
        self.failure: RolloutError | None = None
        self.collector: threading.Thread | None = None
        self._changed = threading.Condition()
        self._outbox: list[Command] = []
        self._queued = self._delivered = 0
        self._calls: set[Future] = set()
        try:
            self.handshake: Handshake = answer(worker.call(ReplicaApi.handshake, self.id))
            self.status = self.handshake.status
        except RolloutError as error:
            self.failure = error

    def start(self, listener: Listener) -> None:
        self._listener = listener
        self.collector = threading.Thread(target=self._loop, args=[self._collect], name="rollout-collect", daemon=True)
        self.collector.start()
        threading.Thread(target=self._loop, args=[self._post], name="rollout-post", daemon=True).start()

    def enqueue(self, commands: list[Command]) -> None:
        with self._changed:
            self._outbox += commands
            self._queued += len(commands)
            self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        """Wait until the replica has all that was enqueued so far."""
        with self._changed:
            queued = self._queued
            self._changed.wait_for(lambda: self._delivered >= queued or self.failure, seconds)

    def send(self, method: str, args: tuple[Any, ...]) -> Future:
        future: Future = Future()

        def relay(done: Future) -> None:
            self._calls.discard(future)
            with contextlib.suppress(InvalidStateError):  # the client has failed meanwhile
                future.set_exception(error) if (error := done.exception()) else future.set_result(done.result())

        with self._changed:
            if self.failure:
                future.set_exception(fresh_copy(self.failure))
                return future
            self._calls.add(future)
        self.worker.send(method, args).add_done_callback(relay)
        return future

    def set_status(self, status: Status) -> None:
        with self._changed:
            if status.state.epoch >= self.status.state.epoch:
                self.status = status

    def fail(self, error: RolloutError) -> None:
        with self._changed:
            if self.failure:
                return
            self.failure = error
            self._changed.notify_all()
        for call in list(self._calls):
            with contextlib.suppress(InvalidStateError):
                call.set_exception(fresh_copy(error))
        self._listener.on_failure(self)

    def _loop(self, step: Callable[[], None]) -> None:
        try:
            while not self.failure:
                step()
        except RolloutError as error:
            self.fail(error)
        except BaseException as error:
            self.fail(WorkerDiedError(f"lost a worker: {type(error).__name__}: {error}"))

    def _post(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.failure)
            commands, self._outbox = self._outbox, []
        answer(self.call(ReplicaApi.post, self.id, commands, self._epoch()))
        with self._changed:
            self._delivered += len(commands)
            self._changed.notify_all()

    def _collect(self) -> None:
        reports, status = answer(self.call(ReplicaApi.collect, self.id, known := self.status, self._epoch(), 1.0))
        # A commit of this session may have overtaken the answer. If not, the next answer comes at once.
        self.set_status(status if self.status is known else status._replace(state=self.status.state))
        for report in reports:
            if isinstance(report, Progress):
                self._listener.on_progress(self, report)
            else:
                self._listener.on_outcome(self, report)
        if status.roll_calls > known.roll_calls:
            self._listener.on_roll_call()
