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

from ..common import validate
from ..common.deadline import Deadline, answer, in_thread
from ..distributed.network import open_store
from ..distributed.process_group import GroupInitInfo
from ..distributed.tensor_parallel import DistributedTPGroup, TPGroup
from ..engine.options import Options
from ..engine.worker.build import Restart, WorkerContext
from ..engine.worker.worker import Worker
from ..errors import ConfigError, LoadError, RolloutError, WorkerDiedError
from .connect import address_for
from .placement import WorkerPlacement
from .rpc import RemoteWorker, as_future, kill
from .startup import await_scheduling, freeze_heap


class WorkerConfig(NamedTuple):
    """What every rank starts from."""

    model: str
    options: bytes
    """Pickled, so that no user code is imported until the device is settled."""
    seconds: float
    restart: Restart | None = None

    @classmethod
    def of(cls, options: Options, start_timeout: Any) -> "WorkerConfig":
        seconds = validate.seconds(ConfigError, "start_timeout", start_timeout)
        try:
            return cls(options.model, cloudpickle.dumps(vars(options)), seconds)
        except Exception as error:
            raise ConfigError(f"the loader and the other options must be picklable: {error}") from error


class _RemoteFollower(RemoteWorker):
    def send(self, method: str, args: tuple[Any, ...]) -> Future:
        future = super().send(method, args)
        if method == Worker.close.__qualname__:  # else it would exit slowly, and with noise from its libraries
            futures.wait([future], timeout=5)
            kill([self.actor])
        return future


@contextlib.contextmanager
def naming(rank: int, placement: WorkerPlacement) -> Iterator[None]:
    """Says in any error where it happened."""
    try:
        yield
    except RolloutError as error:
        raise type(error)(f"rank {rank} on {placement}: {error}") from error
    except Exception as error:
        raise WorkerDiedError(f"rank {rank} on {placement} failed to start: {type(error).__name__}: {error}") from error


def start_replica(placements: list[WorkerPlacement], config: WorkerConfig) -> Worker:
    deadline = Deadline(config.seconds)
    with naming(0, placements[0]):
        device = placements[0].bind_device()
    if len(placements) == 1:
        return _start_rank(config, placements[0], device, TPGroup(), [])

    host = address_for({placement.node for placement in placements})
    store, transport = open_store(host), "nccl" if device.type == "cuda" else "gloo"
    init_info = GroupInitInfo(uuid.uuid4().hex, transport, host, store.port, 0, len(placements))
    tp_group = DistributedTPGroup(init_info, device, deadline, store)
    actors = [
        _Follower.options(**placement.ray_options()).remote(config, placement, init_info._replace(rank=rank))  # type: ignore[attr-defined]
        for rank, placement in enumerate(placements[1:], 1)
    ]
    followers: list[RemoteWorker] = [_RemoteFollower(actor) for actor in actors]
    try:
        starts = [in_thread(_start_rank, config, placements[0], device, tp_group, followers)]
        starts += [in_thread(_await_follower, rank, placements[rank], each) for rank, each in enumerate(followers, 1)]
        worker = deadline.results(starts, "the ranks to load the model")[0]
    except BaseException:
        kill(actors)
        tp_group.close()
        raise
    in_thread(_watch, worker, placements, followers)
    return worker


def _await_follower(rank: int, placement: WorkerPlacement, follower: RemoteWorker) -> None:
    with naming(rank, placement):
        await_scheduling(follower.actor)
        failure = as_future(follower.actor.start_failure.remote).result()  # the caller has the deadline
    if failure:
        raise failure


def _start_rank(
    config: WorkerConfig, placement: WorkerPlacement, device: torch.device, tp_group: TPGroup, followers: list[Any]
) -> Worker:
    with naming(tp_group.rank, placement):
        try:
            options = Options(**cloudpickle.loads(config.options))
        except Exception as error:
            raise LoadError(f"cannot import the loader or its options: {error!r}") from error
        if device.type == "cuda":
            torch.cuda.set_device(device)  # a setting of each thread
        gpu = None if placement.gpu == "cpu" else placement.gpu
        context = WorkerContext(device, tp_group, placement.node, gpu, placement.host_bytes, config.restart)
        worker = Worker(options, context, followers)
    freeze_heap()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return worker


def _watch(worker: Worker, placements: list[WorkerPlacement], followers: list[RemoteWorker]) -> None:
    """A collective would wait for a lost rank, so the replica is ended from outside."""
    with contextlib.suppress(RolloutError):  # it has ended
        while True:
            worker.check_alive()
            for rank, call in enumerate([follower.call(Worker.check_alive) for follower in followers], 1):
                try:
                    answer(call)
                except RolloutError as error:
                    worker.fail(WorkerDiedError(f"rank {rank} on {placements[rank]} is lost: {error}"))
            time.sleep(1)
    kill(follower.actor for follower in followers)
    worker.fail(WorkerDiedError(f"the replica in process {os.getpid()} has ended"))


@ray.remote(num_cpus=0, max_concurrency=100, enable_task_events=False)  # type: ignore[call-overload]
class _Follower:
    def __init__(self, config: WorkerConfig, placement: WorkerPlacement, init_info: GroupInitInfo) -> None:
        def start() -> Worker:
            with naming(init_info.rank, placement):
                device = placement.bind_device()
            tp_group = DistributedTPGroup(init_info, device, Deadline(config.seconds), None)
            return _start_rank(config, placement, device, tp_group, [])

        self._worker = in_thread(start)

    async def start_failure(self) -> BaseException | None:
        await asyncio.wait([asyncio.wrap_future(self._worker)])
        return self._worker.exception()

    async def _call(self, method: str, args: tuple[Any, ...]) -> Any:
        return await asyncio.wrap_future(self._worker.result(timeout=0).send(method, args))
