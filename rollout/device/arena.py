"""Memory whose addresses never change, even when it is given back, so that CUDA graphs stay valid."""

import ctypes
import mmap
import weakref
from contextlib import suppress
from typing import Any

import torch

from ..errors import PlacementError
from ..kernels.backend import cdiv
from .driver import cuda_driver, gpu_bytes

_ALIGNMENT = 256


def aligned(size: int) -> int:
    return cdiv(size, _ALIGNMENT) * _ALIGNMENT


class Arena:
    """`bytes` is the whole of it, as a tensor. Its contents are undefined after `unmap`."""

    def __init__(self, size: int, device: torch.device, pinned_for: torch.device | None = None) -> None:
        """`pinned_for` is the device that an arena on the host exchanges its contents with."""
        self._memory: _GpuMemory | mmap.mmap | ctypes.Array
        if device.type == "cuda":
            self._memory = _GpuMemory(size, device)
            self.bytes = self._memory.tensor()[:size]
        else:
            self._memory = _pinned_pages(size) if pinned_for and pinned_for.type == "cuda" else _host_pages(size)
            self.bytes = torch.frombuffer(self._memory, dtype=torch.uint8)

    @classmethod
    def holding(cls, models: list[torch.Tensor], device: torch.device) -> tuple["Arena", list[torch.Tensor]]:
        """An arena, and in it a tensor of each model's shape and dtype."""
        sizes = [aligned(model.nbytes) for model in models]
        arena = cls(sum(sizes), device)
        parts = zip(models, arena.bytes.split(sizes), strict=True)
        return arena, [memory[: model.nbytes].view(model.dtype).view(model.shape) for model, memory in parts]

    def map(self) -> None:
        """On the host, the kernel maps pages as they are touched."""
        if isinstance(self._memory, _GpuMemory):
            self._memory.map()

    def unmap(self) -> None:
        """Give the memory back, unless it is pinned. No work that uses it may be in flight."""
        if isinstance(self._memory, _GpuMemory):
            self._memory.unmap()
        elif isinstance(self._memory, mmap.mmap):
            self._memory.madvise(mmap.MADV_DONTNEED)


def _host_pages(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise PlacementError(f"cannot reserve {size / 2**30:.2f} GiB of host memory: {error}") from error
    with suppress(AttributeError, OSError):  # Python or the kernel may be built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)  # faults on small pages would take most of a load's time
    return pages


def _pinned_pages(size: int) -> ctypes.Array:
    """Page-locked, until the last tensor made from them is gone. torch would round the size up to a power of two."""
    mapping = _host_pages(size)
    mapping.madvise(mmap.MADV_DONTFORK)  # a fork would copy them all at once
    # The driver holds up every other CUDA call of the process while it locks them, so the page faults come first.
    torch.frombuffer(mapping, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()
    pages = (ctypes.c_uint8 * size).from_buffer(mapping)
    (status,) = cuda_driver().cuMemHostRegister(ctypes.addressof(pages), size, 0)
    if status != 0:
        wanted = f"{size / 2**30:.2f} GiB of host memory for the weights"
        raise PlacementError(f"cannot pin {wanted}: {status.name}; try keep_weights=False")
    weakref.finalize(pages, _unpin, mapping, ctypes.addressof(pages), torch.cuda.current_device()).atexit = False
    return pages


def _unpin(mapping: mmap.mmap, address: int, device: int) -> None:
    """It is handed the `mapping` so that this outlives the lock."""
    with torch.cuda.device(device):
        cuda_driver().cuMemHostUnregister(address)


def _checked(status: Any, *values: Any) -> Any:
    if status != 0:
        raise PlacementError(f"the CUDA driver refused to map memory: {status.name}")
    return values[0] if values else None


class _GpuMemory:
    """A reserved range of CUDA virtual memory. Tensors made from it keep it alive."""

    def __init__(self, size: int, device: torch.device) -> None:
        from cuda.bindings import driver

        torch.cuda.mem_get_info(device)  # makes the device's context exist
        self._device = device
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = device.index
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        unit = _checked(*driver.cuMemGetAllocationGranularity(self._properties, smallest))
        self._size = cdiv(size, unit) * unit
        self._address = int(_checked(*driver.cuMemAddressReserve(self._size, 0, 0, 0)))
        self._mapped = False
        weakref.finalize(self, _free, driver, self._address, self._size).atexit = False
        self.map()

    def tensor(self) -> torch.Tensor:
        return gpu_bytes(self._address, self._size, self._device, owner=self)

    def map(self) -> None:
        if self._mapped:
            return
        driver = self._bound_driver()
        status, handle = driver.cuMemCreate(self._size, self._properties, 0)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            torch.cuda.empty_cache()  # a trainer in this process may have left the memory there
            status, handle = driver.cuMemCreate(self._size, self._properties, 0)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            free = torch.cuda.mem_get_info(self._device)[0]
            raise PlacementError(
                f"{self._device} has {free / 2**30:.2f} GiB free, not {self._size / 2**30:.2f}; "
                "a trainer on that GPU must first free its memory, and call torch.cuda.empty_cache()"
            )
        _checked(status)
        try:
            _checked(*driver.cuMemMap(self._address, self._size, 0, handle, 0))
        finally:
            driver.cuMemRelease(handle)  # from here on the mapping alone holds the memory
        self._mapped = True
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = self._properties.location.type, self._device.index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _checked(*driver.cuMemSetAccess(self._address, self._size, [access], 1))

    def unmap(self) -> None:
        if self._mapped:
            self._mapped = False
            _checked(*self._bound_driver().cuMemUnmap(self._address, self._size))

    def _bound_driver(self) -> Any:
        with torch.cuda.device(self._device):
            return cuda_driver()


def _free(driver: Any, address: int, size: int) -> None:
    driver.cuMemUnmap(address, size)  # fails harmlessly if it is unmapped already
    driver.cuMemAddressFree(address, size)
