"""The CUDA driver, for memory and streams that torch does not manage."""

from types import SimpleNamespace
from typing import Any

import torch


def cuda_driver() -> Any:
    from cuda.bindings import driver

    torch.cuda.current_stream().query()  # binds the device's context to this thread
    return driver


def gpu_bytes(address: int, size: int, device: torch.device, owner: Any = None) -> torch.Tensor:
    """A tensor over memory that torch did not allocate. It keeps `owner` alive."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=owner), device=device)
