"""What OpenRLHF's trainer broadcasts through, in place of vLLM's communicator. The other end is `CommunicatorGroup`."""

from typing import NamedTuple, Self

import torch
from torch import distributed as dist

from ...common.deadline import Deadline
from ...common.failures import failing_as
from ...distributed.network import open_store
from ...distributed.process_group import Channel, GroupInitInfo
from ...engine.client.engine_client import TIMEOUT
from ...errors import WeightSyncError
from .groups import TRANSPORT_KEY
from .stand_in import engine_options

_GROUP_NAME = "openrlhf"
"""What OpenRLHF tells the engines."""


class StatelessProcessGroup(NamedTuple):
    host: str
    port: int
    rank: int
    world_size: int

    @classmethod
    def create(cls, host: str, port: int, rank: int, world_size: int) -> Self:
        return cls(host, port, rank, world_size)


class PyNcclCommunicator:
    """Rank 0 of the group. Despite its name it uses gloo if `--vllm.sync_backend` says so."""

    @failing_as(WeightSyncError, "joining the engines")
    def __init__(self, group: StatelessProcessGroup, device: int | torch.device) -> None:
        self._seconds = engine_options().get("timeout", TIMEOUT)
        deadline, store = Deadline(self._seconds), open_store(group.host, group.port)
        shared = dist.PrefixStore(_GROUP_NAME, store)
        deadline.poll(lambda: shared.check([TRANSPORT_KEY]), f"an engine to reach {group.host}:{group.port}")
        init_info = GroupInitInfo(_GROUP_NAME, shared.get(TRANSPORT_KEY).decode(), *group)
        self._channel = Channel(init_info, torch.device("cuda", device) if isinstance(device, int) else device, store)
        try:
            self._channel.connect(deadline, lambda: None)
        except BaseException:
            self._channel.close()
            raise

    @failing_as(WeightSyncError, "weight update")
    def broadcast(self, tensor: torch.Tensor, src: int, stream: object = None) -> None:
        """Returns once it is sent. It follows the work on the current stream, which is the one that OpenRLHF passes."""
        deadline = Deadline(self._seconds)
        try:
            self._channel.start(tensor.to(self._channel.device).contiguous(), deadline, src)
            self._channel.finish(deadline, lambda: None)
        except BaseException:
            self._channel.close()  # or NCCL's kernel would wait for its peers for ever
            raise
