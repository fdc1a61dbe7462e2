"""The trainer's handle on a set of replicas, each a Ray actor."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any, Self

import ray
from ray import cloudpickle
from ray.exceptions import ActorHandleNotFoundError

from .actor import RolloutActor
from .cluster import ensure_ray
from .engine import checks
from .engine.connection import Connection
from .engine.frontend import Frontend
from .engine.options import Options
from .errors import ConfigError, NotReadyError, PlacementError, WorkerDiedError
from .placement import SCHEDULING_SECONDS, Device, on_node, own_node, resolve
from .remote import RemoteReplica, as_future
from .weight_sync.deadline import Deadline

_START_SECONDS = 1800.0


class RolloutPool(Frontend):
    """One replica of `model` on each of `devices`. docs/api.md lists the options, and docs/placement.md the devices.

    With no devices it reserves `gpus_per_worker` of one GPU from Ray, or uses the CPU if the cluster has no GPU.
    A pickled copy drives the same replicas from another process; only the original stops them.
    """

    def __init__(
        self,
        model: str | os.PathLike,
        *,
        devices: Any = None,
        tensor_parallel_size: int = 1,
        gpus_per_worker: float = 1.0,
        start_timeout: float = _START_SECONDS,
        **options: Any,
    ) -> None:
        parsed = vars(Options.parse(model, options)).copy()
        model = parsed.pop("model")
        share = checks.real(ConfigError, "gpus_per_worker", gpus_per_worker, 0, 1, above=True)
        deadline = Deadline(checks.real(ConfigError, "start_timeout", start_timeout, 0, 1e6, above=True))
        try:
            pickled = cloudpickle.dumps(parsed)
        except Exception as error:
            raise ConfigError(f"the loader and the other options must be picklable: {error}") from error
        ensure_ray()
        places = resolve(devices, tensor_parallel_size)
        if not places and not ray.cluster_resources().get("GPU"):
            places = [Device("cpu", own_node())]
        actor_class: Any = RolloutActor
        wanted: Sequence[Device | None] = places if places else [None]
        actors = [
            actor_class.options(**_ray_options(place, places, share)).remote(model, devices=place, _pickled=pickled)
            for place in wanted
        ]
        self._hold(actors, owned=True, deadline=deadline)

    @classmethod
    def from_actors(cls, handles: Iterable[Any]) -> Self:
        """A pool over `RolloutActor`s that the caller created, and that closing it leaves running."""
        actors = list(handles) if isinstance(handles, Iterable) else [handles]
        if not actors or not all(hasattr(actor, "_call") for actor in actors):
            raise ConfigError(f"from_actors needs one or more handles of RolloutActor, but got {actors!r:.200}")
        pool = cls.__new__(cls)
        pool._hold(actors, owned=False, deadline=Deadline(_START_SECONDS))
        return pool

    def _hold(self, actors: list[Any], owned: bool, deadline: Deadline) -> None:
        self._lock, self._closed = threading.Lock(), False
        self._actors = actors
        self._copied: tuple[str, bytes] | None = None
        try:
            _await_start(actors, deadline)
            self._open()
        except BaseException:
            _kill(actors if owned else [])
            raise
        self._stop: Callable[[], Any] = weakref.finalize(self, _stop, actors if owned else [], self._own)

    def _open(self) -> None:
        self._own = Connection(
            [RemoteReplica(actor) for actor in self._actors], own_node(), ray.util.get_node_ip_address()
        )
        self._leave = weakref.finalize(self, self._own.close)

    def _open_connection(self) -> Connection:
        with self._lock:
            if self._closed:
                raise NotReadyError("the pool has been closed")
            if self._copied:
                ensure_ray(self._copied[0])
                self._actors = cloudpickle.loads(self._copied[1])
                self._open()
                self._copied = None
            return self._own

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if not self._copied:
            self._leave()
            self._stop()

    def __getstate__(self) -> tuple[str, bytes]:
        if self._closed:
            raise NotReadyError("the pool has been closed")
        # The handles stay sealed until first use, since unpickling one would start a Ray of its own.
        return self._copied or (ray.get_runtime_context().gcs_address, cloudpickle.dumps(self._actors))

    def __setstate__(self, state: tuple[str, bytes]) -> None:
        self._lock, self._closed, self._copied = threading.Lock(), False, state
        self._stop = lambda: None


def _ray_options(place: Device | None, places: list[Device], share: float) -> dict[str, Any]:
    if place is None:
        return {"num_gpus": share}
    # Ray cannot reserve a GPU by id, so a named one is only masked in.
    variables = {"CUDA_VISIBLE_DEVICES": str(place.gpu), "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    if place.gpu == "cpu":
        cores = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == place.node)
        variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(max(int(cores) // places.count(place), 1))}
    return {"scheduling_strategy": on_node(str(place.node)), "runtime_env": {"env_vars": variables}}


def _await_start(actors: list[Any], deadline: Deadline) -> None:
    try:
        scheduled = [as_future(actor.__ray_ready__.remote()) for actor in actors]
        Deadline(min(SCHEDULING_SECONDS, deadline.left)).results(scheduled, "Ray to start the workers")
    except TimeoutError as error:
        free, total = (found.get("GPU", 0) for found in (ray.available_resources(), ray.cluster_resources()))
        raise PlacementError(f"{error}; {free:g} of the cluster's {total:g} GPUs are free") from None
    try:
        deadline.results([as_future(actor.ready.remote()) for actor in actors], "the workers to load the model")
    except TimeoutError as error:
        raise WorkerDiedError(f"{error} (start_timeout)") from None


def _stop(actors: list[Any], connection: Connection) -> None:
    if not connection.forked:
        # Killing does not wait, so the workers first give back their memory, which the caller may want at once.
        futures.wait([RemoteReplica(actor).call("close") for actor in actors], timeout=10)
        _kill(actors)


def _kill(actors: list[Any]) -> None:
    for actor in actors if ray.is_initialized() else ():
        with contextlib.suppress(ActorHandleNotFoundError):  # it went with an earlier Ray
            ray.kill(actor)
