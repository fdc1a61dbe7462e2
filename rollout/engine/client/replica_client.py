"""A client's calls to one replica. Whatever piles up during a call goes out together in the next."""

import contextlib
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol

from ...common.deadline import answer
from ...errors import RolloutError, WorkerDiedError, fresh_copy
from ...weight_sync.transaction import Replica
from ..protocol import Command, Handshake, Outcome, Status


class Listener(Protocol):
    epoch: int
    """The latest commit that the client knows of. It goes out with every call."""

    def on_answer(self, link: "ReplicaClient", outcomes: list[Outcome]) -> None: ...

    def on_roll_call(self) -> None: ...

    def on_failure(self, link: "ReplicaClient") -> None: ...


class ReplicaClient:
    """It lasts until its first failure. The replica is asked about once a second, so that one soon shows."""

    def __init__(self, replica: Replica, index: int, front_end: str) -> None:
        """Greets the replica. If that fails, so has the link."""
        self.replica, self.index, self.id = replica, index, f"{front_end}/{uuid.uuid4().hex}"
        self.failure: RolloutError | None = None
        self.collector: threading.Thread | None = None
        self._changed = threading.Condition()
        self._outbox: list[Command] = []
        self._queued = self._delivered = 0
        self._calls: set[Future] = set()
        try:
            self.handshake_reply: Handshake = answer(replica.call("handshake", self.id))
            self.status = self.handshake_reply.status
        except RolloutError as error:
            self.failure = error

    def start(self, listener: Listener) -> None:
        self._listener = listener
        self.collector = threading.Thread(target=self._guard, args=[self._collect], name="rollout-collect", daemon=True)
        self.collector.start()
        threading.Thread(target=self._guard, args=[self._post], name="rollout-post", daemon=True).start()

    def send(self, commands: list[Command]) -> None:
        with self._changed:
            self._outbox += commands
            self._queued += len(commands)
            self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        """Wait until the core has all that was sent so far."""
        with self._changed:
            queued = self._queued
            self._changed.wait_for(lambda: self._delivered >= queued or self.failure, seconds)

    def call(self, method: str, *args: Any) -> Future:
        """Like the replica's own `call`, but the future fails as soon as the link does."""
        own: Future = Future()

        def relay(done: Future) -> None:
            self._calls.discard(own)
            with contextlib.suppress(InvalidStateError):  # the link has failed meanwhile
                own.set_exception(error) if (error := done.exception()) else own.set_result(done.result())

        with self._changed:
            if self.failure:
                own.set_exception(fresh_copy(self.failure))
                return own
            self._calls.add(own)
        self.replica.call(method, *args).add_done_callback(relay)
        return own

    def note(self, status: Status) -> None:
        with self._changed:
            if status.epoch >= self.status.epoch:  # an answer may have been overtaken by a commit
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

    def _guard(self, turn: Callable[[], None]) -> None:
        try:
            while not self.failure:
                turn()
        except RolloutError as error:
            self.fail(error)
        except BaseException as error:
            self.fail(WorkerDiedError(f"lost a worker: {type(error).__name__}: {error}"))

    def _post(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.failure)
            commands, self._outbox = self._outbox, []
        answer(self.call("post", self.id, commands, self._listener.epoch))
        with self._changed:
            self._delivered += len(commands)
            self._changed.notify_all()

    def _collect(self) -> None:
        outcomes, status = answer(self.call("collect", self.id, self.status, self._listener.epoch, 1.0))
        called = status.roll_calls > self.status.roll_calls
        self.note(status)
        self._listener.on_answer(self, outcomes)
        if called:
            self._listener.on_roll_call()
