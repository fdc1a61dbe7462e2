"""One of two trainer ranks. It takes a step under ZeRO-2, ZeRO-3 and FSDP2, and saves each in that library's way."""

import argparse
import collections
import sys
from pathlib import Path

import deepspeed
import numpy as np
import torch
from deepspeed.utils import safe_get_full_fp32_param
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ...models import random_prompts, tiny_model
from .checkpoints import DEVICE, Payload, generate


def loss_of(model):
    ids = torch.tensor(random_prompts(24, seed=dist.get_rank()), device=DEVICE)
    return model(ids, labels=ids).loss


def keep_expected(weights, path):
    if dist.get_rank() == 0:
        torch.save({name: tensor.detach().cpu() for name, tensor in weights.items()}, path)


class Trainer:
    class State(list):
        pass


def client_state(root):
    return {
        "args": argparse.Namespace(output=root, kinds={"a"}, dtype=torch.bfloat16, device=torch.device("cpu")),
        "random": np.random.RandomState(0).get_state(),
        "history": [Trainer.State([1, 2]), collections.defaultdict(list, a=[1]), collections.deque([1])],
        "moments": torch.zeros(3, dtype=torch.float8_e4m3fn),
        "payload": Payload(root / "ran"),
    }


def save_awkward(stage, root):
    """Odd sizes, two groups, a frozen weight, a tied one and a buffer. DeepSpeed's own reader is the oracle."""
    torch.manual_seed(stage)
    model = torch.nn.Sequential(*(torch.nn.Linear(n, m) for n, m in ((3, 7), (7, 7), (7, 7), (7, 5), (5, 1))))
    model[2].weight = model[1].weight
    model[3].weight.requires_grad = False
    model.register_buffer("scale", torch.rand(3))
    groups = [{"params": [p for p in model.parameters() if p.requires_grad and p.ndim == n]} for n in (1, 2)]
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1 << 10, "sub_group_size": 9}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(groups),
        config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero | {"round_robin_gradients": stage == 2}},
    )
    engine.save_checkpoint(place := root / f"awkward{stage}", "tag")
    keep_expected(get_fp32_state_dict_from_zero_checkpoint(place, "tag"), root / f"awkward{stage}.pt")


def save_zero(stage, root):
    model = tiny_model(seed=stage).train()
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1 << 20}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2),
        config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero},
    )
    engine.backward(loss_of(engine))
    engine.step()
    engine.save_checkpoint(root / f"zero{stage}", client_state=client_state(root))
    keep_expected({k: safe_get_full_fp32_param(p) for k, p in model.named_parameters()}, root / f"zero{stage}.pt")
    if stage == 3 and dist.get_rank() == 0:
        model.save_pretrained(root / "ungathered")


def save_fsdp(root):
    model, mesh = tiny_model(seed=4).train().to(DEVICE), init_device_mesh(DEVICE, (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loss_of(model).backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments}, "step": 1}, checkpoint_id=root / "app")
    dcp.save(weights | {"optimizer": moments}, checkpoint_id=root / "flat")
    dcp.save({"model": weights}, checkpoint_id=root / "trainer" / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": moments}, checkpoint_id=root / "trainer" / "optimizer_0")
    (root / "verl").mkdir(exist_ok=True)
    torch.save(weights, root / "verl" / f"model_world_size_2_rank_{dist.get_rank()}.pt")
    keep_expected({name: p.full_tensor() for name, p in model.named_parameters()}, root / "fsdp.pt")
    if dist.get_rank() == 0:  # alone, so a collective on the default group would never end
        model.config.save_pretrained(root / "app")
        torch.save(generate(root / "app"), root / "outputs_of_rank_0.pt")


if __name__ == "__main__":
    root, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = dist.FileStore(str(root / "store"), 2)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=store, rank=rank, world_size=2)
    save_zero(2, root)
    save_zero(3, root)
    for stage in (1, 2, 3):
        save_awkward(stage, root)
    save_fsdp(root)
    dist.barrier()
    dist.destroy_process_group()
