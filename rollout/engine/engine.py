"""The engine in the caller's own process."""

import atexit
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..common.interrupts import deferring_interrupts
from ..errors import NotReadyError, PlacementError
from .client.engine_client import EngineClient
from .client.future import RequestFuture
from .client.input_processor import Job
from .client.session import ClientSession
from .limits import warn_of_a_small_cache
from .options import Options
from .worker.build import WorkerContext
from .worker.worker import Worker


class Engine(EngineClient):
    """A model on one device of this process, with no Ray. docs/api.md lists the options.

    `model` is a hub name or a folder. `device="auto"` is the current CUDA device, or else the CPU.
    """

    def __init__(self, model: str | os.PathLike, *, device: str | torch.device = "auto", **options: Any) -> None:
        parsed, place = Options.parse(model, options), own_device(device)
        self._hold(worker := Worker(parsed, WorkerContext(place)))
        warn_of_a_small_cache(worker.model)

    @classmethod
    def _around(cls, worker: Worker) -> "Engine":
        engine = cls.__new__(cls)
        engine._hold(worker)
        return engine

    def _hold(self, worker: Worker) -> None:
        self._parts: tuple[Worker, ClientSession] | None = (worker, ClientSession([worker]))
        self._finalizer = weakref.finalize(self, _close, *self._parts)
        atexit.register(self._finalizer)  # weakref's own hook would skip other engines after a Ctrl-C in this one

    def _open_connection(self) -> ClientSession:
        if (parts := self._parts) is None:
            raise NotReadyError("the engine has been closed")
        return parts[1]

    def _start(self, jobs: list[Job], is_aborted: Callable[[], bool] = lambda: False) -> list[RequestFuture]:
        if parts := self._parts:
            parts[0].stream.give_way()
        return super()._start(jobs, is_aborted)

    def close(self) -> None:
        with deferring_interrupts():
            self._parts = None
            atexit.unregister(self._finalizer)
            self._finalizer()


@deferring_interrupts()
def _close(worker: Worker, session: ClientSession) -> None:
    if session.forked:
        return
    try:
        session.close()
    finally:
        worker.close()


def own_device(device: Any) -> torch.device:
    """The device that this process means, with its index filled in."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        parsed = torch.device(device) if isinstance(device, str | torch.device) else None
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise PlacementError(f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or a torch.device, but is {device!r}")
    if parsed.type == "cpu":
        return torch.device("cpu")
    if (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise PlacementError(f"device {str(device)!r} does not exist: this process sees {count} CUDA devices")
    if parsed.index is None:  # asking for the current device would initialise CUDA
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return parsed
