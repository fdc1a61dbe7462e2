"""Which transport takes a sender's buckets to each worker. Its channels are kept from one update to the next."""

import logging
import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..common.failures import StepError
from ..distributed import nccl
from ..distributed.network import open_store
from ..distributed.process_group import Channel, GroupInitInfo

logger = logging.getLogger(__name__)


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


class TransportCache:
    def __init__(self) -> None:
        self.channels: list[Channel] = []
        self.ipc_allowed = True
        self._init_infos: list[GroupInitInfo | None] = []

    def choose(self, receivers: list[Receiver], device: torch.device) -> list[str]:
        return choose_transports(Endpoint.of(device), receivers, self.ipc_allowed)

    def invite(self, receivers: list[Receiver], host: str, device: torch.device) -> list[GroupInitInfo | None]:
        """For every rank that needs a channel, how to join it. Channels that are new have yet to connect."""
        chosen = self.choose(receivers, device)
        if not self._can_reuse(receivers, chosen, device):
            self.close()
            _require_same_cumem(Endpoint.of(device), receivers, chosen)
            groups = {}
            for transport in sorted(set(chosen) - {"ipc"}):
                store, size = open_store(host), chosen.count(transport) + 1
                groups[transport] = GroupInitInfo(uuid.uuid4().hex, transport, host, store.port, 0, size)
                self.channels.append(Channel(groups[transport], device, store))
            self._init_infos = [
                groups[name]._replace(rank=chosen[: at + 1].count(name)) if name in groups else None
                for at, name in enumerate(chosen)
            ]
            logger.info("weights go to the workers over %s", chosen)
        return self._init_infos

    def close(self) -> None:
        self._init_infos = []
        while self.channels:
            self.channels.pop().close()

    def _can_reuse(self, receivers: list[Receiver], chosen: list[str], device: torch.device) -> bool:
        return (
            [info.transport if info else "ipc" for info in self._init_infos] == chosen
            and all(not info or info.id in to.channels for info, to in zip(self._init_infos, receivers, strict=True))
            and not any(channel.aborted for channel in self.channels)
            and all(channel.device in (device, torch.device("cpu")) for channel in self.channels)
        )


def _require_same_cumem(sender: Endpoint, receivers: list[Receiver], chosen: list[str]) -> None:
    members = [to.endpoint for to, transport in zip(receivers, chosen, strict=True) if transport == "nccl"]
    values = {"the trainer": sender.cumem} | {f"the worker on {member.gpu}": member.cumem for member in members}
    if conflict := nccl.cumem_conflict(values):
        raise StepError(conflict)
