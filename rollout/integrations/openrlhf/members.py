"""The engine's members of the trainer's process group, which counts one per tensor-parallel rank.

The first is in this process, and what it receives takes the usual road to all ranks. The others only keep the
trainer's side working: a broadcast needs every member, and a trainer frees shared memory only once it has been opened.
"""

import inspect
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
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
from .groups import RayGroup, TorchGroup


class _Member:
    def __init__(self, gpu: str, device: torch.device) -> None:
        self._gpu, self._device = gpu, device
        self.group: TorchGroup | RayGroup | None = None

    def join(self, init_info: GroupInitInfo, use_ray: bool, seconds: float) -> None:
        if init_info.transport == "nccl" and self._device.type != "cuda":
            raise StepError("backend='nccl' needs a GPU, and this engine is on the CPU; use 'gloo'")
        self.group = (RayGroup if use_ray else TorchGroup)(init_info, self._device)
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


@ray.remote(num_cpus=0, enable_task_events=False)  # type: ignore[call-overload]
class _StandIn:
    def __init__(self, placement: WorkerPlacement) -> None:
        self._member = _Member(placement.gpu, placement.bind_device())

    def call(self, method: str, *args: Any) -> None:
        with failing_as(WeightSyncError, "a tensor-parallel rank"):
            getattr(self._member, method)(*args)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()


class Members:
    def __init__(self, placements: list[WorkerPlacement], device: torch.device, timeout: float) -> None:
        self.placements, self._device, self._timeout = placements, device, timeout
        self.size, self._own = len(placements), _Member(placements[0].gpu, device)
        self._others: list[Any] = []

    @failing_as(WeightSyncError, "init_process_group")
    def join(self, first: GroupInitInfo, use_ray: bool) -> None:
        self._leave()
        ranks = range(first.rank, first.rank + self.size)
        each = [(first._replace(rank=rank), use_ray, self._timeout) for rank in ranks]
        self._call("join", each, f"the trainer's group {first.id!r} at {first.host}:{first.port}")

    @failing_as(WeightSyncError, "weight update")
    def receive(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        return self._call("receive", [(dtype, shape, self._timeout)] * self.size, f"the broadcast of {name}")

    @failing_as(WeightSyncError, "weight update")
    def open(self, name: str, handles: Mapping[str, Any]) -> torch.Tensor:
        """A copy. While the memory stayed open, torch would not wait for the trainer's next write to it."""
        return self._call("open", [(handles,)] * self.size, f"the shared memory of {name}").detach().clone()

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
        self._wait([as_future(other.empty_cache.remote) for other in self._others], "a tensor-parallel rank")

    def _call(self, method: str, each: list[tuple[Any, ...]], what: str) -> Any:
        """`each` has the arguments for every member. Returns the first's result."""
        stand_in: Any = _StandIn
        self._others = self._others or [
            stand_in.options(**placement.ray_options()).remote(placement) for placement in self.placements[1:]
        ]
        calls = [in_torch_thread(getattr(self._own, method), *each[0])]
        for other, args in zip(self._others, each[1:], strict=True):
            calls.append(as_future(partial(other.call.remote, method, *args)))
        return self._wait(calls, what)[0]

    def _wait(self, calls: list[Future], what: str) -> list[Any]:
        try:
            return Deadline(self._timeout).results(calls, what)
        except Exception:
            self._leave()  # nobody knows how far a collective has come
            raise

    def _leave(self) -> None:
        kill(self._others)
        if self._own.group:
            self._own.group.close()
        self._own, self._others = _Member(self.placements[0].gpu, self._device), []
