"""The one place that knows whether Triton exists, and how a kernel is launched."""

import functools
from typing import Any, NamedTuple

import torch

try:
    import triton.language as tl
    from triton import jit
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # Triton has Linux wheels only; elsewhere the references run.
    tl = TensorDescriptor = None

    def jit(fn: Any = None, **_: Any) -> Any:
        return fn or jit


__all__ = ["Chip", "TensorDescriptor", "cdiv", "chip", "jit", "launch", "power_of_two", "tl", "use_triton"]


class Chip(NamedTuple):
    """What tile shapes are chosen from."""

    multiprocessors: int
    shared_memory: int
    has_tma: bool


H100 = Chip(multiprocessors=132, shared_memory=232_448, has_tma=True)


@functools.cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter
        return H100
    found = torch.cuda.get_device_properties(device)
    return Chip(found.multi_processor_count, found.shared_memory_per_block_optin, found.major >= 9)


def use_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **meta: Any) -> None:
    """Run a kernel without contraction, so that its roundings are the ones that its source shows."""
    kernel[grid](*args, enable_fp_fusion=False, **meta)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
