"""Trainer ranks as Ray actors, and the ways in which trainers wrap, shard and adapt a policy."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import peft
import ray
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollout import Engine, WeightSyncError
from rollout.weight_sync import buckets
from rollout.weight_sync.manifest import Manifest
from rollout.weight_sync.modules import ModuleWeights, implied_group

from ..models import fixed, random_prompts, tiny_model
from .senders import handle, use_small_checksum_rows

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
BUCKET = 50_000
PROMPTS = random_prompts(20, 7)


def use_small_buckets():
    """Not a method: Ray pickles an actor's class by value, so a method would change a copy of the dict."""
    buckets.BUCKET_BYTES.update(cpu=BUCKET, cuda=BUCKET)


@ray.remote(num_cpus=0)
class Zero3Rank:
    def __init__(self, rank, size, store_path):
        path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # for ninja
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), PATH=path)
        use_small_buckets()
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


@ray.remote(num_cpus=0)
class Rank:
    """Runs functions of this module, with a default process group."""

    def __init__(self, rank, size, store_path):
        path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # for ninja
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), PATH=path)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ.update(NCCL_HOSTID=f"trainer-{rank}")  # so that the ranks may share a GPU
        use_small_buckets()
        use_small_checksum_rows()
        backend, store = "nccl" if DEVICE.type == "cuda" else "gloo", dist.FileStore(store_path, size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=3))

    def run(self, function, *arguments, **named):
        return function(*arguments, **named)


def policy(tied=True, seed=1):
    """Its odd sizes make shards uneven. On a GPU the engine takes an odd vocabulary, but no odd width."""
    width = 168 if DEVICE.type == "cuda" else 161
    return tiny_model("llama_biased", seed, vocab_size=321, intermediate_size=width, tie_word_embeddings=tied)


def manifest_of(tied):
    shapes = {name: tuple(parameter.shape) for name, parameter in policy(tied).named_parameters()}
    return Manifest(shapes, {"lm_head.weight": "model.embed_tokens.weight"} if tied else {}, torch.float32)


def lora_config(**settings):
    """Both factors start random, so that an adapter that is left out shows."""
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**defaults | settings)


def lora(**settings):
    def adapt(model):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return peft.get_peft_model(model, lora_config(**settings))

    return adapt


def two_of_three_adapters(model):
    model = lora()(model)
    model.add_adapter("second", lora_config(r=5, target_modules=["q_proj", "down_proj"], use_rslora=True))
    model.add_adapter("idle", lora_config())
    model.base_model.set_adapter(["default", "second"])
    return model


class WithValueHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pretrained_model = model
        self.v_head = nn.Sequential(nn.Linear(model.config.hidden_size, 1))

    def forward(self, ids, labels=None):
        output = self.pretrained_model(ids, labels=labels, output_hidden_states=True)
        if labels is not None:
            output.loss = output.loss + self.v_head(output.hidden_states[-1]).square().mean()
        return output

    @property
    def device(self):
        return self.pretrained_model.device


def in_bf16(model):
    """Unlike `bfloat16()`, this leaves the rotary frequencies alone."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def head_beside(model):
    model.value_head = nn.Linear(model.config.hidden_size, 1)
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


def layers_and_factors(module):
    """Without `use_orig_params`, a unit's parameters must be all frozen or all trained."""
    return is_layer(module) or (type(module) is nn.Linear and module.weight.requires_grad)


def fsdp2(shape=None, units=is_layer, **settings):
    def wrap(model):
        names = ("replicate", "shard") if shape else None
        mesh = init_device_mesh(DEVICE.type, shape or (dist.get_world_size(),), mesh_dim_names=names)
        for module in [*filter(units, model.modules()), model]:
            fsdp.fully_shard(module, mesh=mesh, **settings)
        return model

    return wrap


def by_columns(parameter):
    return torch.distributed.tensor.Shard(1) if parameter.shape[1:] == (96,) else None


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


def unchanged(model):
    return model


class Recipe(NamedTuple):
    wrap: Callable = unchanged
    """Decides how the model runs."""
    adapt: Callable = unchanged
    """Decides what it computes, so the oracle has it too."""
    tied: bool = True
    grouped: bool = True
    """Whether the ranks hold it together."""
    split: bool = False
    """Whether its weights are divided among them."""
    family: str | None = None
    """Of a model to train in place of `policy`."""

    def model(self, device="cpu"):
        """It is adapted on the device, since a move would untie PEFT's tied adapters."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            base = tiny_model(self.family, seed=1) if self.family else policy(self.tied)
            return self.adapt(base.to(device)).to(device)

    def oracle(self, parameters):
        model = self.model().float().eval()
        for name, parameter in model.named_parameters():
            parameter.data = parameters[name].float()
        return model


alone, sharded = functools.partial(Recipe, grouped=False), functools.partial(Recipe, split=True)
BF16 = {"param_dtype": torch.bfloat16}
EVERYWHERE = lora(target_modules=["embed_tokens", "o_proj", "lm_head"], modules_to_save=["norm"])
RECIPES = {
    "plain": alone(),
    "checkpointed": alone(checkpointed, tied=False),
    "ddp": Recipe(ddp),
    "compiled-ddp": Recipe(lambda model: compiled(ddp(model))),
    "zero1": Recipe(zero(1)),
    "zero2-offload": Recipe(zero(2, ["optimizer"])),
    "zero3": sharded(zero(3)),
    "zero3-offload-bf16": sharded(zero(3, ["optimizer", "param"], bf16={"enabled": True}), tied=False),
    "fsdp1": sharded(fsdp1()),
    "fsdp1-orig-checkpointed": sharded(lambda model: fsdp1(use_orig_params=True)(checkpointed(model))),
    "fsdp1-bf16": sharded(fsdp1("SHARD_GRAD_OP", mixed_precision=fsdp.MixedPrecision(**BF16)), tied=False),
    "fsdp1-unsharded": Recipe(fsdp1("NO_SHARD", mixed_precision=fsdp.MixedPrecision(**BF16))),
    "fsdp1-offload": sharded(fsdp1(cpu_offload=fsdp.CPUOffload(offload_params=True))),
    "fsdp2": sharded(fsdp2()),
    "fsdp2-bf16": sharded(fsdp2(mp_policy=fsdp.MixedPrecisionPolicy(**BF16), reshard_after_forward=False)),
    "fsdp2-offload": sharded(fsdp2(offload_policy=fsdp.CPUOffloadPolicy(DEVICE.type == "cuda")), tied=False),
    "fsdp2-columns": sharded(fsdp2((1, 2), shard_placement_fn=by_columns)),
    "fsdp2-replicated": Recipe(fsdp2((2, 1))),
    "lora-several": alone(adapt=two_of_three_adapters),
    "lora-bf16-base": alone(adapt=lambda model: lora()(in_bf16(model))),
    "lora-tied": alone(adapt=lora(target_modules=["embed_tokens"], lora_alpha=0.3, ensure_weight_tying=True)),
    "lora-ddp": Recipe(ddp, EVERYWHERE, tied=False),
    "lora-zero2": Recipe(zero(2), lora(bias="all")),
    "lora-zero3": sharded(zero(3), EVERYWHERE, tied=False),
    "lora-fsdp1": sharded(fsdp1(units=layers_and_factors), lora()),
    "lora-fsdp1-orig": sharded(fsdp1(use_orig_params=True), EVERYWHERE, tied=False),
    "lora-fsdp2": sharded(fsdp2(units=lambda module: hasattr(module, "lora_A")), two_of_three_adapters),
    "value-beside": alone(adapt=head_beside),
    "value-zero3": sharded(zero(3), WithValueHead),
    "value-fsdp1": sharded(fsdp1(), WithValueHead),
    "value-lora-fsdp2": sharded(fsdp2(), lambda model: WithValueHead(EVERYWHERE(model)), tied=False),
}
ON_EXPERTS = lora(
    lora_alpha=1,
    target_modules=["q_proj"],
    target_parameters=["experts.gate_up_proj", "experts.down_proj", "gate.weight"],
)
WITH_EXPERTS = {
    "zero3": sharded(zero(3), family="qwen3_moe"),
    "fsdp1": sharded(fsdp1(), family="mixtral"),
    "fsdp2": sharded(fsdp2(), family="qwen3_moe"),
    "lora": alone(adapt=ON_EXPERTS, family="qwen3_moe"),
    "lora-fsdp2": sharded(fsdp2(), ON_EXPERTS, family="mixtral"),
}


def gathered(module):
    if isinstance(module, fsdp.FullyShardedDataParallel):
        return module.summon_full_params(module, writeback=False)
    if type(module).__name__ == "DeepSpeedEngine":
        from deepspeed.runtime.zero import GatheredParameters

        return GatheredParameters(list(module.parameters()))
    return contextlib.nullcontext()


class Trainer:
    def __init__(self, recipe):
        self.module = recipe.wrap(recipe.model(DEVICE).train())
        self.is_deepspeed = type(self.module).__name__ == "DeepSpeedEngine"
        self.optimizer = None if self.is_deepspeed else adamw(self.module)
        self.ids = torch.tensor(random_prompts(12, seed=dist.get_rank()), device=DEVICE)

    def loss(self):
        return self.module(self.ids, labels=self.ids).loss

    def backward(self):
        self.module.backward(self.loss()) if self.is_deepspeed else self.loss().backward()

    def step(self):
        if self.is_deepspeed:
            self.module.step()
        else:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.step()

    def parameters(self):
        """Whole, by the framework's own means."""
        with gathered(self.module):
            return self._copies()

    def _copies(self):
        return {
            re.sub(r"\b(module|_orig_mod|_\w+_wrapped_module)\.", "", name): (
                (p.to(DEVICE).full_tensor() if isinstance(p, DTensor) else p).detach().to("cpu", copy=True)
            )
            for name, p in self.module.named_parameters()
        }


class Allocations(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors that this thread made inside the block."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as ops on the local tensors
        result = op(*args, **kwargs or {})
        given = self._storages((args, kwargs))
        self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
        self.alive |= {storage: size for storage, size in self._storages(result).items() if storage not in given}
        self.peak = max(self.peak, sum(self.alive.values()))
        return result

    @staticmethod
    def _storages(values):
        tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and not value.is_meta]
        return {StorageWeakRef(tensor.untyped_storage()): tensor.untyped_storage().nbytes() for tensor in tensors}


@functools.cache
def own_engine(folder):
    return Engine(folder, max_num_seqs=4, kv_cache_bytes=1 << 24)


def train_and_update(name, folder):
    """Trains twice, with and without updates, and reports what this rank saw."""
    recipe, engine = RECIPES[name], own_engine(folder)
    engine.update_weights(policy(recipe.tied, seed=0))
    control, trainer, seen = Trainer(recipe), Trainer(recipe), {}
    control.train(3)
    seen["parameters"] = control.parameters()
    control.train(1)
    seen["finally_without_updates"] = control.parameters()

    trainer.train(3)
    with torch.no_grad():
        trainer.loss()  # as for old logprobs, which leaves some parameters gathered
    with Allocations() as update:
        engine.update_weights(trainer.module)
    seen |= {"outputs": engine.generate(PROMPTS, fixed(4)), "update_bytes": update.peak}

    trainer.backward()
    holder = nn.ModuleDict({"model": trainer.module})
    weights = ModuleWeights(holder, manifest_of(recipe.tied))
    with Allocations() as reading:
        for _ in weights.stream(1 << 30):
            pass
        stream = weights.stream(BUCKET)
        next(stream)
        stream.close()
    trainer.step()
    group = implied_group(holder)
    return seen | {
        "finally": trainer.parameters(),
        "stream_bytes": reading.peak,
        "group": group and dist.get_process_group_ranks(group),
        "collective": weights.collective,
        "held": sum(tensor.numel() for _, tensor in weights.held()),
    }


def train_experts_and_update(name, folder):
    trainer, engine = Trainer(WITH_EXPERTS[name]), own_engine(folder)
    trainer.train(3)
    engine.update_weights(trainer.module)
    return trainer.parameters(), engine.generate(PROMPTS, fixed(4))


@functools.cache
def trained(name):
    trainer = Trainer(RECIPES[name])
    trainer.train(3)
    return trainer


def prepare(name):
    """Returns this process's id, and the trained parameters."""
    return os.getpid(), trained(name).parameters()


def update_pool(name, sealed, timeout=100):
    """Returns the report or the error, and the extra memory that the call took."""
    with Allocations() as update:
        try:
            return handle(sealed).update_weights(trained(name).module, timeout=timeout), update.peak
        except WeightSyncError as error:
            return error, update.peak


def update_with_nan_on_rank_1(name, folder):
    recipe = RECIPES[name]
    trainer, engine = Trainer(recipe), own_engine(folder)
    engine.update_weights(policy(recipe.tied, seed=0))
    if dist.get_rank() == 1:
        for parameter in filter(lambda parameter: parameter.requires_grad, trainer.module.parameters()):
            getattr(parameter, "ds_tensor", parameter).detach().fill_(torch.nan)
    try:
        engine.update_weights(trainer.module)
    except WeightSyncError as error:
        return str(error), engine.generate(PROMPTS, fixed(4))


def update_wrongly(name, how, folder):
    """Returns the error."""
    recipe = RECIPES[name]
    module, engine = Trainer(recipe).module, own_engine(folder)
    try:
        if how == "unwrapped":
            engine.update_weights(module.module, group=dist.group.WORLD)
        elif how == "stages":
            module.model.layers[dist.get_rank()] = nn.Identity()
            engine.update_weights(module, group=dist.group.WORLD, partial=True)
        else:
            with gathered(module):
                module.merge_adapter()
                engine.update_weights(module)
    except WeightSyncError as error:
        return str(error)
