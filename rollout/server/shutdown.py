"""Ends an app's requests and its hold on the engine when the server that runs it stops."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from types import FrameType
from typing import Any

from fastapi import FastAPI


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """The lifespan of an app from `create_app`. An app that mounts one must enter this in its own lifespan.

    At its end, or before that on SIGTERM or Ctrl-C, requests end with the tokens that they have. At its end the engine
    is left neither paused nor locked.
    """
    loop, stopping, state = asyncio.get_running_loop(), asyncio.Event(), app.state.server

    async def end_requests() -> None:
        await stopping.wait()
        await state.gate.shut_down()

    ending = asyncio.create_task(end_requests())
    try:
        with _also_on_signals(lambda: loop.call_soon_threadsafe(stopping.set)):
            yield
    finally:
        stopping.set()
        await ending
        if state.options.control:
            await app.state.controller.close()


@contextmanager
def _also_on_signals(notify: Callable[[], object]) -> Iterator[None]:
    """uvicorn ends a lifespan only after the last request, so nothing but its signal says that they should end."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    theirs: dict[int, Any] = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}

    def handle(number: int, frame: FrameType | None) -> None:
        notify()
        theirs[number](number, frame)

    for number in theirs:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in theirs.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)
