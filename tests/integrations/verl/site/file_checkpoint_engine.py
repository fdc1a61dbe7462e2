"""A checkpoint engine for the CPU, since each of verl's own needs a GPU. The weights travel in a file."""

import asyncio
import os
from pathlib import Path

import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry


@CheckpointEngineRegistry.register("file")
class FileCheckpointEngine(CheckpointEngine):
    def __init__(self, bucket_size, is_master=False):
        self.is_master, self.path = is_master, Path(os.environ["TESTS_VERL_HOME"], "weights.pt")

    def prepare(self):
        return {}

    @classmethod
    def build_topology(cls, actor_wg_world_size, rollout_world_size, metadata):
        return {}, {}

    def init_process_group(self):
        pass

    def finalize(self):
        self.path.unlink(missing_ok=True)

    async def send_weights(self, weights, global_steps=None):
        weights = dict(weights)
        if self.is_master:
            torch.save(weights, unfinished := self.path.with_suffix(".part"))
            unfinished.rename(self.path)

    async def receive_weights(self, global_steps=None):
        """As in verl's own, a later weight overwrites an earlier one."""
        while not self.path.exists():
            await asyncio.sleep(0.05)
        weights = torch.load(self.path)
        buffer = torch.empty(max(tensor.nbytes for tensor in weights.values()), dtype=torch.uint8)
        for name, tensor in weights.items():
            yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
