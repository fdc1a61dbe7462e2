"""What verl's driver holds of one replica. It starts the replica's server on the GPUs that verl has chosen."""

import asyncio
from typing import Any

import ray
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from ...cluster.nodes import on_node
from ...cluster.placement import Device
from ...cluster.ray_internals import call_method
from ...errors import ConfigError
from .server import ReplicaServer, server_name
from .settings import check_settings, sends_adapters

_MOST_CALLS = 1 << 20
"""Requests that wait for the end of a pause must never keep out the call that ends it."""


class Replica(RolloutReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_reward_model:
            raise ConfigError(
                "reward_model.rollout.name=rollout is not supported, since verl calls a reward model over HTTP; "
                "use another engine for it, or a custom_reward_function"
            )
        check_settings(self.config)

    async def launch_servers(self) -> None:
        if self.rollout_mode == RolloutMode.STANDALONE and sends_adapters(self.model_config):
            raise ConfigError(
                "LoRA on separate GPUs needs actor_rollout_ref.model.lora.merge=True: "
                "without it, verl's checkpoint engines send the base weights and never the adapter"
            )
        devices = await asyncio.gather(*(call_method(worker).remote(_own_device) for worker in self.workers))
        name = server_name(self.replica_rank)
        actor: Any = ray.remote(ReplicaServer)
        server = actor.options(
            name=None if self.is_teacher_model else name,
            num_cpus=0,
            max_concurrency=_MOST_CALLS,
            scheduling_strategy=on_node(devices[0].node),
        ).remote(self.config, self.rollout_mode, self.replica_rank, self.is_teacher_model)
        await server.start.remote(self.model_config, devices)
        self.servers, self._server_handle = [server], server
        self._server_address = f"{name} (no HTTP)"  # verl's load balancer tells the servers apart by it


def _own_device(_worker: Any) -> Device:
    context = ray.get_runtime_context()
    (gpu,) = context.get_accelerator_ids()["GPU"]
    return Device(int(gpu) if gpu.isdigit() else gpu, context.get_node_id())
