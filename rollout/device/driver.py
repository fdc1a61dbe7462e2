"""The CUDA driver, for memory and streams that torch does not manage."""

from typing import Any

import torch


def cuda_driver() -> Any:
    from cuda.bindings import driver

    torch.cuda.current_stream().query()  # binds the device's context to this thread
    return driver


class _Span:
    def __init__(self, address: int, size: int, owner: Any) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        self._owner = owner


def gpu_bytes(address: int, size: int, device: torch.device, owner: Any = None) -> torch.Tensor:
    """A tensor over memory that torch did not allocate. It keeps `owner` alive."""
    return torch.as_tensor(_Span(address, size, owner), device=device)
