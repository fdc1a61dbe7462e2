"""The Ray actor that is one replica."""

import asyncio
import contextlib
import gc
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
import torch
from ray import cloudpickle
from ray.util.metrics import Gauge

from .engine import stats
from .engine.engine import Engine
from .engine.frontend import gather
from .engine.options import Options
from .engine.outputs import RequestOutput
from .engine.prompts import as_batch
from .engine.worker import Worker, WorkerInfo
from .errors import LoadError, PlacementError, RolloutError
from .placement import occupy, own_node, resolve
from .weight_sync.deadline import in_thread

_METRICS_SECONDS = 2


@ray.remote(num_cpus=0, max_concurrency=10_000)  # type: ignore[call-overload]
class RolloutActor:
    """One replica, for trainers that manage actors themselves: `RolloutActor.options(num_gpus=1).remote(model)`.

    It runs on the one entry of `devices`, or else on the GPU that Ray gave it, or else on the CPU. The other options
    are those of `Engine`. `RolloutPool.from_actors` gives such actors the whole interface, weight updates included.
    """

    def __init__(
        self, model: str | os.PathLike, *, devices: Any = None, tensor_parallel_size: int = 1, **options: Any
    ) -> None:
        # Ray would turn an error in the constructor into a dead actor, so start-up runs beside it.
        self._worker = in_thread(_start, model, devices, tensor_parallel_size, options)

    async def ready(self) -> None:
        """Wait until the model is loaded, and raise any start-up error."""
        await self._started()

    async def generate(
        self, prompts: Any, params: Any = None, *, chat_template_kwargs: Any = None, progress: bool = False
    ) -> list[RequestOutput]:
        start = partial((await self._own_engine())._start_prompts, as_batch(prompts), params, chat_template_kwargs)
        return await _run(start, "prompt", progress)

    async def score(self, sequences: Any, *, temperature: float = 1.0) -> list[list[float]]:
        return await _run(partial((await self._own_engine())._start_scoring, sequences, temperature), "sequence")

    async def workers(self) -> list[WorkerInfo]:
        return [(await self._started()).info]

    async def stats(self) -> dict[str, float]:
        return stats.combine([await self._call("stats")])

    async def _call(self, method: str, *args: Any) -> Any:
        """How pools reach the worker."""
        return await asyncio.wrap_future((await self._started()).call(method, *args))

    async def _started(self) -> Worker:
        return await asyncio.wrap_future(self._worker)

    async def _own_engine(self) -> Engine:
        worker = await self._started()
        if not hasattr(self, "_engine"):
            self._engine = Engine._around(worker)
        return self._engine


async def _run(start: Callable[[], list[Any]], kind: str, progress: bool = False) -> list[Any]:
    """Start requests and wait for them off the event loop. `ray.cancel` ends them."""
    starting = in_thread(start)
    try:
        return await asyncio.wrap_future(in_thread(lambda: gather(starting.result(), kind, progress)))
    except asyncio.CancelledError:
        in_thread(lambda: [future.cancel() for future in starting.result()])
        raise


def _start(model: Any, devices: Any, tensor_parallel_size: int, options: dict[str, Any]) -> Worker:
    places = resolve(devices, tensor_parallel_size)
    if len(places) > 1:
        raise PlacementError(f"a RolloutActor is one replica on one device, but was given {len(places)} devices")
    device = occupy(places[0] if places else None)
    if "_pickled" in options:  # from a pool, so that no user code is imported until the device is settled
        try:
            options = cloudpickle.loads(options["_pickled"])
        except Exception as error:
            raise LoadError(f"cannot import the loader or its options on node {own_node()}: {error!r}") from error
    worker = Worker(Options.parse(model, options), device, own_node())
    # This process is ours. Without the freeze, each full collection would walk all of torch and transformers.
    gc.collect()
    gc.freeze()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    threading.Thread(target=_export_metrics, args=[worker], name="rollout-metrics", daemon=True).start()
    return worker


def _export_metrics(worker: Worker) -> None:
    tags = {"device": worker.info.uuid or "cpu", "pid": str(worker.info.pid)}
    gauges: dict[str, Gauge] = {}
    with contextlib.suppress(RolloutError):  # the engine has ended
        while True:
            for name, value in stats.combine([worker.stats()]).items():
                if name not in gauges:
                    gauges[name] = Gauge(f"rollout_{name}", name.replace("_", " "), tuple(tags))
                gauges[name].set(value, tags)
            time.sleep(_METRICS_SECONDS)
