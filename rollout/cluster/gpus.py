"""The one place that asks the driver which GPUs a node has, and that binds a process to one of them.

With `ROLLOUT_FAKE_GPUS` set to a list of UUIDs, a node has those instead, and their workers compute on the CPU.
"""

import os
from contextlib import suppress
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


def inventory() -> tuple[list[Gpu], str | None, str | None]:
    """This node's GPUs, the driver's version, and NVML's error if it fails as a whole. CUDA is not touched.

    The GPUs are numbered as `nvidia-smi` numbers them, whatever `CUDA_VISIBLE_DEVICES` says.
    """
    if fakes := _fakes():
        return list(fakes), None, None
    try:
        pynvml.nvmlInit()
        try:
            return list(map(_identify, range(pynvml.nvmlDeviceGetCount()))), pynvml.nvmlSystemGetDriverVersion(), None
        finally:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        has_no_driver = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return [], None, None if has_no_driver else str(error)


def _identify(index: int) -> Gpu:
    try:
        return pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        return Unusable(str(error))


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
