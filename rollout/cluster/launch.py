"""Starts the workers of one replica: rank 0 in this process, and the others as actors that die with it."""

import asyncio
import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray
import torch
from ray import cloudpickle

from ..common.deadline import Deadline, answer, in_thread
from ..distributed.network import open_store
from ..distributed.process_group import Invitation
from ..distributed.tensor_parallel import ParallelTeam, Team
from ..engine.options import Options
from ..engine.worker.build import Berth
from ..engine.worker.worker import Worker
from ..errors import ConfigError, LoadError, RolloutError, WorkerDiedError
from .connect import address_for
from .placement import Site
from .rpc import RemoteReplica, as_future, kill
from .startup import await_scheduling, freeze_heap


class Recipe(NamedTuple):
    """What every rank starts from."""

    model: str
    options: bytes
    """Pickled, so that no user code is imported until the device is settled."""
    overrides: dict[str, Any]
    seconds: float
    restarted: bool = False

    @classmethod
    def of(cls, options: Options, seconds: float) -> "Recipe":
        try:
            return cls(options.model, cloudpickle.dumps(vars(options)), {}, seconds)
        except Exception as error:
            raise ConfigError(f"the loader and the other options must be picklable: {error}") from error


class _Following(RemoteReplica):
    def call(self, method: str, *args: Any) -> Future:
        future = super().call(method, *args)
        if method == "close":  # left to its owner's death, it would exit slowly, and with noise from its libraries
            futures.wait([future], timeout=5)
            kill([self.actor])
        return future


@contextlib.contextmanager
def naming(rank: int, site: Site) -> Iterator[None]:
    """Says in any error where it happened."""
    try:
        yield
    except RolloutError as error:
        raise type(error)(f"rank {rank} on {site}: {error}") from error
    except Exception as error:
        raise WorkerDiedError(f"rank {rank} on {site} failed to start: {type(error).__name__}: {error}") from error


def start_replica(sites: list[Site], recipe: Recipe) -> Worker:
    deadline = Deadline(recipe.seconds)
    with naming(0, sites[0]):
        device = sites[0].occupy()
    if len(sites) == 1:
        return _start_rank(recipe, sites[0], device, Team(), [])

    host = address_for({site.node for site in sites})
    store, transport = open_store(host), "nccl" if device.type == "cuda" else "gloo"
    invitation = Invitation(uuid.uuid4().hex, transport, host, store.port, 0, len(sites))
    team = ParallelTeam(invitation, device, deadline, store)
    actors = [
        _Follower.options(**site.ray_options()).remote(recipe, site, invitation._replace(rank=rank))  # type: ignore[attr-defined]
        for rank, site in enumerate(sites[1:], 1)
    ]
    followers: list[RemoteReplica] = [_Following(actor) for actor in actors]
    try:
        starts = [in_thread(_start_rank, recipe, sites[0], device, team, followers)]
        starts += [in_thread(_await_follower, rank, sites[rank], own) for rank, own in enumerate(followers, 1)]
        worker = deadline.results(starts, "the ranks to load the model")[0]
    except BaseException:
        kill(actors)
        team.close()
        raise
    in_thread(_watch, worker, sites, followers)
    return worker


def _await_follower(rank: int, site: Site, follower: RemoteReplica) -> None:
    with naming(rank, site):
        await_scheduling(follower.actor)
        failure = as_future(follower.actor.start_failure.remote).result()  # the caller has the deadline
    if failure:
        raise failure


def _start_rank(recipe: Recipe, site: Site, device: torch.device, team: Team, followers: list[Any]) -> Worker:
    with naming(team.rank, site):
        try:
            options = Options(**cloudpickle.loads(recipe.options) | recipe.overrides)
        except Exception as error:
            raise LoadError(f"cannot import the loader or its options: {error!r}") from error
        if device.type == "cuda":
            torch.cuda.set_device(device)  # a setting of each thread
        gpu = None if site.gpu == "cpu" else site.gpu
        worker = Worker(options, Berth(device, team, site.node, gpu, site.host_bytes, recipe.restarted), followers)
    freeze_heap()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return worker


def _watch(worker: Worker, sites: list[Site], followers: list[RemoteReplica]) -> None:
    """A collective would wait for a lost rank, so the replica is ended from outside."""
    with contextlib.suppress(RolloutError):  # it has ended
        while True:
            worker.check_alive()
            for rank, call in enumerate([follower.call("check_alive") for follower in followers], 1):
                try:
                    answer(call)
                except RolloutError as error:
                    worker.fail(WorkerDiedError(f"rank {rank} on {sites[rank]} is lost: {error}"))
            time.sleep(1)
    kill(follower.actor for follower in followers)
    worker.fail(WorkerDiedError(f"the replica in process {os.getpid()} has ended"))


@ray.remote(num_cpus=0, max_concurrency=100, enable_task_events=False)  # type: ignore[call-overload]
class _Follower:
    def __init__(self, recipe: Recipe, site: Site, invitation: Invitation) -> None:
        def start() -> Worker:
            with naming(invitation.rank, site):
                device = site.occupy()
            return _start_rank(
                recipe, site, device, ParallelTeam(invitation, device, Deadline(recipe.seconds), None), []
            )

        self._worker = in_thread(start)

    async def start_failure(self) -> BaseException | None:
        await asyncio.wait([asyncio.wrap_future(self._worker)])
        return self._worker.exception()

    async def _call(self, method: str, *args: Any) -> Any:
        return await asyncio.wrap_future(self._worker.result(timeout=0).call(method, *args))
