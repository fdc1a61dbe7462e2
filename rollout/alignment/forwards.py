"""The forward passes of an aligned model's parts. A decoder layer keeps its own, which only adds residuals.

torch.compile must not trace them, since it would build the kernels anew and move their roundings.
"""

from typing import Any

import torch
from torch import nn

from ..engine.models.spec import ModelSpec
from ..errors import ConfigError
from ..kernels.attention import AttentionOptions
from . import ops
from .attention import Attention


@torch.compiler.disable
def attention(module: Any, spec: ModelSpec, options: AttentionOptions, *arguments: Any, **named: Any) -> Any:
    if "packing" not in named:
        return type(module).forward(module, *arguments, **named)
    x = (arguments[0] if arguments else named["hidden_states"]).squeeze(0)
    inputs = [module.q_proj(x), module.k_proj(x), module.v_proj(x)]
    if spec.family.head_norm:
        inputs += [module.q_norm(inputs[0], weight_only=True), module.k_norm(inputs[1], weight_only=True), spec.eps]
    return module.o_proj(Attention.apply(named["packing"], options, *inputs).flatten(1)).unsqueeze(0), None


@torch.compiler.disable
def mlp(module: Any, x: torch.Tensor) -> torch.Tensor:
    rows = x.flatten(0, -2)
    return module.down_proj(ops.Activation.apply(module.gate_proj(rows), module.up_proj(rows))).view_as(x)


@torch.compiler.disable
def norm(module: Any, x: torch.Tensor, weight_only: bool = False) -> torch.Tensor:
    """A head norm only gives a copy of its weight, since the engine applies that inside its RoPE kernel."""
    if weight_only:
        return module.weight.to(x.dtype, copy=True)
    x = in_compute_dtype(x)
    return ops.Norm.apply(x, _cast(module.weight, x.dtype), module.variance_epsilon)


@torch.compiler.disable
def linear(module: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    weight, bias, x = module.weight, module.bias, in_compute_dtype(x)
    if type(weight) not in (torch.Tensor, nn.Parameter):
        raise ConfigError(f"an aligned model needs whole, plain weights, but one is a {type(weight).__name__}")
    operands = (_cast(weight, x.dtype), None if bias is None else _cast(bias, x.dtype))
    if x.ndim == 2:
        return ops.Matmul.apply(x, *operands)
    return ops.Matmul.apply(x.reshape(-1, x.shape[-1]), *operands).view(*x.shape[:-1], module.out_features)


def in_compute_dtype(x: torch.Tensor) -> torch.Tensor:
    """Under autocast, activations and weights alike are rounded to its dtype, as in an engine of that dtype."""
    kind = "cuda" if x.is_cuda else "cpu"
    return _cast(x, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype == dtype else x.to(dtype)
