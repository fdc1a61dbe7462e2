"""Runs one of the engine's ops on a trainer's tensors."""

from collections.abc import Callable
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
