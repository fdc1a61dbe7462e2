"""A replica behind Ray, with Ray's errors turned back into ours."""

from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayTaskError

from .errors import RolloutError, WorkerDiedError


class RemoteReplica:
    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def call(self, method: str, *args: Any) -> Future:
        try:
            if not ray.is_initialized():  # any call would start a new one
                raise ConnectionError("Ray has been shut down")
            return as_future(self.actor._call.remote(method, *args))
        except Exception as error:
            failed: Future = Future()
            failed.set_exception(_ours(error))
            return failed


def as_future(reference: Any) -> Future:
    future: Future = Future()
    future.set_running_or_notify_cancel()

    def relay(done: Future) -> None:
        try:
            future.set_result(done.result())
        except BaseException as error:
            future.set_exception(_ours(error))

    reference.future().add_done_callback(relay)
    return future


def _ours(error: BaseException) -> RolloutError:
    cause = error.cause if isinstance(error, RayTaskError) else None
    if isinstance(cause, RolloutError):
        ours = type(cause)(*cause.args)
    else:
        ours = WorkerDiedError(f"a worker failed: {cause!r}" if cause else f"a worker is gone: {error}")
    ours.__cause__ = error  # has the worker's traceback
    return ours
