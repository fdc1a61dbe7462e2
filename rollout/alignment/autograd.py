"""What the differentiable ops share: launching a kernel on a trainer's tensors, and borrowing torch's gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def launch(op: Callable[..., Any], *operands: Any) -> Any:
    """Triton launches on the current device, and autocast would round what the CPU's references keep in fp32."""
    first = operands[0]
    with torch.cuda.device_of(first) if first.is_cuda else torch.autocast(first.device.type, enabled=False):
        return op(*map(_laid_out, operands))


def _laid_out(operand: Any) -> Any:
    """Contiguous, and aligned as the engine's tensors are, which a view of a trainer's flat buffer need not be.

    A kernel is compiled for its pointers' alignment, and may then add in another order.
    """
    if not isinstance(operand, torch.Tensor) or (operand.is_contiguous() and operand.data_ptr() % 16 == 0):
        return operand
    return operand.clone(memory_format=torch.contiguous_format)


def gradients(
    function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], wanted: Sequence[bool], grad: torch.Tensor
) -> list[torch.Tensor | None]:
    """Run `function` under autograd, and pass `grad` back through it. Gives None for an input that is not wanted."""
    leaves = [tensor.detach().requires_grad_(needed) for tensor, needed in zip(inputs, wanted, strict=True)]
    if any(wanted):
        with torch.enable_grad():
            found = iter(torch.autograd.grad(function(*leaves), [leaf for leaf in leaves if leaf.requires_grad], grad))
    return [next(found) if needed else None for needed in wanted]
