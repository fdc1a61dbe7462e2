"""GPU memory that two processes share. It bypasses torch's allocator, which may hand out memory that cannot be."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from .driver import cuda_driver, gpu_bytes

_HANDLE_BYTES = 64


class IpcDeniedError(Exception):
    """Containers, WSL and some drivers do not let processes share GPU memory."""


class SharedMemory:
    """`bytes` is the whole of it, and must not be used after `close`."""

    def __init__(self, address: Any, size: int, device: torch.device, release: Callable[[Any], Any]) -> None:
        self._address, self._device, self._release = address, device, release
        self.bytes = gpu_bytes(int(address), size, device)

    @classmethod
    def allocate(cls, size: int, device: torch.device) -> "SharedMemory":
        with torch.cuda.device(device):
            driver = cuda_driver()
            status, address = driver.cuMemAlloc(size)
            if status != 0:
                torch.cuda.empty_cache()
                status, address = driver.cuMemAlloc(size)
        if status != 0:
            raise MemoryError(f"cannot allocate {size >> 20} MiB on {device} for two buckets: {status.name}")
        return cls(address, size, device, driver.cuMemFree)

    @classmethod
    def open(cls, handle: bytes, size: int, device: torch.device) -> "SharedMemory":
        with torch.cuda.device(device):
            driver = cuda_driver()
            parsed = driver.CUipcMemHandle()
            ctypes.memmove(parsed.getPtr(), handle, _HANDLE_BYTES)
            flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            status, address = driver.cuIpcOpenMemHandle(parsed, flags.value)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"{device} has no memory left to map the trainer's buckets")
        if status != 0:
            raise IpcDeniedError(status.name)
        return cls(address, size, device, driver.cuIpcCloseMemHandle)

    def handle(self) -> bytes:
        with torch.cuda.device(self._device):
            status, handle = cuda_driver().cuIpcGetMemHandle(self._address)
        if status != 0:
            raise IpcDeniedError(status.name)
        return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)

    def close(self) -> None:
        if (address := self._address) is not None:
            self._address = None
            with torch.cuda.device(self._device):
                torch.cuda.current_stream().synchronize()
                self._release(address)
