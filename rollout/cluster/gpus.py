"""The one place that asks the driver which GPUs a node has, and that binds a process to one of them.

With `ROLLOUT_FAKE_GPUS` set to a list of UUIDs, a node has those instead, and their workers compute on the CPU.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

import pynvml

from ..errors import PlacementError

if TYPE_CHECKING:
    import torch


class Unusable(NamedTuple):
    """Stands for a GPU that NVML counts but cannot open, so that the others keep their numbers."""

    error: str

    def __str__(self) -> str:
        return f"NVML cannot open it: {self.error}"


Gpu = str | Unusable
"""A UUID, if it has one."""


def _fakes() -> list[str]:
    return list(filter(None, os.environ.get("ROLLOUT_FAKE_GPUS", "").split(",")))


@contextmanager
def _driver() -> Iterator[bool]:
    """Says whether there is one. One that is there but fails raises NVML's error."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            raise
        yield False
        return
    try:
        yield True
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def list_gpus() -> list[Gpu]:
    """This node's GPU UUIDs as `nvidia-smi` numbers them, whatever `CUDA_VISIBLE_DEVICES` says. CUDA is not touched."""
    if fakes := _fakes():
        return list(fakes)
    with _driver() as present:
        return list(map(_identify, range(pynvml.nvmlDeviceGetCount() if present else 0)))


def _identify(index: int) -> Gpu:
    try:
        return pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        return Unusable(str(error))


def inventory() -> tuple[list[Gpu], str | None]:
    """The GPUs, or else NVML's error if it fails as a whole. The node's CPU can be used all the same."""
    try:
        return list_gpus(), None
    except pynvml.NVMLError as error:
        return [], str(error)


def driver_version() -> str | None:
    with suppress(pynvml.NVMLError), _driver() as present:  # `inventory` reports the error
        return pynvml.nvmlSystemGetDriverVersion() if present else None
    return None


def attach(uuid: str) -> "torch.device":
    """Mask this process to one GPU if there is still time, and find the device that really has its UUID."""
    import torch  # the processes that only list GPUs do without

    if not torch.cuda.is_initialized():
        os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    if uuid in _fakes():
        return torch.device("cpu")
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        raise PlacementError(f"torch {torch.__version__} cannot use {uuid}: {error}") from error
    visible = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(torch.cuda.device_count())]
    if uuid not in visible:
        raise PlacementError(f"the worker must use {uuid}, but CUDA was initialised in its process with {visible}")
    torch.cuda.set_device(visible.index(uuid))
    return torch.device("cuda", visible.index(uuid))
