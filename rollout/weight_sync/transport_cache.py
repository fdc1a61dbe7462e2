"""How a sender reaches each worker. The channels that this takes are kept from one update to the next."""

import logging
import uuid

import torch

from ..common.failures import StepError
from ..distributed.nccl import cumem_conflict
from ..distributed.network import open_store
from ..distributed.process_group import Channel, GroupInitInfo
from .transaction import LockGrant, Target
from .transports import Endpoint, Receiver, choose_transports

logger = logging.getLogger(__name__)


class TransportCache:
    def __init__(self) -> None:
        self.channels: list[Channel] = []
        self.ipc_allowed = True
        self._init_infos: list[GroupInitInfo | None] = []

    def choose(self, grants: dict[Target, LockGrant], device: torch.device) -> list[str]:
        """A transport for every rank."""
        return choose_transports(Endpoint.of(device), _receivers(grants), self.ipc_allowed)

    def invite(self, grants: dict[Target, LockGrant], host: str, device: torch.device) -> list[GroupInitInfo | None]:
        """For every rank that needs a channel, how to join it. Channels that are new have yet to connect."""
        chosen = self.choose(grants, device)
        if not self._can_reuse(_receivers(grants), chosen, device):
            self.close()
            _require_same_cumem(Endpoint.of(device), _receivers(grants), chosen)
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
    if conflict := cumem_conflict(values):
        raise StepError(conflict)


def _receivers(grants: dict[Target, LockGrant]) -> list[Receiver]:
    return [receiver for grant in grants.values() for receiver in grant.receivers]
