"""Calls to actors as futures, with Ray's errors turned back into ours."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import ActorHandleNotFoundError, RayTaskError

from ..common.rpc import WorkerHandle
from ..errors import RolloutError, WorkerDiedError, fresh_copy
from .ray_internals import actor_id, shutdown_lock
from .recovery import RecoveryStore


class RemoteWorker(WorkerHandle):
    """A worker behind an actor that has a method `_call`."""

    def __init__(self, actor: Any) -> None:
        self.actor, self.id = actor, actor_id(actor)

    def send(self, method: str, args: tuple[Any, ...]) -> Future:
        return as_future(lambda: self.actor._call.remote(method, args))

    def record(self, topic: str, value: Any) -> None:
        if not RecoveryStore(self.id).keep(topic, value):  # it must not serve on unawares
            kill([self.actor], restart=True)


def as_future(submit: Callable[[], Any]) -> Future:
    """`submit` makes a remote call."""
    future: Future = Future()
    future.set_running_or_notify_cancel()

    def relay(done: Future) -> None:
        try:
            future.set_result(done.result())
        except BaseException as error:
            future.set_exception(_ours(error))

    try:
        with shutdown_lock():  # a call after the caller's ray.shutdown() would start a new Ray
            if not ray.is_initialized():
                raise ConnectionError("Ray has been shut down")
            pending = submit().future()
    except Exception as error:
        future.set_exception(_ours(error))
    else:
        pending.add_done_callback(relay)
    return future


def kill(actors: Iterable[Any], restart: bool = False) -> None:
    with shutdown_lock():
        for actor in actors if ray.is_initialized() else ():
            with contextlib.suppress(ActorHandleNotFoundError):  # it went with an earlier Ray
                ray.kill(actor, no_restart=not restart)


def _ours(error: BaseException) -> RolloutError:
    cause = error.cause if isinstance(error, RayTaskError) else None
    if isinstance(cause, RolloutError):
        ours = fresh_copy(cause)
    else:
        ours = WorkerDiedError(f"a worker failed: {cause!r}" if cause else f"a worker is gone: {error}")
    ours.__cause__ = error  # has the worker's traceback
    return ours
