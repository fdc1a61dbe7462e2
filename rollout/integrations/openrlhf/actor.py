"""The actor. Ray runs its calls one at a time, and a caller's in order, which is what pairs them with broadcasts."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
import torch

from ...engine.client.engine_client import TIMEOUT
from ...engine.client.prompts import as_batch
from ...engine.outputs import RequestOutput
from ...engine.protocol import WorkerInfo
from ...errors import InvalidRequestError
from .groups import RayGroup, TorchGroup
from .replica import Replica, await_replica, start_replica
from .requests import translate_params, translate_prompt
from .updates import Updates


@ray.remote(num_cpus=0)
class LLMRayActor:
    """One replica behind the methods of the actor that other trainers have taken from OpenRLHF.

    It runs on the GPUs that Ray gave it, and on `num_gpus` of one in each further bundle of `bundle_indices`.
    `timeout` is in seconds, for joining a group, a whole weight update, a sleep or a wake. It also takes the options of
    `Engine`.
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
        # It does not wait, since Ray would turn an error in the constructor into a dead actor.
        self._starting = start_replica(
            model,
            tensor_parallel_size=tensor_parallel_size,
            bundle_indices=bundle_indices,
            num_gpus=num_gpus,
            share_gpus_for_tests=share_gpus_for_tests,
            timeout=timeout,
            **options,
        )
        self._made_updates: Updates | None = None

    def ready(self) -> None:
        """Wait until the model is loaded, and raise any start-up error."""
        await_replica(self._starting)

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
        self._updates.start_afresh()
        kind = RayGroup if use_ray else TorchGroup
        self._replica.join(kind, master_address, master_port, rank_offset, world_size, group_name, backend)

    def update_weight(self, name: str, dtype: torch.dtype, shape: Sequence[int], empty_cache: bool = False) -> None:
        """Receive rank 0's next broadcast. The call that completes the model returns once that is being served."""
        self._take(name, lambda: self._replica.members.receive(name, dtype, shape))

    def update_weight_cuda_ipc(
        self,
        name: str,
        dtype: torch.dtype,
        shape: Sequence[int],
        ipc_handles: Mapping[str, Any],
        empty_cache: bool = False,
    ) -> None:
        """Copy a weight from the memory of a trainer on the same GPU."""
        self._take(name, lambda: self._replica.members.open(name, ipc_handles))

    def generate(
        self, prompts: Any = None, sampling_params: Any = None, prompt_token_ids: Any = None, use_tqdm: bool = False
    ) -> list[RequestOutput]:
        if (prompts is None) == (prompt_token_ids is None):
            raise InvalidRequestError("give either prompts or prompt_token_ids")
        given = prompt_token_ids if prompts is None else prompts
        batch = list(map(translate_prompt, [given] if isinstance(given, Mapping) else as_batch(given)))
        if isinstance(sampling_params, list | tuple):
            each = list(map(translate_params, sampling_params))
        else:
            each = [translate_params(sampling_params)] * len(batch)
        if any(settings.logprobs for settings in each):
            raise InvalidRequestError("leave logprobs out: a completion always has them, as one float per token")
        outputs = self._idle_replica().engine.generate(batch, [settings.params for settings in each])
        for output, settings in zip(outputs, each, strict=True):
            for completion in output.outputs:
                completion.text = self._replica.texts.of(output.prompt_token_ids, completion, settings)
        return outputs

    def reset_prefix_cache(self) -> None:
        """There is nothing to do: a page from before an update is never reused."""

    def sleep(self, level: int = 1) -> None:
        """Level 1 keeps the weights in host memory, and level 2 drops them."""
        self._idle_replica().sleep(level)

    def wake_up(self) -> None:
        self._idle_replica().engine.wake_up(timeout=self._replica.timeout)

    def workers(self) -> list[WorkerInfo]:
        """As a pool gives them, with Ray's node ids."""
        return [
            dataclasses.replace(worker, node=placement.node, uuid=None if placement.gpu == "cpu" else placement.gpu)
            for worker, placement in zip(self._replica.engine.workers(), self._replica.members.placements, strict=False)
        ]

    def stats(self) -> dict[str, float]:
        return self._replica.engine.stats()

    @property
    def _replica(self) -> Replica:
        return await_replica(self._starting)

    @property
    def _updates(self) -> Updates:
        self._made_updates = self._made_updates or Updates(self._replica.engine, self._replica.timeout)
        return self._made_updates

    def _idle_replica(self) -> Replica:
        self._updates.require_none_under_way()
        return self._replica

    def _take(self, name: str, fetch: Callable[[], torch.Tensor]) -> None:
        updates = self._updates
        try:
            updates.add(name, fetch)
        finally:
            self._replica.finish_reading(last=not updates.under_way)
