"""The forward passes of an aligned model's blocks, which get their weights from the `leaves`.

A decoder layer keeps its own, which only adds residuals. A call that has no `packing` is one with a KV cache, whose
tokens are mixed by transformers' own code. torch.compile must not trace any of this, since it would build the kernels
anew and move their roundings.
"""

from typing import Any

import torch

from ..engine.models.spec import ModelSpec
from ..kernels.attention_plan import AttentionOptions
from ..kernels.kv_layout import KVSpec
from . import ops
from .attention import Attention
from .delta_net import DeltaNet
from .leaves import weight_of


@torch.compiler.disable
def attention(module: Any, spec: ModelSpec, index: int, /, *arguments: Any, **named: Any) -> Any:
    if "packing" not in named:
        return type(module).forward(module, *arguments, **named)
    x, family, mixer = _tokens(*arguments, **named), spec.family, spec.mixers[index]
    assert isinstance(mixer, KVSpec)
    queries, keys, values, norm = module.q_proj(x), module.k_proj(x), module.v_proj(x), []
    if family.attention_gate:
        queries, gates = queries.view(len(x), spec.heads, 2, -1).unbind(2)
    if family.head_norm:
        norm = [weight_of(module.q_norm, x), weight_of(module.k_norm, x), spec.eps, family.norm_offset]
    options = AttentionOptions(family.attention_scale, mixer.window)
    mixed = Attention.apply(named["packing"], options, spec.rotary[index], queries, keys, values, *norm)
    if family.attention_gate:
        mixed = ops.SigmoidGate.apply(mixed, gates)
    return module.o_proj(mixed.flatten(1))[None], None


@torch.compiler.disable
def delta_net(module: Any, spec: ModelSpec, index: int, /, *arguments: Any, **named: Any) -> Any:
    if "packing" not in named:
        return type(module).forward(module, *arguments, **named)
    x = _tokens(*arguments, **named)
    inputs = module.in_proj_qkv(x), module.in_proj_z(x), torch.cat([module.in_proj_b(x), module.in_proj_a(x)], dim=1)
    taps, norm = weight_of(module.conv1d, x).squeeze(1).t().contiguous(), weight_of(module.norm, x)
    decay = module.A_log.to(x.dtype), module.dt_bias.to(x.dtype)
    mixed = DeltaNet.apply(named["packing"], spec.mixers[index], spec.eps, *inputs, *decay, taps, norm)
    return module.out_proj(mixed)[None]


def _tokens(hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return hidden_states.squeeze(0)


@torch.compiler.disable
def mlp(module: Any, x: torch.Tensor, by_rank: bool = False) -> torch.Tensor:
    """`by_rank` is for a shared expert, whose ranks' results are not added up yet."""
    rows = x.flatten(0, -2)
    hidden = ops.Activation.apply(module.gate_proj(rows), module.up_proj(rows))
    return module.down_proj(hidden, by_rank=True) if by_rank else module.down_proj(hidden).view_as(x)


@torch.compiler.disable
def mixture(module: Any, has_shared: bool, x: torch.Tensor) -> torch.Tensor:
    """transformers takes the logits for its auxiliary loss from what `gate` returns."""
    rows = x.flatten(0, -2)
    logits, shared = module.gate(rows), []
    if has_shared:
        logits = torch.cat([logits, module.shared_expert_gate(rows)], dim=1)
        shared = [module.shared_expert(rows, by_rank=True)]
    return module.experts(rows, logits, *shared).view(x.shape)
