"""The one place that asks the driver which GPUs a node has."""

import pynvml


def list_gpus() -> list[str]:
    """This node's GPU UUIDs as `nvidia-smi` numbers them, whatever `CUDA_VISIBLE_DEVICES` says. CUDA is not touched."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return []
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    finally:
        pynvml.nvmlShutdown()
