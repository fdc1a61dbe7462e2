"""Private, disposable process groups that carry buckets from a trainer to workers, or join a replica's ranks."""

import os
import platform
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import torch
from torch import distributed as dist

from ..common.deadline import Deadline, in_torch_thread
from ..common.environment import temporary_environment
from .network import ONE_NODE, bare, own_address_towards

# By default NCCL's watchdog ends the whole process when a peer fails. A group reads these as it is built.
_SURVIVE_FAILURES = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
_ENVIRONMENT_LOCK = threading.Lock()


def library_version(transport: str) -> str:
    """Peers must agree on this, since other releases may speak another protocol."""
    if transport == "nccl":
        return "NCCL " + ".".join(map(str, torch.cuda.nccl.version()))
    return f"the gloo of torch {torch.__version__.partition('+')[0]}"


def on_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def advice(transport: str) -> str:
    """What to try when a group does not form."""
    steps = [f"set {transport.upper()}_SOCKET_IFNAME to an interface on which the nodes reach each other"]
    if transport == "nccl":
        steps = [
            *(["on WSL2, set NCCL_CUMEM_ENABLE=0 and NCCL_CUMEM_HOST_ENABLE=0"] if on_wsl() else []),
            "set NCCL_DEBUG=INFO for NCCL's own log",
            *steps,
            "rule out a transport with NCCL_P2P_DISABLE=1, NCCL_SHM_DISABLE=1 or NCCL_IB_DISABLE=1",
            "give a container at least 1 GiB of /dev/shm",
        ]
    return f"Try: {'; '.join(steps)}; open the firewall between the nodes. `rollout doctor` tests this with no model."


class GroupInitInfo(NamedTuple):
    """How to join a channel. The sender is rank 0."""

    id: str
    transport: str
    host: str
    port: int
    rank: int
    size: int


class Channel:
    """One end of a broadcast group. After any failure it must be closed, and a new one made."""

    def __init__(self, init_info: GroupInitInfo, device: torch.device, store: dist.Store | None = None) -> None:
        self.init_info = init_info
        self.device = device if init_info.transport == "nccl" else torch.device("cpu")
        self.store: Any = store and dist.PrefixStore(init_info.id, store)
        self.group: Any = None
        self._works: deque[Any] = deque()
        self._aborting, self.aborted, self._closed = threading.Lock(), False, False

    def reach_store(self, deadline: Deadline) -> None:
        if not self.store and not self._closed:
            self.store = self._find_store(deadline)
        self._stop_if_closed()

    def _find_store(self, deadline: Deadline) -> dist.Store:
        name, _, host, port, *_ = self.init_info
        store = dist.TCPStore(bare(host), port, is_master=False, timeout=deadline.torch_timeout)
        return dist.PrefixStore(name, store)

    def connect(self, deadline: Deadline, watch: Callable[[], None]) -> None:
        # Joining may block in C++, so it is left to a thread that can be abandoned.
        what = f"the {self.init_info.transport} group to form"
        joining = in_torch_thread(self._join_with_all, deadline, what)
        deadline.poll(joining.done, what, watch)
        joining.result()
        # NCCL connects lazily, and blocks the host while it does.
        probe = in_torch_thread(self.start, torch.zeros(1, dtype=torch.float32, device=self.device), deadline)
        deadline.poll(probe.done, f"a first {self.init_info.transport} broadcast", watch)
        probe.result()
        self.finish(deadline, watch)

    def _join_with_all(self, deadline: Deadline, what: str) -> None:
        self.reach_store(deadline)
        self._open_store.add("present", 1)
        # Torch's own wait for a missing rank cannot be called off, and it locks the store against all other threads.
        deadline.poll(lambda: self._open_store.add("present", 0) >= self.init_info.size, what)
        self._form_group(deadline)

    def _form_group(self, deadline: Deadline) -> None:
        _, transport, host, port, rank, size = self.init_info
        self._open_store.set_timeout(timeout := deadline.torch_timeout)
        if transport == "gloo":
            options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices, options._timeout = [_gloo_device(host, port)], timeout
            self.group = dist.ProcessGroupGloo(self._open_store, rank, size, options)
        else:
            with _ENVIRONMENT_LOCK, temporary_environment(_SURVIVE_FAILURES), torch.cuda.device(self.device):
                self.group = dist.ProcessGroupNCCL(self._open_store, rank, size, dist.ProcessGroupNCCL.Options())
        self._stop_if_closed()

    @property
    def _open_store(self) -> dist.Store:
        """Never None. Keep it in no variable, or an error's traceback would hold it past `close`."""
        store: dist.Store = self.store
        self._stop_if_closed()
        return store

    def _stop_if_closed(self) -> None:
        if self._closed:
            self.close()  # again, for what this thread has made meanwhile
            raise ConnectionAbortedError("the channel was closed before its group had formed")

    def receive_from(self, root: int, data: torch.Tensor, deadline: Deadline, watch: Callable[[], None]) -> None:
        self.start(data, deadline, root)
        self.finish(deadline, watch)

    def start(self, data: torch.Tensor, deadline: Deadline, root: int = 0) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, deadline.torch_timeout
        self._works.append(self.group.broadcast([data], options))

    def finish(self, deadline: Deadline, watch: Callable[[], None]) -> None:
        """Wait for the oldest broadcast that has been started."""
        deadline.poll(self._works[0].is_completed, f"a {self.init_info.transport} broadcast", watch)
        self._works.popleft().wait()

    def abort(self) -> None:
        """End NCCL's kernels, which would spin for ever without a peer. Any thread may call this, before `close`."""
        in_torch_thread(self._abort, self.group)

    def close(self) -> None:
        self._closed = True
        # A gloo group's destructor waits for unfinished work, and aborting NCCL waits for its kernels.
        parts = [self.group, self._works, self.store]
        self.group, self._works, self.store = None, deque(), None  # so that the other thread drops the last references
        futures.wait([in_torch_thread(self._dispose, parts)], timeout=2)

    def _dispose(self, parts: list[Any]) -> None:
        self._abort(parts[0])
        parts.clear()

    def _abort(self, group: Any) -> None:
        with self._aborting:
            if group is not None and self.init_info.transport == "nccl" and not self.aborted:
                self.aborted = True
                group.abort()


def _gloo_device(host: str, port: int) -> Any:
    """Loopback on one node. Else the interface that the user has named, or the one that leads to the store."""
    if host != ONE_NODE and (interfaces := os.environ.get("GLOO_SOCKET_IFNAME")):
        return dist.ProcessGroupGloo.create_device(interface=interfaces.split(",")[0])
    return dist.ProcessGroupGloo.create_device(hostname=own_address_towards(host, port))
