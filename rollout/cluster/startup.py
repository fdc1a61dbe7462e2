"""What every start of a worker's process has in common: its deadlines, and its last step."""

import atexit
import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from ..common.deadline import Deadline
from ..errors import PlacementError, WorkerDiedError
from .nodes import SCHEDULING_SECONDS
from .ray_internals import ready_method
from .rpc import as_future

START_SECONDS = 1800.0


@contextlib.contextmanager
def within_start_timeout() -> Iterator[None]:
    """Names the option that a wait in the block has run past."""
    try:
        yield
    except TimeoutError as error:
        raise WorkerDiedError(f"{error} (start_timeout)") from None


def await_scheduling(actor: Any) -> None:
    try:
        if ready := ready_method(actor):
            Deadline(SCHEDULING_SECONDS).results([as_future(ready.remote)], "Ray to start a worker")
    except TimeoutError as error:
        raise PlacementError(str(error)) from None


def freeze_heap() -> None:
    """For a process that is ours. Else each full collection would walk all of torch and transformers."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings would report their objects as leaked
