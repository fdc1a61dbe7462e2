"""The Ray actor that is one replica."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import ray
from ray.util.metrics import Gauge

from .cluster.launch import WorkerConfig, start_replica
from .cluster.placement import PlacementArgs, WorkerPlacement
from .cluster.recovery import RecoveryStore
from .cluster.reservation import Reservation, given_by_ray
from .cluster.startup import START_SECONDS, within_start_timeout
from .common.deadline import Deadline, in_thread
from .engine import stats
from .engine.client.engine_client import TIMEOUT
from .engine.client.future import gather
from .engine.client.prompts import as_batch
from .engine.engine import Engine
from .engine.limits import warn_of_a_small_cache
from .engine.options import Options
from .engine.outputs import RequestOutput
from .engine.protocol import WorkerInfo
from .engine.worker.build import Restart
from .engine.worker.worker import Worker
from .errors import RolloutError, WorkerDiedError
from .weight_sync.replica_state import BEHIND, OTHER_WEIGHTS, ReplicaState
from .weight_sync.transaction import TransactionApi

logger = logging.getLogger(__name__)

LONGEST_PAUSE_SECONDS = 60
"""Between two tries to restart."""
_METRICS_SECONDS = 2


@ray.remote(num_cpus=0, max_concurrency=10_000, enable_task_events=False)  # type: ignore[call-overload]
class RolloutActor:
    """One replica, for trainers that manage actors themselves: `RolloutActor.options(num_gpus=1).remote(model)`.

    It takes the arguments of `RolloutPool` but for `group`. With no placement it runs on the GPUs that Ray gave it, or
    else on the CPU. It is rank 0, and owns the other ranks. `RolloutPool.from_actors` gives such actors the whole
    interface, weight updates included.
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
        share_gpus_for_tests: bool = False,
        start_timeout: float = START_SECONDS,
        _planned: tuple[list[WorkerPlacement], WorkerConfig] | None = None,
        **options: Any,
    ) -> None:
        store, allocation = RecoveryStore(str(ray.get_runtime_context().get_actor_id())), given_by_ray()
        self._reservation = Reservation()

        def start() -> Worker:
            if _planned:  # by a pool
                return _start(*_planned, store)
            placement_args = PlacementArgs(
                devices, tensor_parallel_size, placement_group, bundles, gpus_per_worker, share_gpus_for_tests
            )
            config = WorkerConfig.of(Options.parse(model, options), start_timeout)
            with placement_args.plan_replica(self._reservation, allocation) as placements:
                warn_of_a_small_cache((worker := _start(placements, config, store)).model)
                return worker

        # Ray would turn an error in the constructor into a dead actor, so start-up runs beside it.
        self._worker = in_thread(start)

    async def ready(self) -> None:
        """Wait until the model is loaded, and raise any start-up error."""
        await self._started()

    async def generate(
        self, prompts: Any, params: Any = None, *, chat_template_kwargs: Any = None, progress: bool = False
    ) -> list[RequestOutput]:
        engine = await self._own_engine()
        start, batch = engine._starter(), as_batch(prompts)
        counts = engine._connection().dispatcher.counts if progress else None
        return await _run(lambda: start(engine._prompt_jobs(batch, params, chat_template_kwargs)), "prompt", counts)

    async def abort_all(self) -> None:
        """Makes the calls of `generate` that are under way on this actor return what they have."""
        await asyncio.wrap_future(in_thread((await self._own_engine()).abort_all))

    async def score(self, sequences: Any, *, temperature: float = 1.0) -> list[list[float]]:
        return await _run(partial((await self._own_engine())._start_scoring, sequences, temperature), "sequence")

    async def score_top_k(
        self, sequences: Any, k: int, *, temperature: float = 1.0
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        start = partial((await self._own_engine())._start_top_k_scoring, sequences, k, temperature)
        return await _run(start, "sequence")

    async def sleep(self, keep_weights: bool = True, *, running: str = "wait", timeout: float = TIMEOUT) -> None:
        sleep = partial((await self._own_engine()).sleep, keep_weights, running=running, timeout=timeout)
        await asyncio.wrap_future(in_thread(sleep))

    async def wake_up(self, *, timeout: float = TIMEOUT) -> None:
        await asyncio.wrap_future(in_thread(partial((await self._own_engine()).wake_up, timeout=timeout)))

    async def workers(self) -> list[WorkerInfo]:
        return await asyncio.wrap_future((await self._started()).call(Worker.workers))

    async def stats(self) -> dict[str, float]:
        return stats.combine([await asyncio.wrap_future((await self._caught_up()).call(Worker.stats))])

    async def _call(self, method: str, args: tuple[Any, ...]) -> Any:
        """How pools reach the worker."""
        if not self._worker.done() or self._worker.exception():
            state = f"failed to start: {self._worker.exception()}" if self._worker.done() else "is starting"
            raise WorkerDiedError(f"a worker {state}")
        return await asyncio.wrap_future(self._worker.result().send(method, args))

    async def _health(self) -> tuple[bool, str | None]:
        """Whether the replica runs, and any fault that calls for a restart."""
        if not self._worker.done():
            return False, None
        try:
            self._worker.result().check_alive()
        except Exception as error:
            return False, str(error)
        return True, None

    async def _started(self) -> Worker:
        return await asyncio.wrap_future(self._worker)

    async def _caught_up(self) -> Worker:
        await asyncio.wrap_future((worker := await self._started()).call(TransactionApi.catch_up))
        return worker

    async def _own_engine(self) -> Engine:
        worker = await self._caught_up()
        if not hasattr(self, "_engine"):
            self._engine = Engine._around(worker)
        return self._engine


async def _run(start: Callable[[], list[Any]], kind: str, counts: Callable[[], Any] | None = None) -> list[Any]:
    """Start requests and wait for them off the event loop. `ray.cancel` ends them."""
    starting = in_thread(start)
    try:
        return await asyncio.wrap_future(in_thread(lambda: gather(starting.result(), kind, counts)))
    except asyncio.CancelledError:
        in_thread(lambda: [future.cancel() for future in starting.result()])
        raise


def _start(placements: list[WorkerPlacement], config: WorkerConfig, store: RecoveryStore) -> Worker:
    """After a restart, the replica goes on from what the `store` has of its earlier life."""
    if first_start := store.recall("start"):  # the clients count on the same limits as before
        config = config._replace(restart=Restart(**first_start["plan"], behind=bool(_missed(store))))
    with within_start_timeout(), _backing_off(store):
        starting = in_thread(start_replica, placements, config)
        (worker,) = Deadline(config.seconds).results([starting], "the model to load")
    coordinator = worker.coordinator
    if state := _missed(store):
        coordinator.set_state(state)
    elif first_start and worker.checksums() != first_start["checksums"]:
        logger.warning(OTHER_WEIGHTS)
        coordinator.set_state(coordinator.state.lost_weights(OTHER_WEIGHTS))
    if not first_start:
        runner = worker.core.runner
        drafter = {"has_head": bool(worker.weights.optional), "drafts": bool(runner.limits.draft_widths)}
        plan = {"kv_cache_bytes": len(runner.kv_arena.bytes), **drafter}
        store.keep("start", {"plan": plan, "checksums": worker.checksums()})
    coordinator.records = store
    coordinator.catch_up()
    in_thread(_export_metrics, worker, placements[0].gpu)
    return worker


def _missed(store: RecoveryStore) -> ReplicaState | None:
    """The state to start in, unless the loader's weights are still the current ones."""
    if update := store.recall("update") or ([0, 0] if store.recall("receiving") else None):
        return ReplicaState(version=update[0], latest_epoch=update[1], not_ready_reason=BEHIND)
    return None


@contextlib.contextmanager
def _backing_off(store: RecoveryStore) -> Iterator[None]:
    """Ray restarts a process at once, however often it has died in this block."""
    if crashes := store.recall("crashes") or 0:
        logger.warning("this worker's process has died %d times in a row while it started; out of memory?", crashes)
        time.sleep(min(2**crashes, LONGEST_PAUSE_SECONDS))
    store.keep("crashes", crashes + 1)
    try:
        yield
    finally:
        store.keep("crashes", 0)


def _export_metrics(worker: Worker, device: str) -> None:
    tags = {"device": device, "pid": str(os.getpid())}
    gauges: dict[str, Gauge] = {}
    with contextlib.suppress(RolloutError):  # the engine has ended
        while True:
            for name, value in stats.combine([worker.stats()]).items():
                if name not in gauges:
                    gauges[name] = Gauge(f"rollout_{name}", name.replace("_", " "), tuple(tags))
                gauges[name].set(value, tags)
            time.sleep(_METRICS_SECONDS)
