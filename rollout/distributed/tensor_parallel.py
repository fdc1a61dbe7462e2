"""The tensor-parallel ranks of one replica, and the private groups that join them."""

import json
from datetime import timedelta
from typing import Any

import torch
from torch import distributed as dist
from torch._C._distributed_c10d import AllgatherOptions
from torch.nn import functional

from ..common.deadline import Deadline, in_torch_thread
from ..errors import PlacementError, WorkerDiedError
from ..kernels.backend import cdiv
from ..kernels.ordered_sum import UNIT, ordered_sum
from . import nccl
from .process_group import Channel, GroupInitInfo, advice, library_version

STEP_TIMEOUT = 600.0
"""Seconds after which a step that has not ended means that the device is stuck."""
CONNECT_SECONDS = 120.0


def shard_range(total: int, rank: int, size: int) -> range:
    """A rank's share of `total` things. With fewer things than ranks, neighbours get the same one."""
    first = rank * total // size
    return range(first, max((rank + 1) * total // size, first + 1))


class TPGroup:
    """A group of one rank, in which there is nothing to exchange."""

    rank, size = 0, 1

    def connect(self, seconds: float = CONNECT_SECONDS) -> None:
        """Wait for all ranks, and then give their groups `seconds` to form and to pass a first collective."""

    def share(self, topic: str, value: Any) -> list[Any]:
        """Every rank's value, which must fit in JSON. For the start only, and once per topic."""
        return [value]

    def require_same(self, topic: str, value: Any) -> None:
        first, *others = self.share(topic, value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise PlacementError(
                    f"the ranks of a replica differ in their {topic}: 0 has {first}, {rank} has {other}"
                )

    def announce(self, count: int) -> int:
        """Rank 0's count, on the host."""
        return count

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The `ordered_sum` of the ranks' tensors. It may overwrite `x`."""
        return x

    def broadcast(self, x: torch.Tensor) -> None:
        """Give every rank the values of rank 0."""

    def all_gather(self, shard: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Fill `out` from each rank's `shard_range` of its columns."""
        return out.copy_(shard)

    def close(self) -> None:
        """End any wait for the others."""


class DistributedTPGroup(TPGroup):
    """Tensors go over the transport of `init_info`, on the current stream, so that a CUDA graph can hold them."""

    def __init__(
        self, init_info: GroupInitInfo, device: torch.device, start: Deadline, store: dist.Store | None
    ) -> None:
        """Rank 0 passes the store that `init_info` names. `start` bounds all waits for slower ranks to start."""
        self.rank, self.size = init_info.rank, init_info.size
        self._host = Channel(init_info._replace(id=f"{init_info.id}/host", transport="gloo"), device, store)
        self._data = Channel(init_info, device, store)
        self._start, self._closed = start, False

    def connect(self, seconds: float = CONNECT_SECONDS) -> None:
        channel = self._host
        try:
            channel.reach_store(Deadline(seconds))
            if self._data.init_info.transport == "nccl":
                self._require_same_cumem()
            self.require_same("library", library_version(self._data.init_info.transport))
            deadline = Deadline(seconds)
            for channel in (self._host, self._data):
                channel.connect(deadline, self._check_open)
            deadline.results([in_torch_thread(self._try_collectives)], "a first collective")
        except PlacementError:
            raise
        except Exception as error:
            transport = channel.init_info.transport
            cause = f"{type(error).__name__}: {error}".strip()
            raise PlacementError(f"{transport} failed among {self.size} ranks: {cause}\n{advice(transport)}") from error

    def _require_same_cumem(self) -> None:
        values = self.share(nccl.CUMEM, nccl.setting(nccl.CUMEM))
        if conflict := nccl.cumem_conflict({f"rank {rank}": value for rank, value in enumerate(values)}):
            raise PlacementError(conflict)

    def _try_collectives(self) -> None:
        x = torch.full((1, 1), self.rank + 1.0, device=self._data.device)
        found = [*self.all_gather(x, x.new_empty(1, self.size))[0].tolist(), self.all_reduce(x).item()]
        if found != [*range(1, self.size + 1), self.size * (self.size + 1) / 2]:
            raise ArithmeticError(f"gathering and adding the numbers from 1 to {self.size} gave {found}")

    def share(self, topic: str, value: Any) -> list[Any]:
        store, keys = self._host.store, [f"{topic}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], json.dumps(value))
        self._start.poll(lambda: store.check(keys), f"the other ranks ({topic})", self._check_open)
        return list(map(json.loads, store.multi_get(keys)))

    def announce(self, count: int) -> int:
        message = torch.tensor([count], device="cpu")
        _finish(self._host.group.broadcast([message], _blocking(dist.BroadcastOptions())))
        return int(message)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """NCCL adds in an order that depends on the size, so it may only move the values, as its ring would."""
        group, count = self._data.group, x.numel()
        if self.size == 2:  # two terms have no order
            _finish(group.allreduce([x], _blocking(dist.AllreduceOptions())))
            return x
        missing = -count % (self.size * UNIT)
        whole = functional.pad(x.view(-1), (0, missing)) if missing else x.view(-1)
        parts = torch.empty_like(whole)
        _finish(group.alltoall_base(parts, whole, [], [], _blocking(dist.AllToAllOptions())))
        _finish(group._allgather_base(whole, ordered_sum(parts.view(self.size, -1)), _blocking(AllgatherOptions())))
        return whole[:count].view_as(x)

    def broadcast(self, x: torch.Tensor) -> None:
        _finish(self._data.group.broadcast([x], _blocking(dist.BroadcastOptions())))

    def all_gather(self, shard: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        rows, columns = out.shape
        width = cdiv(columns, self.size)
        padded = shard if shard.shape[1] == width else functional.pad(shard, (0, width - shard.shape[1]))
        parts = shard.new_empty(self.size, rows, width)
        _finish(self._data.group._allgather_base(parts.view(-1), padded.view(-1), _blocking(AllgatherOptions())))
        for rank, part in enumerate(parts):
            place = shard_range(columns, rank, self.size)
            out[:, place.start : place.stop] = part[:, : len(place)]
        return out

    def close(self) -> None:
        self._closed = True
        self._host.close()
        self._data.close()

    def _check_open(self) -> None:
        if self._closed:
            raise WorkerDiedError("another rank has failed")


def _blocking(options: Any) -> Any:
    options.asyncOp, options.timeout = False, timedelta(seconds=STEP_TIMEOUT)
    return options


def _finish(work: Any) -> None:
    if work is not None:  # NCCL gives none for work that it has put on the current stream
        work.wait()
