"""The original handle's power over its actors: it restarts those that fail, and stops them all in the end."""

import logging
import os
import threading
import time
from concurrent import futures
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayTaskError

from .actor import LONGEST_PAUSE_SECONDS, RolloutActor
from .cluster.launch import WorkerConfig
from .cluster.nodes import live_nodes
from .cluster.placement import PlacementArgs, WorkerPlacement
from .cluster.recovery import RecoveryStore
from .cluster.reservation import Reservation
from .cluster.rpc import RemoteWorker, as_future, kill
from .cluster.startup import await_scheduling, within_start_timeout
from .common.deadline import Deadline, answer, in_thread
from .engine.worker.worker import Worker
from .errors import RolloutError, WorkerDiedError

logger = logging.getLogger(__name__)

_INLINE_BYTES = 64 << 10
"""Ray keeps an actor's arguments for its restarts only up to 100 KiB. It logs an error for any that are references."""


class Supervisor:
    """Ray restarts an actor whose process has ended, and handles on it stay valid. So a faulty one is killed."""

    def __init__(self, placement_args: PlacementArgs, config: WorkerConfig) -> None:
        self.actors: list[Any] = []
        self._reservation = Reservation()
        self._stopped, self._pid = threading.Event(), os.getpid()
        deadline = Deadline(config.seconds)
        actor_class: Any = RolloutActor
        try:
            replicas = placement_args.plan(self._reservation)
            self._plans: list[Any] = [(placements, config) for placements in replicas]
            if len(config.options) > _INLINE_BYTES:  # a loader may hold tensors
                self._plans = list(map(ray.put, self._plans))
            for placements, plan in zip(replicas, self._plans, strict=True):
                starter = actor_class.options(max_restarts=-1, **placements[0].ray_options())
                self.actors.append(starter.remote(None, _planned=plan))
            await_actors(self.actors, deadline, [placements[0] for placements in replicas])
        except BaseException:
            self._release()
            raise
        for index, actor in enumerate(self.actors):
            in_thread(self._watch, index, actor, replicas[index])

    def stop(self) -> None:
        if os.getpid() == self._pid and not self._stopped.is_set():
            self._stopped.set()
            # Killing does not wait, so the workers first give back their memory, which the caller may want at once.
            futures.wait([RemoteWorker(actor).call(Worker.close) for actor in self.actors], timeout=10)
            self._release()

    def _release(self) -> None:
        kill([*self.actors, *self._reservation.holders])
        self._plans = []
        for actor in self.actors:
            RecoveryStore(RemoteWorker(actor).id).erase()

    def _watch(self, index: int, actor: Any, placements: list[WorkerPlacement]) -> None:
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
                if gone := {placement.node for placement in placements} - live_nodes().keys():
                    logger.warning("giving up replica %d: node %s has left the cluster", index, gone.pop())
                    return kill([actor])
                logger.warning("restarting replica %d: %s", index, fault)
                kill([actor], restart=True)
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def await_actors(actors: list[Any], deadline: Deadline, places: list[WorkerPlacement] | None = None) -> None:
    """`places` are those of new actors. Without them the actors are the caller's, and Ray may be restarting them."""

    def started(index: int, actor: Any) -> None:
        while True:
            try:
                await_scheduling(actor)
                return as_future(actor.ready.remote).result()
            except RolloutError as error:
                if places and not isinstance(error.__cause__, RayTaskError):  # a worker's own error says where it was
                    raise type(error)(f"rank 0 on {places[index]} did not start: {error}") from error
                if not isinstance(error.__cause__, ActorUnavailableError) or not deadline.left:
                    raise
                time.sleep(0.5)

    with within_start_timeout():
        deadline.results([in_thread(started, *each) for each in enumerate(actors)], "the workers to load the model")
