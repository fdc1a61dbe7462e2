"""The future that `submit` returns, which serves threads and asyncio alike."""

import asyncio
import contextlib
import queue
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from ...common.interrupts import deferring_interrupts
from ...errors import DeadEndError, RolloutError
from ..protocol import Counts
from .progress_bar import REFRESH_SECONDS, ProgressBar

Result = TypeVar("Result")
_OWN_ERRORS = (RolloutError, DeadEndError)
"""An error of exactly these types concerns only its own request."""


class RequestFuture(Future[Result]):
    """A request under way. It can be awaited. Cancelling it ends the request and discards what it had."""

    def __init__(self, abort: Callable[[], None] = lambda: None, owner: Any = None, samples: int = 0) -> None:
        super().__init__()
        self._abort, self._samples = abort, samples
        self._owner = owner  # an engine must not be collected while somebody waits for it
        self._loop_callbacks: list[Callable[[Any], Any]] = []
        super().add_done_callback(RequestFuture._let_go)

    def abort(self) -> None:
        """End the request soon. The result is what exists by then, with `finish_reason="abort"` where it was cut."""
        self._abort()

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self).__await__()

    def add_done_callback(self, fn: Callable[[Any], Any]) -> None:
        """A callback added inside an event loop runs in that loop, as `asyncio.wait` needs it to."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return super().add_done_callback(fn)

        def run() -> None:
            if fn in self._loop_callbacks:
                self._loop_callbacks.remove(fn)
                fn(self)

        self._loop_callbacks.append(fn)
        super().add_done_callback(lambda _: run() if loop.is_closed() else loop.call_soon_threadsafe(run))

    def remove_done_callback(self, fn: Callable[[Any], Any]) -> int:
        """Withdraw a callback that was added inside an event loop."""
        before = len(self._loop_callbacks)
        self._loop_callbacks = [other for other in self._loop_callbacks if other != fn]
        return before - len(self._loop_callbacks)

    def _let_go(self: Any) -> None:
        if self.cancelled():
            self._abort()
            self.set_running_or_notify_cancel()  # what wakes `concurrent.futures.wait`
        self._abort, self._owner = lambda: None, None


def gather(
    started: list[RequestFuture], kind: str, counts: Callable[[], Mapping[Future, Counts]] | None = None
) -> list[Any]:
    """The futures' results. If one fails, or the wait is interrupted, the others are cancelled.

    But one of `_OWN_ERRORS` is raised once the others have ended, with all results. With `counts`, which says how far
    requests have got, it shows a progress bar.
    """
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    bar = None
    try:
        bar = ProgressBar({future: future._samples for future in started}, counts) if counts else None
        with deferring_interrupts():  # Ctrl-C could leave a future locked
            for future in started:
                Future.add_done_callback(future, ended.put)  # not in the caller's event loop, which this blocks
        for _ in started:
            done = _refresh_until_next(ended, bar) if bar else ended.get()
            if isinstance(error := done.exception(), RolloutError) and type(error) not in _OWN_ERRORS:
                raise type(error)(f"{kind} {started.index(done)}: {error}") from error.__cause__
            if (result := _result_so_far(done)) is not None and bar:
                bar.answered(done, result)
        return _results(started, kind)
    except BaseException:
        with deferring_interrupts():
            for future in started:
                future.cancel()
        raise
    finally:
        if bar:
            bar.close()


def _results(ended: list[RequestFuture], kind: str) -> list[Any]:
    results = list(map(_result_so_far, ended))
    for index, future in enumerate(ended):
        if isinstance(cause := future.exception(), RolloutError):
            error = type(cause)(f"{kind} {index}: {cause}")
            error.outputs = results
            raise error from cause.__cause__
    return results


def _result_so_far(future: RequestFuture) -> Any:
    if not isinstance(error := future.exception(), RolloutError):
        return future.result()
    return error.outputs[0] if error.outputs else None


def _refresh_until_next(ended: queue.SimpleQueue[Any], bar: ProgressBar) -> Any:
    while True:
        bar.refresh()
        with contextlib.suppress(queue.Empty):
            return ended.get(timeout=REFRESH_SECONDS)
