"""The engine's row-wise ops, made differentiable. The forward pass is the engine's, and the backward pass torch's.

A small batch takes as long as the host needs to launch it, so these make few calls into torch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from ..kernels.activation import gated, sigmoid_gated
from ..kernels.entropy import entropy
from ..kernels.logprobs import logprobs
from ..kernels.norm import quantised_rms_norm, rms_norm


def launch(op: Callable[..., Any], *operands: Any, **outputs: torch.Tensor) -> Any:
    """Triton launches on the current device, and autocast would round what the CPU's references keep in fp32."""
    first = operands[0]
    with torch.cuda.device_of(first) if first.is_cuda else torch.autocast(first.device.type, enabled=False):
        return op(*map(laid_out, operands), **outputs)


def laid_out(operand: Any) -> Any:
    """Contiguous, and aligned as the engine's tensors are, which a view of a trainer's flat buffer need not be.

    A kernel is compiled for its pointers' alignment, and may then add in another order.
    """
    if not isinstance(operand, torch.Tensor) or (operand.is_contiguous() and operand.data_ptr() % 16 == 0):
        return operand
    return operand.clone(memory_format=torch.contiguous_format)


class Activation(Function):
    """`silu(gate) * up`."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return launch(gated, gate, up)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        gate, up = ctx.saved_tensors
        return activation_gradients(gate, up, grad)


def activation_gradients(gate: torch.Tensor, up: torch.Tensor, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.ops.aten.silu_backward.default(grad * up, gate), functional.silu(gate).mul_(grad)


class SigmoidGate(Function):
    """`x * sigmoid(gate)`, for `[tokens, heads, head_dim]`."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, gate)
        return launch(sigmoid_gated, x, gate)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        x, gate = ctx.saved_tensors
        for_x = gate.sigmoid().mul_(grad)
        return for_x, gate.neg().sigmoid_().mul_(for_x).mul_(x)


class Norm(Function):
    """The RMS norm of the last dimension, scaled by `offset + weight`. `fp8` picks the kernel of an FP8 layer."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float, fp8: bool) -> torch.Tensor:
        ctx.eps, ctx.offset = eps, offset
        ctx.save_for_backward(x, weight)
        operands = (x, weight, eps, None, offset)
        return launch(quantised_rms_norm, *operands)[0] if fp8 else launch(rms_norm, *operands)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return *norm_gradients(ctx.saved_tensors, ctx.eps, ctx.needs_input_grad[:2], grad, ctx.offset), None, None, None


def norm_gradients(
    inputs: Sequence[torch.Tensor], eps: float, wanted: Sequence[bool], grad: torch.Tensor, offset: float = 0.0
) -> Any:
    x, weight, aten = inputs[0], inputs[1] + offset if offset else inputs[1], torch.ops.aten
    if not x.is_cuda:
        return gradients(lambda x, weight: functional.rms_norm(x, weight.shape, weight, eps), (x, weight), wanted, grad)
    _, scale = aten._fused_rms_norm.default(x, weight.shape, weight, eps)
    return aten._fused_rms_norm_backward.default(grad, x, weight.shape, scale, weight, wanted)


class Logprob(Function):
    """`log_softmax(logits / temperature)` at `tokens`, which is `[rows, 1]`."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, tokens: torch.Tensor, temperature: float) -> torch.Tensor:
        temperatures = logits.new_full(tokens.shape[:1], temperature, dtype=torch.float32)
        ctx.save_for_backward(logits, tokens, temperatures[:, None])
        return launch(logprobs, logits, tokens, temperatures)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        """Autograd's way through a gather and a log-softmax takes more time and memory."""
        logits, tokens, temperatures = ctx.saved_tensors
        excess = (logits / temperatures).softmax(dim=1)
        excess.scatter_(1, tokens, excess.gather(1, tokens) - 1)
        return torch.mul(excess, -grad / temperatures, out=torch.empty_like(logits)), None, None


class Entropy(Function):
    """Of `softmax(logits / temperature)`, for each row."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, temperature: float) -> torch.Tensor:
        ctx.temperature = temperature
        ctx.save_for_backward(logits, found := launch(entropy, logits, temperature))
        return found

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        if not grad.any():  # mostly it is only logged
            return None, None
        logits, found = ctx.saved_tensors
        probabilities = (logits.float() / ctx.temperature).softmax(dim=1)
        slopes = torch.special.entr(probabilities).addcmul_(probabilities, found[:, None], value=-1)
        return slopes.mul_(grad[:, None] / ctx.temperature).to(logits.dtype), None


def gradients(
    function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], wanted: Sequence[bool], grad: torch.Tensor
) -> list[torch.Tensor | None]:
    """Run `function` under autograd, and pass `grad` back through it. Gives None for an input that is not wanted."""
    leaves = [tensor.detach().requires_grad_(needed) for tensor, needed in zip(inputs, wanted, strict=True)]
    if any(wanted):
        with torch.enable_grad():
            found = iter(torch.autograd.grad(function(*leaves), [leaf for leaf in leaves if leaf.requires_grad], grad))
    return [next(found) if needed else None for needed in wanted]
