"""Trainer ranks as Ray actors."""

import os
import sys

import ray
import torch
from torch import distributed as dist

from rollout import Engine
from rollout.weight_sync.buckets import BUCKET_BYTES

from ..models import fixed, random_prompts, tiny_model


@ray.remote(num_cpus=0)
class Zero3Rank:
    def __init__(self, rank, size, store_path):
        path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # for ninja
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), PATH=path)
        BUCKET_BYTES.update(cpu=50_000, cuda=50_000)
        import deepspeed

        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=dist.FileStore(store_path, size), rank=rank, world_size=size)
        model = tiny_model(seed=1).train()
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1 << 20}
        self.engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2),
            config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero},
        )

    def train(self):
        ids = torch.tensor(random_prompts(24, seed=dist.get_rank()), device=self.engine.device)
        self.engine.backward(self.engine(ids, labels=ids).loss)
        self.engine.step()

    def update(self, pool, **arguments):
        report = pool.update_weights(self.engine, **arguments)
        assert all(parameter.numel() == 0 for parameter in self.engine.parameters()), "a parameter stayed gathered"
        return report

    def update_own_engine(self, folder):
        with Engine(folder, loader="empty", max_num_seqs=4) as engine:
            self.update(engine)
            return engine.generate([[5, 6]], fixed(4))

    def weights(self):
        from deepspeed.utils import safe_get_full_fp32_param

        return {name: safe_get_full_fp32_param(p).cpu() for name, p in self.engine.module.named_parameters()}

    def swap_first_value(self, value):
        partition = self.engine.module.model.norm.weight.ds_tensor.data
        old, partition[0] = partition[0].item(), value
        return old
