"""Waiting on peers without ever waiting for good."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any


def in_thread(function: Callable[..., Any], *args: Any) -> Future:
    """Run `function` on a thread that can be abandoned, and that does not keep the process alive."""
    future: Future = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="rollout-call", daemon=True).start()
    except RuntimeError as error:  # some Pythons start no threads once they are exiting
        future.set_exception(error)
    return future


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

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


def raise_failed(calls: list[Future]) -> None:
    for call in calls:
        if call.done():
            call.result()
