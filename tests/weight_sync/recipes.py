"""The trainers' modules that test_sources.py takes weights from."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Shard

from rollout.weights.manifest import Manifest

from ..models import tiny_model
from ..trainers.adapters import WithValueHead, head_beside, lora, two_of_three_adapters
from ..trainers.wrappers import DEVICE, checkpointed, compiled, ddp, fsdp1, fsdp2, is_layer, unchanged, zero


def policy(tied=True, seed=1):
    """Its odd sizes make shards uneven. On a GPU the engine takes an odd vocabulary, but no odd width."""
    width = 168 if DEVICE.type == "cuda" else 161
    return tiny_model("llama_biased", seed, vocab_size=321, intermediate_size=width, tie_word_embeddings=tied)


def manifest_of(tied):
    shapes = {name: tuple(parameter.shape) for name, parameter in policy(tied).named_parameters()}
    return Manifest(shapes, {"lm_head.weight": "model.embed_tokens.weight"} if tied else {}, torch.float32)


def in_bf16(model):
    """Unlike `bfloat16()`, this leaves the rotary frequencies alone."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def layers_and_factors(module):
    """Without `use_orig_params`, a unit's parameters must be all frozen or all trained."""
    return is_layer(module) or (type(module) is nn.Linear and module.weight.requires_grad)


def by_columns(parameter):
    return Shard(1) if parameter.shape[1:] == (96,) else None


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
