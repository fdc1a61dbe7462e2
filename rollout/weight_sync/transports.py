"""Which transport takes a sender's buckets to each worker."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..distributed import nccl


@dataclass(frozen=True)
class Endpoint:
    """What decides how a process can be reached. Two are equal if NCCL takes them for the same GPU."""

    gpu: str | None
    nccl_host: str | None
    """NCCL takes two processes with different `NCCL_HOSTID`s to be on different hosts, even on one GPU."""
    cumem: str | None = field(default=None, compare=False)
    """Its `NCCL_CUMEM_ENABLE`."""

    @classmethod
    def of(cls, device: torch.device) -> "Endpoint":
        return cls(gpu_uuid(device), os.environ.get("NCCL_HOSTID"), nccl.setting(nccl.CUMEM))


def gpu_uuid(device: torch.device) -> str | None:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


class Receiver(NamedTuple):
    """One rank of a replica."""

    endpoint: Endpoint
    channels: Sequence[str] = ()
    """Those that it still has."""
    nccl_busy: bool = False
    """Whether its own NCCL group is at work during an update. Two at once on the same GPUs can deadlock."""


def choose_transports(sender: Endpoint, receivers: list[Receiver], ipc_allowed: bool = True) -> list[str]:
    """IPC on the sender's GPU, and NCCL to others. It refuses a GPU twice in a group, so all the rest get gloo."""
    taken, chosen = {sender}, []
    for endpoint, _, nccl_busy in receivers:
        if not (sender.gpu and endpoint.gpu):
            chosen.append("gloo")
        elif endpoint == sender and ipc_allowed:
            chosen.append("ipc")
        else:
            chosen.append("gloo" if endpoint in taken or nccl_busy else "nccl")
        taken.add(endpoint)
    return chosen
