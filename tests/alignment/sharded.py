"""What a trainer rank does in test_sharded_trainers.py. It trains in bf16 on a GPU, and in fp32 on the CPU."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

import rollout
from rollout.alignment.logprobs import chunks

from ..fp8 import BOTH
from ..models import VOCAB, fixed, tiny_model
from ..trainers import wrappers
from ..trainers.adapters import lora
from ..trainers.wrappers import DEVICE, adamw, ddp, fsdp1, fsdp2, is_layer, unchanged
from .batches import loss_of, padded, scored, sequences

ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
LENGTHS = [(70, 9, 33), (12,)]
"""Of each rank's prompts. They make different numbers of chunks."""
CONTEXT = {"max_position_embeddings": 8192}
LONG = sequences(8000) if ON_GPU else []
"""Only for aligned models. The gap of a stock one grows with the position."""


class Setup(NamedTuple):
    wrap: Callable
    adapt: Callable = unchanged
    family: str = "qwen3"
    reentrant: bool | None = None
    """The kind of gradient checkpointing, if any."""
    align: str | None = "before"
    """Or after it is wrapped."""
    exact: bool = True
    master: torch.dtype = DTYPE
    fp8: bool = False


def zero(stage, **settings):
    return wrappers.zero(stage, bf16={"enabled": ON_GPU}, gradient_clipping=0.0, **settings)


def with_odd_parameter_first(model):
    """It shifts all the others in ZeRO's flat buffer."""
    model.odd = nn.Parameter(torch.ones(1, dtype=model.dtype, device=model.device))
    return model


def layers_and_head(module):
    return is_layer(module) or (isinstance(module, nn.Linear) and module.out_features == VOCAB)


def has_weights(module):
    return is_layer(module) or bool(module._parameters)


def is_trained_leaf(module):
    """As PEFT's own policy has it."""
    return is_layer(module) or (isinstance(module, nn.Linear) and module.weight.requires_grad)


MIXED = fsdp.MixedPrecisionPolicy(param_dtype=DTYPE, output_dtype=DTYPE)
ON_THE_HEAD = lora(target_modules=["q_proj", "lm_head"])
ON_EXPERTS = lora(target_modules=["in_proj_qkv", "o_proj"], target_parameters=["experts.down_proj", "gate.weight"])
SETUPS = {
    "ddp": Setup(ddp, family="qwen2"),
    "zero2": Setup(zero(2), with_odd_parameter_first, "llama_biased"),
    "zero2-checkpointed": Setup(zero(2), reentrant=False, align="after"),
    "zero3": Setup(zero(3)),
    "zero3-tied-checkpointed": Setup(zero(3), family="qwen2", reentrant=False, align="after"),
    "zero3-reentrant": Setup(zero(3), reentrant=True),
    "zero3-lora": Setup(zero(3), ON_THE_HEAD, reentrant=True, align="after"),
    "zero3-mixture": Setup(zero(3), family="qwen3_5_moe", reentrant=False),
    "zero3-mixture-lora": Setup(zero(3), ON_EXPERTS, "qwen3_5_moe"),
    "zero3-fp8": Setup(zero(3), reentrant=False, fp8=True),
    "zero3-stock": Setup(zero(3), align=None, exact=False),
    "fsdp1": Setup(fsdp1(use_orig_params=True), align="after"),
    "fsdp2": Setup(fsdp2(), family="qwen2"),
    "fsdp2-mixed-checkpointed": Setup(
        fsdp2(units=layers_and_head, mp_policy=MIXED), reentrant=False, align="after", master=torch.float32
    ),
    "fsdp2-mixture": Setup(fsdp2(units=has_weights, mp_policy=MIXED), family="qwen3_5_moe", master=torch.float32),
    "fsdp2-mixed-lora": Setup(fsdp2(mp_policy=MIXED), ON_EXPERTS, "qwen3_5_moe", False, master=torch.float32),
    "fsdp1-lora": Setup(fsdp1(units=is_trained_leaf, use_orig_params=True), ON_THE_HEAD),
    "fsdp2-fp8": Setup(fsdp2(), align="after", fp8=True),
    "fsdp2-stock": Setup(fsdp2(), align=None, exact=False),
}


def policy(setup, dtype):
    model = setup.adapt(tiny_model(setup.family, seed=1, **CONTEXT).to(DEVICE, dtype)).train()
    if setup.reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": setup.reentrant})
        model.enable_input_require_grads()
    return model


@functools.cache
def own_engine(folder, fp8):
    formats = BOTH if fp8 else {}
    return rollout.Engine(folder, dtype=DTYPE, max_num_seqs=4, kv_cache_bytes=1 << 25, config=CONTEXT, **formats)


def whole_gradients(module):
    def whole(parameter):
        if hasattr(module, "zero_optimization_stage"):
            from deepspeed.utils import safe_get_full_grad

            return safe_get_full_grad(parameter)
        return parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad

    is_fsdp1 = isinstance(module, fsdp.FullyShardedDataParallel)
    with module.summon_full_params(module, with_grads=True) if is_fsdp1 else torch.no_grad():
        return {
            re.sub(r"\b(module|_fsdp_wrapped_module)\.", "", name): whole(p).to("cpu", torch.float32, copy=True)
            for name, p in module.named_parameters()
            if p.requires_grad and not name.endswith("odd")
        }


def train(name, folder):
    """Gives the first step's gradients, those of an unwrapped model, and each step's two kinds of logprobs."""
    setup = SETUPS[name]
    model, engine = policy(setup, setup.master), own_engine(folder, setup.fp8)
    align = functools.partial(rollout.align, like=engine if setup.fp8 else None)
    module = setup.wrap(align(model) if setup.align == "before" else model)
    module = align(module) if setup.align == "after" else module
    optimizer = module if hasattr(module, "zero_optimization_stage") else adamw(module)

    def backward(module, batch):
        ids, mask = padded(batch, "left", DEVICE)
        with mock.patch.object(chunks, "CHUNK_TOKENS", 8):
            loss = loss_of(scored(rollout.token_logprobs(module, ids, mask), mask))
        getattr(module, "backward", torch.Tensor.backward)(loss)

    plain = align(policy(setup, DTYPE)) if setup.align else policy(setup, DTYPE)
    for lengths in LENGTHS:
        backward(plain, sequences(*lengths))
    seen = {"expected": {name: grad / len(LENGTHS) for name, grad in whole_gradients(plain).items()}, "pairs": []}
    prompts, longer = sequences(*LENGTHS[dist.get_rank()]), LONG if setup.exact else []
    for _ in range(3):
        backward(module, prompts)
        seen["gradients"] = seen.get("gradients") or whole_gradients(module)
        optimizer.step()
        module.zero_grad()
        engine.update_weights(module)
        batch = rollout.to_tensors(engine.generate(prompts + longer, fixed(6, temperature=0.7)), device=DEVICE)
        with torch.no_grad():
            own = rollout.token_logprobs(module, batch["input_ids"], batch["attention_mask"], temperature=0.7)
        sampled = batch["completion_mask"][:, 1:] == 1
        seen["pairs"].append((own[sampled].cpu(), batch["logprobs"][:, 1:][sampled].cpu()))
    return seen
