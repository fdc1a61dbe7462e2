"""The engine's members of the trainer's process group, which counts one per tensor-parallel rank.

The first is in this process, and what it receives goes through `update_weights` to all ranks. The others only keep the
trainer's side working: a broadcast needs every member, and a trainer frees shared memory only once it has been opened.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import ray
import torch

from ...cluster.placement import WorkerPlacement
from ...cluster.rpc import as_future, kill
from ...common.deadline import Deadline, in_torch_thread
from ...common.failures import StepError, failing_as
from ...distributed.process_group import GroupInitInfo
from ...errors import WeightSyncError
from .groups import Group


class _Member:
    """The first is a plain object, and the others are Ray actors."""

    def __init__(self, placement: WorkerPlacement, tp_rank: int, device: torch.device | None = None) -> None:
        self._gpu, self._device, self._tp_rank = placement.gpu, device or placement.bind_device(), tp_rank
        self.group: Group | None = None

    def join(self, first: GroupInitInfo, kind: type[Group], seconds: float) -> None:
        if first.transport == "nccl" and self._device.type != "cuda":
            raise StepError("backend='nccl' needs a GPU, and this engine is on the CPU; use 'gloo'")
        init_info = first._replace(rank=first.rank + self._tp_rank)
        self.group = kind(init_info, self._device)
        self.group.join(Deadline(seconds))

    def receive(self, dtype: torch.dtype, shape: Sequence[int], seconds: float) -> torch.Tensor:
        if (group := self.group) is None:
            raise StepError("there is no process group; call init_process_group first, and again after a failure")
        tensor = torch.empty(tuple(shape), dtype=dtype, device=group.device)
        group.receive(tensor, Deadline(seconds))
        return tensor

    def open(self, handles: Mapping[str, Any]) -> torch.Tensor:
        """`handles` has what torch's `reduce_tensor` gives, under the UUID of each of the trainer's GPUs."""
        if (handle := handles.get(self._gpu.removeprefix("GPU-"))) is None:
            raise StepError(f"the engine is on {self._gpu}, but ipc_handles are for {', '.join(map(str, handles))}")
        rebuild, arguments = handle
        call = inspect.signature(rebuild).bind(*arguments)
        if "storage_device" in call.arguments:  # the trainer may number its GPUs otherwise
            call.arguments["storage_device"] = self._device.index
        return rebuild(*call.args)

    def call(self, method: Callable[..., Any], *args: Any) -> None:
        with failing_as(WeightSyncError, "a tensor-parallel rank"):
            method(self, *args)


_RemoteMember: Any = ray.remote(num_cpus=0, enable_task_events=False)(_Member)  # type: ignore[call-overload]


class Members:
    def __init__(self, placements: list[WorkerPlacement], device: torch.device, timeout: float) -> None:
        self.placements, self._device, self._timeout = placements, device, timeout
        self.size, self._local = len(placements), _Member(placements[0], 0, device)
        self._others: list[Any] = []

    @failing_as(WeightSyncError, "init_process_group")
    def join(self, first: GroupInitInfo, kind: type[Group]) -> None:
        self._leave()
        what = f"the trainer's group {first.id!r} at {first.host}:{first.port}"
        self._call_all(what, _Member.join, first, kind, self._timeout)

    @failing_as(WeightSyncError, "weight update")
    def receive(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        return self._call_all(f"the broadcast of {name}", _Member.receive, dtype, shape, self._timeout)

    @failing_as(WeightSyncError, "weight update")
    def open(self, name: str, handles: Mapping[str, Any]) -> torch.Tensor:
        """A copy. While the memory stayed open, torch would not wait for the trainer's next write to it."""
        return self._call_all(f"the shared memory of {name}", _Member.open, handles).detach().clone()

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
        if self._others:
            self._call_all("a tensor-parallel rank", lambda _: torch.cuda.empty_cache())

    def _call_all(self, what: str, method: Callable[..., Any], *args: Any) -> Any:
        """Runs a method of `_Member` on every member, and returns the first's result."""
        self._others = self._others or [
            _RemoteMember.options(**placement.ray_options()).remote(placement, tp_rank)
            for tp_rank, placement in enumerate(self.placements[1:], 1)
        ]
        calls = [in_torch_thread(method, self._local, *args)]
        calls += [as_future(partial(other.call.remote, method, *args)) for other in self._others]
        try:
            return Deadline(self._timeout).results(calls, what)[0]
        except Exception:
            self._leave()  # nobody knows how far a collective has come
            raise

    def _leave(self) -> None:
        kill(self._others)
        if self._local.group:
            self._local.group.close()
        self._local, self._others = _Member(self.placements[0], 0, self._device), []
