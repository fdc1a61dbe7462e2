"""The actor. Ray runs its calls one at a time, and a caller's in order, which is what pairs them with broadcasts."""

import dataclasses
import os
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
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
from ...engine.outputs import RequestOutput
from ...engine.protocol import WorkerInfo
from ...errors import ConfigError, InvalidRequestError, WorkerDiedError
from ...pool import RolloutPool
from .members import Members
from .requests import Batch
from .updates import Updates

_WITHOUT_EFFECT = (
    "distributed_executor_backend",
    "enable_prefix_caching",
    "enable_sleep_mode",
    "enforce_eager",
    "full_determinism",
    "noset_visible_devices",
    "num_actors",
    "worker_cls",
    "worker_extension_cls",
)


@ray.remote(num_cpus=0)
class LLMRayActor:
    """One replica behind the methods of OpenRLHF's actor of this name. It also takes the options of `Engine`.

    It runs on the GPUs that Ray gave it, and on `num_gpus` of one in each further bundle of `bundle_indices`.
    `timeout` is in seconds, for joining a group, a whole weight update, a sleep or a wake.
    """

    def __init__(
        self,
        model: str | os.PathLike,
        *,
        tensor_parallel_size: int = 1,
        bundle_indices: Sequence[int] | None = None,
        num_gpus: float = 1.0,
        share_gpus_for_tests: bool = False,
        timeout: float = TIMEOUT,
        **options: Any,
    ) -> None:
        options = {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
        allocation, group = given_by_ray(), ray.util.get_current_placement_group()
        self._timeout, self._reservation = timeout, Reservation()
        self._seed = None if options.get("seed") == -1 else options.get("seed")
        self._batches: defaultdict[int, deque[Batch]] = defaultdict(deque)
        self._calls: Counter[int] = Counter()

        def start() -> None:
            seconds = validate.seconds(ConfigError, "timeout", timeout)
            Options.parse(model, options)
            placement_args = PlacementArgs(
                tensor_parallel_size=tensor_parallel_size,
                placement_group=group if bundle_indices is not None or not allocation.gpus else None,
                bundles=bundle_indices,
                gpus_per_worker=num_gpus,
                share_gpus_for_tests=share_gpus_for_tests,
            )
            with placement_args.plan_replica(self._reservation, allocation if allocation.gpus else None) as placements:
                self._device = placements[0].bind_device()
                self._engine = _start_engine(placements, self._device, model, options)
                self._members, self._updates = (
                    Members(placements, self._device, seconds),
                    Updates(self._engine, seconds),
                )
            freeze_heap()

        # Ray would turn an error in the constructor into a dead actor.
        self._starting = in_thread(start)

    def ready(self) -> None:
        """Wait until the model is loaded, and raise any start-up error."""
        with failing_as(WorkerDiedError, "the start"):
            Deadline(START_SECONDS).results([self._starting], "the model to load")

    def init_process_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str,
        backend: str = "nccl",
        use_ray: bool = False,
    ) -> None:
        """Join the trainer's group, as `tensor_parallel_size` ranks from `rank_offset` on, and leave any earlier."""
        self.ready()
        validate.known(ConfigError, "backend", [backend], ("nccl", "gloo"))
        port = validate.integer(ConfigError, "master_port", master_port, 0, 65535)
        size = validate.integer(ConfigError, "world_size", world_size, self._members.size + 1)
        rank = validate.integer(ConfigError, "rank_offset", rank_offset, 1, size - self._members.size)
        self._updates.start_afresh()
        self._members.join(GroupInitInfo(group_name, backend, master_address, port, rank, size), use_ray)

    def update_weight(self, name: str, dtype: torch.dtype, shape: Sequence[int], empty_cache: bool = False) -> None:
        """Receive rank 0's next broadcast. The call that completes the model returns once that is being served."""
        self._take(name, lambda: self._members.receive(name, dtype, shape))

    def update_weight_cuda_ipc(
        self,
        name: str,
        dtype: torch.dtype,
        shape: Sequence[int],
        ipc_handles: Mapping[str, Any],
        empty_cache: bool = False,
    ) -> None:
        """Copy a weight from the memory of a trainer on the same GPU."""
        self._take(name, lambda: self._members.open(name, ipc_handles))

    def generate(
        self, prompts: Any = None, sampling_params: Any = None, prompt_token_ids: Any = None, use_tqdm: bool = False
    ) -> list[RequestOutput]:
        if (prompts is None) == (prompt_token_ids is None):
            raise InvalidRequestError("give either prompts or prompt_token_ids")
        return Batch(self._idle_engine(), prompt_token_ids if prompts is None else prompts, sampling_params).results()

    def add_requests(self, actor_rank: int = 0, *, sampling_params: Any, prompt_token_ids: Any) -> None:
        """Start at once, since later ranks' requests join the running batch. Their order changes no sample."""
        origin = f"{self._seed} {actor_rank} {self._calls[actor_rank]}"
        seed = None if self._seed is None else random.Random(origin).getrandbits(63)
        self._batches[actor_rank].append(Batch(self._idle_engine(), prompt_token_ids, sampling_params, seed))
        self._calls[actor_rank] += 1

    def get_responses(self, actor_rank: int = 0) -> list[RequestOutput]:
        """Wait for the rank's oldest `add_requests` that has not been answered."""
        if not self._batches[actor_rank]:
            raise InvalidRequestError(f"actor_rank {actor_rank!r} has no requests; call add_requests first")
        return self._batches[actor_rank].popleft().results()

    def reset_prefix_cache(self) -> None:
        """There is nothing to do: a page from before an update is never reused."""

    def sleep(self, level: int = 1) -> None:
        """Level 1 keeps the weights in host memory, and level 2 drops them."""
        level = validate.integer(ConfigError, "level", level, 1, 2)
        self._idle_engine().sleep(keep_weights=level == 1, timeout=self._timeout)

    def wake_up(self) -> None:
        self._idle_engine().wake_up(timeout=self._timeout)

    def workers(self) -> list[WorkerInfo]:
        """As a pool gives them, with Ray's node ids."""
        self.ready()
        return [
            dataclasses.replace(worker, node=placement.node, uuid=None if placement.gpu == "cpu" else placement.gpu)
            for worker, placement in zip(self._engine.workers(), self._members.placements, strict=False)
        ]

    def stats(self) -> dict[str, float]:
        self.ready()
        return self._engine.stats()

    def _idle_engine(self) -> EngineClient:
        self.ready()
        self._updates.require_none_under_way()
        return self._engine

    def _take(self, name: str, fetch: Callable[[], torch.Tensor]) -> None:
        self.ready()
        try:
            self._updates.add(name, fetch)
        finally:
            if self._device.type == "cuda":  # the trainer may now overwrite its memory
                torch.cuda.current_stream(self._device).synchronize()
            if not self._updates.under_way:
                self._members.empty_cache()


def _start_engine(placements: list[WorkerPlacement], device: torch.device, model: Any, options: Any) -> EngineClient:
    if (size := len(placements)) == 1:
        return Engine(model, device=device, **options)
    devices = [Device(placement.gpu, placement.node) for placement in placements]
    shared = any(placement.shares_gpu for placement in placements)
    return RolloutPool(model, devices=devices, tensor_parallel_size=size, share_gpus_for_tests=shared, **options)
