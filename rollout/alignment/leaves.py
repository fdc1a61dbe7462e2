"""The forward passes of the modules that hold weights. ZeRO-3 and FSDP have a weight gathered only during that call.

`dtype` is the one that the model was aligned for, if any. `adapters` come from the LoRA layers around the module.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from ..engine.models.family import Family
from ..engine.models.spec import ModelSpec
from ..errors import ConfigError
from ..weights.lora import factors
from ..weights.peft_layers import adapted_parameter, is_transposed
from . import ops
from .experts import Experts
from .matmul import Form, Matmul, Merge, RankSum


class Adapter(NamedTuple):
    """One that is active in a LoRA layer, with PEFT's two factors."""

    layer: nn.Module
    scale: float
    a: torch.Tensor
    b: torch.Tensor


@torch.compiler.disable
def linear(
    module: Any,
    dtype: torch.dtype | None,
    form: Form,
    x: torch.Tensor,
    adapters: Sequence[Adapter] = (),
    by_rank: bool = False,
) -> torch.Tensor:
    """If `by_rank`, the result has a leading dimension, over which it is still to be added up."""
    rows = in_compute_dtype(x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None], dtype)
    weight, bias = _plain(module.weight, rows.dtype), getattr(module, "bias", None)
    deltas = chain(*_deltas(adapters, "weight", weight, rows.dtype)) if adapters else ()
    out = Matmul.apply(rows, weight, None if bias is None else _plain(bias, rows.dtype), form, *deltas)
    if by_rank:
        return out if form.splits else out[None]
    out = RankSum.apply(out) if form.splits else out
    return out if x.ndim == 2 else out.view(*x.shape[:-1], len(weight))


@torch.compiler.disable
def embedding(module: Any, dtype: torch.dtype | None, ids: torch.Tensor, adapters: Sequence[Adapter] = ()) -> Any:
    x = in_compute_dtype(nn.Embedding.forward(module, ids), dtype)
    for left, right, scale in _deltas(adapters, "weight", module.weight, x.dtype):
        chosen = nn.functional.embedding(ids.flatten(), left, module.padding_idx)
        x = Merge.apply(x.flatten(0, -2), chosen, right, scale).view(x.shape)
    return x


@torch.compiler.disable
def experts(
    module: Any,
    family: Family,
    form: Form,
    x: torch.Tensor,
    logits: torch.Tensor,
    shared: torch.Tensor | None = None,
    adapters: Sequence[Adapter] = (),
) -> torch.Tensor:
    gate_up, down = _plain(module.gate_up_proj, x.dtype), _plain(module.down_proj, x.dtype)
    first, second = _deltas(adapters, "gate_up_proj", gate_up, x.dtype), _deltas(adapters, "down_proj", down, x.dtype)
    return Experts.apply(family, form, x, logits, shared, gate_up, down, len(first), *chain(*first, *second))


@torch.compiler.disable
def norm(module: Any, dtype: torch.dtype | None, spec: ModelSpec, fp8: bool, x: torch.Tensor) -> torch.Tensor:
    if x.dtype != (wanted := compute_dtype(x, dtype)):
        raise ConfigError(
            f"an aligned model computes in {wanted}, but one of its layers got {x.dtype}; "
            f"if FSDP casts it, give param_dtype and output_dtype no other value than {wanted}"
        )
    return ops.Norm.apply(x, _plain(module.weight, x.dtype), spec.eps, spec.family.norm_offset, fp8)


@torch.compiler.disable
def lender(module: Any, /, *arguments: Any, weight_only: bool = False, **named: Any) -> Any:
    """For a module whose weight the engine applies inside another one's kernel. See `weight_of`."""
    if not weight_only:
        return type(module).forward(module, *arguments, **named)
    (x,), weight = arguments, module.weight
    return weight.to(x.dtype if x.is_floating_point() else weight.dtype, copy=True)  # an embedding's input is ids


def weight_of(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """A differentiable copy of a `lender`'s weight, in the dtype of `x`."""
    return _plain(module(x, weight_only=True), x.dtype)


def compute_dtype(x: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu"
    return dtype or (torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype)


def in_compute_dtype(x: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Activations and weights alike are rounded to it, as in an engine of that dtype."""
    return x if x.dtype == (wanted := compute_dtype(x, dtype)) else x.to(wanted)


def _plain(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if type(weight) not in (torch.Tensor, nn.Parameter):
        raise ConfigError(f"an aligned model needs whole, plain weights, but one is a {type(weight).__name__}")
    return weight if weight.dtype == dtype else weight.to(dtype)


def _deltas(adapters: Sequence[Adapter], name: str, weight: torch.Tensor, dtype: torch.dtype) -> list[tuple[Any, ...]]:
    """`left`, `right` and the scale, for each adapter of the weight."""
    return [
        (*factors(_plain(a, dtype), _plain(b, dtype), weight.shape, is_transposed(layer, weight.ndim)), scale)
        for layer, scale, a, b in adapters
        if adapted_parameter(layer) == name
    ]
