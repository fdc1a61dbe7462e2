"""What a trainer rank does in test_sources.py."""

import functools
import os
import re

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from rollout import Engine, WeightSyncError
from rollout.weight_sync.modules import ModuleWeights, implied_group

from ..allocations import Allocations
from ..buckets import SMALL_BUCKET
from ..models import fixed, random_prompts
from ..trainers.wrappers import DEVICE, adamw, gathered
from .recipes import RECIPES, WITH_EXPERTS, manifest_of, policy
from .senders import handle

PROMPTS = random_prompts(20, 7)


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
        stream = weights.stream(SMALL_BUCKET)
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
        elif how == "other maths":
            if dist.get_rank() == 1:
                next(m for m in module.modules() if type(m).__name__ == "LlamaModel").config.rms_norm_eps = 0.5
            engine.update_weights(module)
        elif how == "stages":
            module.model.layers[dist.get_rank()] = nn.Identity()
            engine.update_weights(module, group=dist.group.WORLD, partial=True)
        else:
            with gathered(module):
                module.merge_adapter()
                engine.update_weights(module)
    except WeightSyncError as error:
        return str(error)
