"""The original handle's power over its actors: it restarts those that fail, and stops them all in the end."""

import contextlib
import logging
import os
import threading
import uuid
from concurrent import futures
from typing import Any

from .actor import Orders, RolloutActor
from .engine.link import answer
from .errors import WorkerDiedError
from .memory import Memory
from .placement import Placement
from .remote import RemoteReplica, as_future, kill
from .replica import Recipe, await_scheduling
from .reservation import Reservation
from .weight_sync.deadline import Deadline, in_thread

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 60


class Supervisor:
    """Ray restarts an actor whose process has ended, and handles on it stay valid. So a faulty one is killed."""

    def __init__(self, placement: Placement, recipe: Recipe) -> None:
        self.actors: list[Any] = []
        self._reservation, self._memory = Reservation(), Memory(uuid.uuid4().hex)
        self._stopped, self._pid = threading.Event(), os.getpid()
        deadline = Deadline(recipe.seconds)
        actor_class: Any = RolloutActor
        try:
            for sites in placement.plan(self._reservation):
                starter = actor_class.options(max_restarts=-1, **sites[0].ray_options())
                self.actors.append(starter.remote(None, _orders=Orders(sites, recipe, self._memory)))
            await_start(self.actors, deadline)
        except BaseException:
            self._release()
            raise
        for index, actor in enumerate(self.actors):
            in_thread(self._watch, index, actor)

    def stop(self) -> None:
        if os.getpid() == self._pid and not self._stopped.is_set():
            self._stopped.set()
            # Killing does not wait, so the workers first give back their memory, which the caller may want at once.
            futures.wait([RemoteReplica(actor).call("close") for actor in self.actors], timeout=10)
            self._release()

    def _release(self) -> None:
        kill([*self.actors, *self._reservation.holders])
        self._memory.erase()

    def _watch(self, index: int, actor: Any) -> None:
        pause = 1
        while not self._stopped.wait(pause):
            call = as_future(actor._health.remote)
            try:
                serves, fault = answer(call)
            except WorkerDiedError as error:
                serves, fault = False, None if call.done() else str(error)  # if it is gone, Ray is at work already
            if serves:
                pause = 1
            elif fault and not self._stopped.is_set():
                logger.warning("restarting replica %d: %s", index, fault)
                with contextlib.suppress(ConnectionError):
                    kill([actor], restart=True)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def await_start(actors: list[Any], deadline: Deadline) -> None:
    def started(actor: Any) -> None:
        await_scheduling(actor)
        as_future(actor.ready.remote).result()

    try:
        deadline.results([in_thread(started, actor) for actor in actors], "the workers to load the model")
    except TimeoutError as error:
        raise WorkerDiedError(f"{error} (start_timeout)") from None
