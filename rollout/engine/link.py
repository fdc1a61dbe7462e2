"""A front end's line to one replica. Whatever piles up during a call goes out together in the next."""

import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from ..errors import RolloutError, WorkerDiedError
from ..weight_sync.deadline import Replica
from .messages import Command, Outcome

ANSWER_SECONDS = 60
"""How long a worker may leave a call unanswered that it could answer at once."""


def answer(call: Future) -> Any:
    # Counted in short waits, so that time for which this process was itself suspended is not held against the worker.
    for _ in range(ANSWER_SECONDS):
        if futures.wait([call], timeout=1).done:
            return call.result()
    raise WorkerDiedError(f"a worker has not answered for {ANSWER_SECONDS} s")


class Link:
    def __init__(
        self, replica: Replica, handle: str, on_outcome: Callable[[Outcome], None], on_failure: Callable[["Link"], None]
    ) -> None:
        self.replica = replica
        self.failure: RolloutError | None = None
        self._handle, self._on_outcome, self._on_failure = handle, on_outcome, on_failure
        self._changed = threading.Condition()
        self._outbox: list[Command] = []
        self._queued = self._delivered = self._awaited = 0
        self.collector = threading.Thread(target=self._guard, args=[self._collect], name="rollout-collect", daemon=True)
        self.collector.start()
        threading.Thread(target=self._guard, args=[self._post], name="rollout-post", daemon=True).start()

    def send(self, commands: list[Command], outcomes: int) -> None:
        """Queue commands, which will bring this many outcomes."""
        with self._changed:
            self._outbox += commands
            self._queued += len(commands)
            self._awaited += outcomes
            self._changed.notify_all()

    def flush(self) -> None:
        """Wait until the core has all that was sent so far. `answer` bounds the wait."""
        with self._changed:
            queued = self._queued
            self._changed.wait_for(lambda: self._delivered >= queued or self.failure)

    def fail(self, error: RolloutError) -> None:
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()
        self._on_failure(self)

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
        if not self.failure:
            answer(self.replica.call("post", commands))
        with self._changed:
            self._delivered += len(commands)
            self._changed.notify_all()

    def _collect(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._awaited or self.failure)
        outcomes = [] if self.failure else answer(self.replica.call("collect", self._handle, 1.0))
        with self._changed:
            self._awaited -= len(outcomes)
        for outcome in outcomes:
            self._on_outcome(outcome)
