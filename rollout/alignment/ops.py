"""The engine's row-wise ops, made differentiable. The forward pass is the engine's, and the backward pass torch's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from ..kernels.activation import gated
from ..kernels.linear import linear
from ..kernels.logprobs import logprobs, logprobs_reference
from ..kernels.norm import rms_norm
from .autograd import gradients, launch


def project(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return _Product.apply(x, weight, bias)


def activate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return _Activation.apply(gate, up)


def normalise(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    def exact(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return rms_norm(x.flatten(0, -2), weight, eps).view_as(x)

    return _Paired.apply(exact, partial(torch_norm, eps), x, weight)


def torch_norm(eps: float, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def score(logits: torch.Tensor, tokens: torch.Tensor, temperature: float) -> torch.Tensor:
    """The logprob of one token for each row of `logits`."""
    temperatures = logits.new_full(tokens.shape, temperature, dtype=torch.float32)
    return _Paired.apply(logprobs, logprobs_reference, logits, tokens[:, None], temperatures)[:, 0]


class _Paired(Function):
    """The value of `exact` with the gradient of `stock`, which is the same function in torch's ops."""

    @staticmethod
    def forward(ctx: Any, exact: Callable[..., Any], stock: Callable[..., Any], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.stock = stock
        ctx.save_for_backward(*inputs)
        return launch(exact, *inputs).detach()  # a view would be closed to the caller's in-place ops

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return None, None, *gradients(ctx.stock, ctx.saved_tensors, ctx.needs_input_grad[2:], grad)


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        out = x.new_empty(*x.shape[:-1], len(weight))
        launch(partial(linear, out=out.flatten(0, -2)), x.flatten(0, -2), weight, bias)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            grad @ weight if for_x else None,
            rows.T @ x.flatten(0, -2) if for_weight else None,
            rows.sum(dim=0) if for_bias else None,
        )


class _Activation(Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return launch(gated, gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), functional.silu(gate).mul_(grad)
