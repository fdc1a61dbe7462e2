"""The kinds of group in which a trainer may broadcast, as one of their receivers sees them."""

import logging
import threading
from concurrent import futures
from typing import Any

import torch
from torch import distributed as dist

from ...cluster.ray_internals import nccl_communicators
from ...common.deadline import Deadline, in_torch_thread
from ...distributed.network import bare
from ...distributed.process_group import Channel, GroupInitInfo

TRANSPORT_KEY = "transport"
"""OpenRLHF names the backend only to the engines, so they tell its trainer through the store."""
_CLOSE_SECONDS = 5


class _Receiver(Channel):
    def receive(self, tensor: torch.Tensor, deadline: Deadline) -> None:
        self.receive_from(0, tensor, deadline, lambda: None)


class CommunicatorGroup(_Receiver):
    """A channel whose rank 0 is the `PyNcclCommunicator` of `communicator.py`."""

    def join(self, deadline: Deadline) -> None:
        self.reach_store(deadline)
        self.store.set(TRANSPORT_KEY, self.init_info.transport)
        self.connect(deadline, lambda: None)


class TorchGroup(_Receiver):
    """A channel whose rank 0 was made by torch's `_new_process_group_helper`, and sends no test broadcast."""

    def _find_store(self, deadline: Deadline) -> dist.Store:
        name, transport, host, port, _, size = self.init_info
        store: dist.Store = dist.TCPStore(bare(host), port, size, is_master=False, timeout=deadline.torch_timeout)
        for prefix in (name, f"{name}/", "cuda/" if transport == "nccl" else "cpu/"):  # the trainer's, then torch's
            store = dist.PrefixStore(prefix, store)
        return store

    def join(self, deadline: Deadline) -> None:
        self.reach_store(deadline)
        self._form_group(deadline)


class RayGroup:
    """The same over `ray.util.collective`."""

    def __init__(self, init_info: GroupInitInfo, device: torch.device) -> None:
        from ray.util import collective  # it warns of the backends that it lacks

        self._collective: Any = collective
        self._init_info, self._joining, self._joined = init_info, threading.Lock(), False
        self.device = device if init_info.transport == "nccl" else torch.device("cpu")

    def join(self, deadline: Deadline) -> None:
        name, transport, _, _, rank, size = self._init_info
        with self._joining:
            if transport == "gloo":
                _forget_dead_trainer()
            self._collective.init_collective_group(size, rank, transport, name, int(1000 * deadline.left) + 1)
            self._joined = True

    def receive(self, tensor: torch.Tensor, deadline: Deadline) -> None:
        self._collective.broadcast(tensor, 0, self._init_info.id)
        if tensor.is_cuda:
            torch.cuda.synchronize(self.device)

    def close(self) -> None:
        """It waits, since the next group may have the same name."""
        futures.wait([in_torch_thread(self._dispose)], timeout=_CLOSE_SECONDS)

    def _dispose(self) -> None:
        with self._joining:
            if not self._joined:  # the name may still be an earlier group's
                return
        if self._init_info.transport == "nccl":
            self._abort()
        self._collective.destroy_collective_group(self._init_info.id)

    def _abort(self) -> None:
        """Ray never aborts NCCL's kernels, and whatever waits for the GPU would wait for them for ever."""
        try:
            for communicator in nccl_communicators(self._init_info.id):
                communicator.abort()
        except Exception:
            logging.getLogger("rollout").exception("could not abort Ray's NCCL group, which may still hold the GPU")


Group = CommunicatorGroup | TorchGroup | RayGroup


def _forget_dead_trainer() -> None:
    """Ray's first gloo group also makes torch's default one, on the trainer's store, and all later ones use that."""
    default: Any = dist.group.WORLD
    try:
        if default is not None:
            default.get_group_store().num_keys()
    except dist.DistError:
        dist.destroy_process_group()
