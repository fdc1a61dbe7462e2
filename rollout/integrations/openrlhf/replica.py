"""One replica inside a Ray actor, on the GPUs that Ray gave the actor or on bundles of its placement group."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
import torch

from ...cluster.placement import Device, PlacementArgs, WorkerPlacement
from ...cluster.reservation import Reservation, given_by_ray
from ...cluster.startup import START_SECONDS, freeze_heap
from ...common import validate
from ...common.deadline import Deadline, in_thread
from ...common.failures import failing_as
from ...distributed.process_group import GroupInitInfo
from ...engine.client.engine_client import TIMEOUT, EngineClient
from ...engine.engine import Engine
from ...engine.options import Options
from ...errors import ConfigError, WorkerDiedError
from ...pool import RolloutPool
from .groups import Group
from .members import Members
from .outputs import Texts

_WITHOUT_EFFECT = (
    "distributed_executor_backend",
    "enable_prefix_caching",
    "enable_sleep_mode",
    "enforce_eager",
    "full_determinism",
    "worker_extension_cls",
)
"""Options of vLLM that ask for what is always on here, or change no result."""


@dataclass(frozen=True)
class Replica:
    engine: EngineClient
    members: Members
    texts: Texts
    device: torch.device
    timeout: float
    reservation: Reservation
    """Ray keeps the further bundles' GPUs set aside for as long as this lives."""

    def join(self, kind: type[Group], host: str, port: int, rank: int, size: int, name: str, backend: str) -> None:
        """Join the trainer's group, as `tensor_parallel_size` ranks from `rank` on, and leave any earlier one."""
        validate.known(ConfigError, "backend", [backend], ("nccl", "gloo"))
        port = validate.integer(ConfigError, "master_port", port, 0, 65535)
        size = validate.integer(ConfigError, "world_size", size, self.members.size + 1)
        rank = validate.integer(ConfigError, "rank_offset", rank, 1, size - self.members.size)
        self.members.join(GroupInitInfo(name, backend, host, port, rank, size), kind)

    def sleep(self, level: int) -> None:
        level = validate.integer(ConfigError, "level", level, 1, 2)
        self.engine.sleep(keep_weights=level == 1, timeout=self.timeout)

    def finish_reading(self, last: bool) -> None:
        """The trainer may then overwrite the weight that it sent. After the last, the copies' memory is given back."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        if last:
            self.members.empty_cache()


def start_replica(
    model: str | os.PathLike,
    *,
    tensor_parallel_size: int = 1,
    bundle_indices: Sequence[int] | None = None,
    num_gpus: float = 1.0,
    share_gpus_for_tests: bool = False,
    timeout: float = TIMEOUT,
    **options: Any,
) -> Future[Replica]:
    """Call it in the actor's constructor, where Ray says what the actor holds. The arguments are `LLMRayActor`'s."""
    options = {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
    allocation, group = given_by_ray(), ray.util.get_current_placement_group()

    def start() -> Replica:
        seconds, reservation = validate.seconds(ConfigError, "timeout", timeout), Reservation()
        Options.parse(model, options)
        placement_args = PlacementArgs(
            tensor_parallel_size=tensor_parallel_size,
            placement_group=group if bundle_indices is not None or not allocation.gpus else None,
            bundles=bundle_indices,
            gpus_per_worker=num_gpus,
            share_gpus_for_tests=share_gpus_for_tests,
        )
        with placement_args.plan_replica(reservation, allocation if allocation.gpus else None) as placements:
            device = placements[0].bind_device()
            engine = _start_engine(placements, device, model, options)
        freeze_heap()
        return Replica(
            engine, Members(placements, device, seconds), Texts(engine.tokenizer), device, seconds, reservation
        )

    return in_thread(start)


def await_replica(starting: Future[Replica]) -> Replica:
    with failing_as(WorkerDiedError, "the start"):
        return Deadline(START_SECONDS).results([starting], "the model to load")[0]


def _start_engine(
    placements: list[WorkerPlacement], device: torch.device, model: str | os.PathLike, options: Mapping[str, Any]
) -> EngineClient:
    if (size := len(placements)) == 1:
        return Engine(model, device=device, **options)
    devices = [Device(placement.gpu, placement.node) for placement in placements]
    shared = any(placement.shares_gpu for placement in placements)
    return RolloutPool(model, devices=devices, tensor_parallel_size=size, share_gpus_for_tests=shared, **options)
