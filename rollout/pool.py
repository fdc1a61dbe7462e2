"""The trainer's handle on a set of replicas, each a Ray actor."""

import atexit
import base64
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

from torch import distributed as dist

from .cluster import trainer_group
from .cluster.connect import address_for, ensure_ray, own_cluster, seal, unseal
from .cluster.launch import WorkerConfig
from .cluster.placement import PlacementArgs
from .cluster.rpc import RemoteWorker
from .cluster.startup import START_SECONDS
from .common import validate
from .common.deadline import Deadline
from .engine.client.engine_client import EngineClient, check_group, failing_together
from .engine.client.session import ClientSession
from .engine.limits import warn_of_a_small_cache
from .engine.options import Options
from .errors import ConfigError, NotReadyError
from .supervisor import Supervisor, await_actors


class RolloutPool(EngineClient):
    """Replicas of `model`, each on `tensor_parallel_size` of the `devices` or of the placement group's `bundles`.

    With neither, it reserves one replica's GPUs from Ray, or uses the CPU if the cluster has none. With `group`, all
    its ranks make this call together, and by default each rank's GPU gets a worker. A pickled copy drives the same
    replicas from another process; only the original restarts or stops them. See docs/deployment.md and docs/api.md.
    """

    def __init__(
        self,
        model: str | os.PathLike,
        *,
        devices: Any = None,
        tensor_parallel_size: int = 1,
        placement_group: Any = None,
        bundles: Any = None,
        gpus_per_worker: float = 1.0,
        group: dist.ProcessGroup | None = None,
        share_gpus_for_tests: bool = False,
        start_timeout: float = START_SECONDS,
        **options: Any,
    ) -> None:
        def parse() -> tuple[PlacementArgs, WorkerConfig]:
            placement_args = PlacementArgs(
                devices, tensor_parallel_size, placement_group, bundles, gpus_per_worker, share_gpus_for_tests
            )
            return placement_args, WorkerConfig.of(Options.parse(model, options), seconds)

        check_group(group)
        with failing_together(lambda: group, start_timeout):
            seconds = validate.seconds(ConfigError, "start_timeout", start_timeout)
        self._reset()
        try:
            if group is None:
                placement_args, config = parse()
                ensure_ray()
                self._start_actors(placement_args, config)
                self._open()
            else:
                self._start_together(group, parse, seconds)
            warn_of_a_small_cache(self._connection().model)
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_actors(cls, handles: Iterable[Any]) -> Self:
        """A pool over `RolloutActor`s that the caller created, and that closing it leaves running."""
        actors = list(handles) if isinstance(handles, Iterable) else [handles]
        if not actors or not all(hasattr(actor, "_health") for actor in actors):
            raise ConfigError(f"from_actors needs one or more handles of RolloutActor, but got {actors!r:.200}")
        if len({RemoteWorker(actor).id for actor in actors}) < len(actors):
            raise ConfigError("from_actors was given an actor twice")
        await_actors(actors, Deadline(START_SECONDS))
        pool = cls.__new__(cls)
        pool._reset()
        pool._actors = actors
        warn_of_a_small_cache(pool._open().model)
        return pool

    def _reset(self) -> None:
        self._lock, self._closed = threading.Lock(), False
        self._sealed: tuple[str, bytes] | None = None
        self._session: ClientSession | None = None
        self._steps_to_close: list[Callable[[], Any]] = []
        self._finalizer = weakref.finalize(self, _close, self._steps_to_close)

    def _start_actors(self, placement_args: PlacementArgs, config: WorkerConfig) -> None:
        supervisor = Supervisor(placement_args, config)
        self._actors = supervisor.actors
        self._steps_to_close.append(supervisor.stop)

    def _start_together(self, group: dist.ProcessGroup, parse: Callable[[], Any], seconds: float) -> None:
        deadline, parsed = Deadline(seconds), []

        def describe() -> str:
            parsed.extend(parse())
            return f"model={parsed[1].model!r}, {parsed[0]}"

        trainer_group.require_same_arguments(trainer_group.on_all_ranks(group, deadline, describe))
        placement_args, config = parsed
        own_devices = trainer_group.join_one_cluster(group, deadline)

        def start() -> tuple[str, str] | None:
            if group.rank():
                return None
            placement_args.devices = own_devices if placement_args.is_open else placement_args.devices
            self._start_actors(placement_args, config._replace(seconds=deadline.left))
            address, actors = self.__getstate__()
            return address, base64.b64encode(actors).decode()

        address, actors = trainer_group.on_all_ranks(group, deadline, start)[0]
        if group.rank():
            self._sealed = address, base64.b64decode(actors)
        members = trainer_group.on_all_ranks(group, deadline, lambda: self._connection().replicas.id)
        if not group.rank():
            self._steps_to_close.append(partial(trainer_group.await_other_ranks, self._connection(), members[1:]))

    def _open(self) -> ClientSession:
        self._session = ClientSession([RemoteWorker(actor) for actor in self._actors], address_for)
        self._steps_to_close.append(self._session.close)
        atexit.register(self._finalizer)  # so that it runs before Ray's own exit hook
        return self._session

    def _open_connection(self) -> ClientSession:
        with self._lock:
            if self._closed:
                raise NotReadyError("the pool has been closed")
            if self._session is None and self._sealed:
                ensure_ray(self._sealed[0])
                self._actors = unseal(self._sealed[1])
            return self._session or self._open()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        atexit.unregister(self._finalizer)
        self._finalizer()

    def __getstate__(self) -> tuple[str, bytes]:
        if self._closed:
            raise NotReadyError("the pool has been closed")
        # The handles stay sealed until first use, since unpickling one would start a Ray of its own.
        self._sealed = self._sealed or (own_cluster(), seal(self._actors))
        return self._sealed

    def __setstate__(self, state: tuple[str, bytes]) -> None:
        self._reset()
        self._sealed = state


def _close(steps: list[Callable[[], Any]]) -> None:
    with contextlib.ExitStack() as stack:
        for step in steps:
            stack.callback(step)
