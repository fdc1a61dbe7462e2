"""The engine's matmul, made differentiable: on a weight that has LoRA merged in, and rank by rank."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.autograd.function import Function

from ..kernels.fp8 import Operand, quantise_both, quantise_weight
from ..kernels.linear import batched_linear, linear
from ..kernels.low_rank import add_product
from ..kernels.ordered_sum import ordered_sum
from .ops import laid_out, launch

Delta = tuple[torch.Tensor, torch.Tensor, float]
"""`left`, `right` and `scale`, which add `scale * left @ right` to a weight."""


class Form(NamedTuple):
    """How the engine holds a weight."""

    splits: tuple[slice, ...] = ()
    """The inputs of each tensor-parallel rank, if the ranks add up their results."""
    fp8: bool = False

    def held(self, weight: torch.Tensor) -> Operand:
        return launch(quantise_weight, weight) if self.fp8 else weight

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """On one rank."""
        return linear(*quantise_both(x, weight), bias) if self.fp8 else linear(x, weight, bias)

    def terms(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Each rank's result. The first adds the bias, and neighbours that are alike share their launches."""
        terms, rank = x.new_empty(len(self.splits), x.shape[0], weight.shape[0]), 0
        kinds = ((inputs.stop - inputs.start, bias is not None and inputs.start == 0) for inputs in self.splits)
        for (width, has_bias), alike in groupby(kinds):
            start, count = self.splits[rank].start, len(list(alike))
            shares = (each.narrow(1, start, count * width).unflatten(1, (count, width)) for each in (x, weight))
            inputs, weights = (laid_out(each.transpose(0, 1)).flatten(0, 1) for each in shares)
            left, right = quantise_both(inputs, weights) if self.fp8 else (inputs, weights)
            batched_linear(left, right, bias if has_bias else None, terms[rank : rank + count])
            rank += count
        return terms

    def by_rank(self, x: torch.Tensor, weight: torch.Tensor) -> Iterator[tuple[torch.Tensor, Operand]]:
        for inputs in self.splits or [slice(None)]:
            yield x[:, inputs], self.held(weight[..., inputs])


def merged(weight: torch.Tensor, deltas: Iterable[Delta]) -> torch.Tensor:
    for delta in deltas:
        weight = add_product(weight, *delta)
    return weight


def delta_gradients(grad: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scale: float) -> tuple[Any, ...]:
    """From the gradient of the merged weight."""
    return grad @ right.mT * scale, left.mT @ grad * scale, None


class Matmul(Function):
    """`x @ (weight + scale * left @ right + ...).T + bias` for a matrix `x`, with three `deltas` for each adapter.

    The merged weight is dropped at once, and the backward pass goes through the factors. With splits, the result is
    each rank's term of that. The terms must end up in one sum, so that they all have the same gradient. In FP8 the
    gradients are straight-through: those of the same product without the rounding.
    """

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, form: Form, *deltas: Any
    ) -> torch.Tensor:
        lefts, rights, ctx.scales = deltas[0::3], deltas[1::3], deltas[2::3]
        ctx.save_for_backward(x if ctx.needs_input_grad[1] or deltas else None, weight, *lefts, *rights)
        weight = merged(weight, zip(lefts, rights, ctx.scales, strict=True))
        product = form.terms if form.splits else form.linear
        return launch(product, x, weight, bias).detach()  # a view would be closed to in-place ops

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (x, weight, *factors), wanted, count = ctx.saved_tensors, ctx.needs_input_grad, len(ctx.scales)
        grad = grad[0] if grad.ndim == 3 else grad
        for_x, for_deltas = grad.mm(weight) if wanted[0] else None, []
        for left, right, scale in zip(factors[:count], factors[count:], ctx.scales, strict=True):
            narrow = grad.mm(left).mul_(scale)
            for_deltas += [grad.t().mm(x.mm(right.t()).mul_(scale)), narrow.t().mm(x), None]
            if for_x is not None:
                for_x.addmm_(narrow, right)
        return for_x, grad.t().mm(x) if wanted[1] else None, grad.sum(dim=0) if wanted[2] else None, None, *for_deltas


class RankSum(Function):
    """What the engine's all-reduce makes of the ranks' terms."""

    @staticmethod
    def forward(ctx: Any, terms: torch.Tensor) -> torch.Tensor:
        ctx.shape = terms.shape
        return launch(ordered_sum, terms)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad.expand(ctx.shape)


class Merge(Function):
    """`weight + scale * left @ right`, with the bits that an update sends."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
        ctx.scale = scale
        ctx.save_for_backward(left, right)
        return add_product(weight, left, right, scale)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        left, right = ctx.saved_tensors
        return grad, *delta_gradients(grad, left, right, ctx.scale)
