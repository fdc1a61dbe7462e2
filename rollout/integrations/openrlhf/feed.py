"""Turns one call for each weight into one `update_weights`."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from concurrent import futures
from functools import partial
from typing import Any

import torch

from ...common.deadline import Deadline, in_thread
from ...engine.client.engine_client import EngineClient

_END = object()


class WeightFeed:
    """An `update_weights` on a thread of its own, whose source waits for each tensor."""

    def __init__(self, engine: EngineClient, timeout: float, **arguments: Any) -> None:
        self._deadline, self._read = Deadline(timeout), threading.Semaphore(0)
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.call = in_thread(partial(engine.update_weights, self._source(), timeout=timeout, **arguments))
        self.call.add_done_callback(lambda _: self._read.release())

    def give(self, name: str, tensor: torch.Tensor) -> None:
        """Returns once the tensor has been read. After a failure, every call raises its error."""
        if not self.call.done():
            self._inbox.put((name, tensor))
            self._read.acquire()  # the call has the deadline
        if self.call.done():
            self.call.result()

    def end(self, error: Exception | None = None) -> None:
        """With an `error` the engine gives the update up. Without, it commits if it has the weights that it needs."""
        self._inbox.put(_END if error is None else error)
        futures.wait([self.call])

    def _source(self) -> Iterator[tuple[str, torch.Tensor]]:
        for item in iter(self._next, _END):
            if isinstance(item, Exception):
                raise item
            yield item
            self._read.release()

    def _next(self) -> Any:
        while True:
            self._deadline.check("the trainer's next update_weight")
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=self._deadline.left)
