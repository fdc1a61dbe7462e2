"""Waiting on peers without ever waiting for good."""

import atexit
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from ..errors import WorkerDiedError
from .interrupts import deferring_interrupts

ANSWER_SECONDS = 60
"""How long a worker may leave a call unanswered that it could answer at once."""
_TORCH_THREAD = "rollout-torch"
_TORCH_LAG_SECONDS = 1
_EXIT_SECONDS = _TORCH_LAG_SECONDS + 2


def in_thread(function: Callable[..., Any], *args: Any, name: str = "rollout-call") -> Future:
    """Run `function` on a thread that can be abandoned, and that does not keep the process alive."""
    future: Future = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError as error:  # some Pythons start no threads once they are exiting
        future.set_exception(error)
    return future


def in_torch_thread(function: Callable[..., Any], *args: Any) -> Future:
    """The same for a call that blocks in torch's C++. The process gives it a moment to end before it exits."""
    return in_thread(function, *args, name=_TORCH_THREAD)


@atexit.register
@deferring_interrupts()
def _await_torch_threads() -> None:
    """A thread that comes back from C++ while Python is shutting down aborts the process."""
    deadline = Deadline(_EXIT_SECONDS)
    for thread in threading.enumerate():
        if thread.name == _TORCH_THREAD and thread.is_alive():
            thread.join(deadline.left)


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

    @property
    def torch_timeout(self) -> timedelta:
        """It ends a little later, so that the error is ours, which says what was awaited."""
        return timedelta(seconds=self.left + _TORCH_LAG_SECONDS)

    def check(self, what: str) -> None:
        if not self.left:
            raise TimeoutError(f"timed out after {self._seconds:g} s waiting for {what}")

    def poll(self, done: Callable[[], bool], what: str, watch: Callable[[], None] = lambda: None) -> None:
        """Wait until `done()`. `watch` raises if there is no point in waiting any longer."""
        start = time.monotonic()
        while not done():
            watch()
            self.check(what)
            time.sleep(min(5e-5 + (time.monotonic() - start) / 100, 0.02))

    def results(self, calls: list[Future], what: str) -> list[Any]:
        """The results of all calls, or the first error without waiting for the others."""
        _, unfinished = futures.wait(calls, self.left, futures.FIRST_EXCEPTION)
        raise_failed(calls)
        if unfinished:
            self.check(what)
        return [call.result(timeout=0) for call in calls]


def answer(call: Future) -> Any:
    # Counted in short waits, so that time for which this process was itself suspended is not held against the worker.
    for _ in range(ANSWER_SECONDS):
        if futures.wait([call], timeout=1).done:
            return call.result()
    raise WorkerDiedError(f"a worker has not answered for {ANSWER_SECONDS} s")


def raise_failed(calls: list[Future]) -> None:
    for call in calls:
        if call.done():
            call.result()
