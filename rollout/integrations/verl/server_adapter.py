"""What each of verl's GPU workers holds of its replica. The replica's first rank sends the weights to all of it."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout

from ...engine.loading.formats.auto import stored_weights
from ...errors import ConfigError
from ...pool import RolloutPool
from ...weight_sync.lora_source import LoraSource
from .server import server_name
from .settings import check_settings, timeout_of

Weight = tuple[str, torch.Tensor]


class ServerAdapter(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1) -> None:
        super().__init__(config, model_config, device_mesh)
        check_settings(self.config)
        size = self.config.tensor_model_parallel_size * self.config.data_parallel_size
        replica, rank = divmod(int(os.environ["RANK"]), size)
        self.replica_rank, self.is_leader_rank = replica if replica_rank < 0 else replica_rank, rank == 0
        self._pool: RolloutPool | None = None
        self._lora_base: dict[str, torch.Tensor] | None = None

    @property
    def _server(self) -> Any:
        return ray.get_actor(server_name(self.replica_rank))

    async def resume(self, tags: list[str]) -> None:
        """The weights need no call: an update takes their memory while the engine sleeps."""
        if self.is_leader_rank and "kv_cache" in tags:
            await self._server.wake_up.remote()

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: Iterable[Weight] | AsyncIterator[Weight],
        wire_format: str = "named_tensors",
        *,
        global_steps: int | None = None,
        peft_config: Any = None,
        base_sync_done: bool = True,
    ) -> None:
        if wire_format != "named_tensors":
            raise ConfigError(f"rollout.checkpoint_engine.backend sends {wire_format}; choose one that sends tensors")
        if self.is_leader_rank and self._pool is None:
            self._pool = await self._server.pool.remote()
        update = (global_steps, peft_config, base_sync_done)
        if isinstance(weights, AsyncIterator):
            blocking = _blocking(weights, asyncio.get_running_loop())
            version = await asyncio.to_thread(self._consume, blocking, *update)
        else:  # on this thread, whose current device and grad mode the trainer's gathers expect
            version = self._consume(iter(weights), *update)
        if version is not None:
            await self._server.weights_updated.remote(version)

    @torch.no_grad()
    def _consume(self, weights: Iterator[Weight], step: int | None, peft_config: Any, has_base: bool) -> int | None:
        """Returns the new version, if this rank made one.

        Reading a weight is a collective of verl's ranks. So each reads them all, even after a failure.
        """
        try:
            version = self._send(self._pool, weights, step, peft_config, has_base) if self._pool else None
        except Exception:
            with suppress(Exception):  # the first error stands
                _drain(weights)
            raise
        _drain(weights)
        return version

    def _send(
        self, pool: RolloutPool, weights: Iterator[Weight], step: int | None, peft_config: Any, has_base: bool
    ) -> int | None:
        if peft_config is None:
            return pool.update_weights(weights, version=step, timeout=timeout_of(self.config)).version
        if not has_base:
            self._lora_base = {name: _host_copy(tensor) for name, tensor in weights}
            return None
        # verl sends no base to an engine that it has told to load the checkpoint.
        base = self._lora_base or stored_weights(self.model_config.local_path)
        source = LoraSource(base, dict(weights), peft_config, device="cuda" if torch.cuda.is_initialized() else None)
        return pool.update_weights(source, version=step, timeout=timeout_of(self.config)).version


def _blocking(weights: AsyncIterator[Weight], loop: asyncio.AbstractEventLoop) -> Iterator[Weight]:
    """For another thread than the loop's. It never reads ahead, since the next weight may overwrite this one."""

    async def read() -> Weight | None:
        return await anext(weights, None)

    while weight := asyncio.run_coroutine_threadsafe(read(), loop).result():
        yield weight


def _drain(weights: Iterator[Weight]) -> None:
    for _ in weights:
        pass


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """In bf16 if that loses nothing, as when the trainer has widened a bf16 checkpoint."""
    narrow = tensor.to(torch.bfloat16)
    lossless = tensor.dtype == torch.float32 and torch.equal(narrow.float(), tensor)
    return (narrow if lossless else tensor).to("cpu", copy=True)
