"""The ways in which trainers wrap and shard a policy, which change only how it runs."""

import contextlib

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def unchanged(model):
    return model


def is_layer(module):
    return type(module).__name__.endswith("DecoderLayer")


def checkpointed(model):
    apply_activation_checkpointing(model, check_fn=is_layer)
    for module in model.modules():
        if hasattr(module, "config"):
            module.config.use_cache = False
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp1(strategy="FULL_SHARD", units=is_layer, **settings):
    return lambda model: fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=fsdp.wrap.CustomPolicy(units),
        device_id=DEVICE,
        **settings,
    )


def fsdp2(shape=None, units=is_layer, **settings):
    def wrap(model):
        names = ("replicate", "shard") if shape else None
        mesh = init_device_mesh(DEVICE.type, shape or (dist.get_world_size(),), mesh_dim_names=names)
        for module in reversed([model, *filter(units, model.modules())]):
            fsdp.fully_shard(module, mesh=mesh, **settings)
        return model

    return wrap


def zero(stage, offload=(), **settings):
    def wrap(model):
        import deepspeed

        sharding = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1 << 20}
        sharding |= {f"offload_{part}": {"device": "cpu"} for part in offload}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_force_ds_cpu_optimizer": False}
        config |= {"zero_optimization": sharding} | settings
        return deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]

    return wrap


def adamw(model):
    """One parameter at a time: PEFT's tied adapters share memory, and would race within one kernel."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=1e-2, foreach=False)


def gathered(module):
    if isinstance(module, fsdp.FullyShardedDataParallel):
        return module.summon_full_params(module, writeback=False)
    if type(module).__name__ == "DeepSpeedEngine":
        from deepspeed.runtime.zero import GatheredParameters

        return GatheredParameters(list(module.parameters()))
    return contextlib.nullcontext()
