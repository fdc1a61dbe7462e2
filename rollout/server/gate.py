"""What every request passes on its way to the engine. It bounds the queue, and a pause closes it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..engine.client.future import RequestFuture
from ..errors import InvalidRequestError, NotReadyError
from .errors import ApiError

SPARE = "rollout_spare_connection"
"""A key of a request's ASGI `state`: its connection is one of the last that the process has room for."""


class Started(NamedTuple):
    """What one HTTP request has given to the engine."""

    generating: Sequence[RequestFuture] = ()
    scoring: Sequence[RequestFuture] = ()

    @property
    def futures(self) -> list[RequestFuture]:
        return [*self.generating, *self.scoring]

    def cancel(self) -> None:
        for future in self.futures:
            future.cancel()


class Gate:
    """Its methods must be called in the server's event loop. It knows only the requests that came over HTTP."""

    def __init__(self, max_queued_samples: int) -> None:
        self.queued_samples = 0
        """Those of all requests that have been admitted and not yet answered."""
        self.held_requests = 0
        """How many wait for the gate to open."""
        self._tokenising = ThreadPoolExecutor(thread_name_prefix="rollout-tokenise")
        self._limit, self._shut_down = max_queued_samples, False
        self._open = asyncio.Event()
        self._open.set()
        self._starting: set[asyncio.Future] = set()
        self._running: dict[RequestFuture, bool] = {}
        """With whether each can be aborted."""

    @property
    def is_closed(self) -> bool:
        return not self._open.is_set()

    def open(self) -> None:
        self._open.set()

    async def close(self) -> None:
        """Hold new requests back until `open`. When this returns, all earlier ones have been given to the engine."""
        if not self._shut_down:
            self._open.clear()
        if self._starting:
            await asyncio.wait(self._starting)

    def abort_all(self) -> None:
        """End the requests that have passed, with the tokens that they have. Scoring goes on."""
        for future, abortable in list(self._running.items()):
            if abortable:
                future.abort()

    async def drain(self) -> None:
        """Wait until the engine has finished the requests that have passed."""
        if self._running:
            await asyncio.wait(self._running)  # type: ignore[type-var]

    async def shut_down(self) -> None:
        """Refuse the requests that are held and all later ones, and abort the others."""
        self._shut_down = True
        self._tokenising.shutdown(wait=False)
        self.open()
        await self.close()
        self.abort_all()

    @contextlib.contextmanager
    def admit(self, samples: int) -> Iterator[None]:
        """Take room in the queue for the length of the block."""
        if samples > self._limit:
            raise InvalidRequestError(f"this asks for {samples} samples, and max_queued_samples is {self._limit}")
        if self.queued_samples + samples > self._limit:
            message = f"{self.queued_samples} samples are under way, and max_queued_samples is {self._limit}"
            raise ApiError(429, f"the queue is full: {message}; try again later", headers={"Retry-After": "1"})
        self.queued_samples += samples
        try:
            yield
        finally:
            self.queued_samples -= samples

    async def prepare(self, work: Callable[[], None], tokenises: bool) -> None:
        """Call `work` in a thread. Texts wait for the tokenizer's lock, so they must not take the others' threads."""
        self._require_running()
        await asyncio.get_running_loop().run_in_executor(self._tokenising if tokenises else None, work)

    async def start(self, submit: Callable[[], Started]) -> Started:
        """Once the gate is open, call `submit` in a thread. If the caller is cancelled, so is what it starts."""
        self.held_requests += 1
        try:
            while self.is_closed:
                await self._open.wait()
        finally:
            self.held_requests -= 1
        self._require_running()
        self._starting.add(starting := asyncio.get_running_loop().run_in_executor(None, submit))
        starting.add_done_callback(self._track)
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(lambda _: _started(starting).cancel())
            raise

    def _require_running(self) -> None:
        if self._shut_down:
            raise NotReadyError("the server is shutting down")

    def _track(self, starting: asyncio.Future) -> None:
        self._starting.discard(starting)
        started = _started(starting)
        self._running |= dict.fromkeys(started.generating, True) | dict.fromkeys(started.scoring, False)
        for future in started.futures:
            future.add_done_callback(self._running.pop)


def _started(starting: asyncio.Future) -> Started:
    return Started() if starting.cancelled() or starting.exception() else starting.result()
