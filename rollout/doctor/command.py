"""`rollout doctor`: examines each node, and then has the chosen devices form the groups that a replica would."""

import os
import re
import uuid
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
import torch
from ray.exceptions import RayTaskError

from ..cluster.connect import address_for, ensure_ray
from ..cluster.nodes import SCHEDULING_SECONDS, live_nodes, node_id, on_each
from ..cluster.placement import Device, PlacementArgs, WorkerPlacement
from ..cluster.ray_internals import mute_sigterm_warning
from ..cluster.reservation import Reservation
from ..cluster.rpc import as_future, kill
from ..common.deadline import Deadline, in_thread
from ..distributed.network import open_store
from ..distributed.process_group import GroupInitInfo, advice
from ..distributed.tensor_parallel import DistributedTPGroup
from ..errors import RolloutError
from . import checkup
from .checkup import Facts, Finding

_JOIN_SECONDS = 45
_GRACE_SECONDS = 2
"""How long the other ranks get to report their errors after the first."""
_NAME_REMEDY = (
    "name GPUs that are listed above, as ID@NODE or UUID@NODE, or only cpu; "
    "to name a GPU twice, add --share-gpus-for-tests"
)
_CPU_REMEDY = "check the node's free memory, and read Ray's logs there"
_GPU_REMEDY = (
    "see in nvidia-smi that the GPU has free memory and is not in exclusive mode, and that the "
    "driver supports torch's CUDA; else install a build of torch for an older one"
)
_say = partial(print, flush=True)


@ray.remote(num_cpus=0)
class _Rank:
    def bind_device(self, placement: WorkerPlacement) -> str:
        """The type of the device, once it has run a kernel."""
        self._device = placement.bind_device()
        torch.ones(2, device=self._device).sum().item()
        return self._device.type

    def open_store(self, nodes: set[str], transport: str, size: int) -> GroupInitInfo:
        self._store = open_store(host := address_for(nodes))
        return GroupInitInfo(uuid.uuid4().hex, transport, host, self._store.port, 0, size)

    def connect(self, init_info: GroupInitInfo, seconds: float) -> None:
        store = None if init_info.rank else self._store
        self._tp_group = DistributedTPGroup(init_info, self._device, Deadline(seconds), store)
        self._tp_group.connect(seconds)


class Doctor:
    """Prints what it finds as it goes."""

    def __init__(self, seconds: float, share_gpus_for_tests: bool) -> None:
        self._seconds, self._may_repeat = seconds, share_gpus_for_tests
        self._findings: list[Finding] = []
        self._actors: list[Any] = []

    def run(self, address: str | None, devices: list[str] | None) -> int:
        """Returns the exit status."""
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        mute_sigterm_warning()  # the command handles that signal itself
        try:
            _say(f"Cluster: {'a local Ray, started for this check' if address == 'local' else address}")
            _within(SCHEDULING_SECONDS if address == "local" else _JOIN_SECONDS, "Ray", ensure_ray, address)
            self._check_devices(devices, self._check_nodes())
        except Exception as error:
            remedy = (
                "check the address, and `ray status` on the head; use the cluster's Ray and Python versions and its "
                "token (RAY_AUTH_MODE, RAY_AUTH_TOKEN); from outside the cluster, use ray://HEAD:10001"
            )
            if address == "local":
                remedy = "read the logs in Ray's session_latest folder, and check the free space there and in /dev/shm"
            self._note(Finding(f"cannot use the Ray cluster at {address}: {_gist(error)}", remedy))
        finally:
            futures.wait([in_thread(kill, self._actors)], _GRACE_SECONDS)
        failures = sum(finding.fails for finding in self._findings)
        _say(f"\nFailures: {failures}. Warnings: {len(self._findings) - failures}.")
        return int(failures > 0)

    def _note(self, finding: Finding, place: str = "") -> None:
        self._findings.append(finding)
        problem = " ".join(f"{place and place + ':'} {finding.problem}".split())
        _say(f"{'FAIL' if finding.fails else 'WARN'}  {problem}\n      Try: {finding.remedy}.")

    @contextmanager
    def _noting_failure(self, place: str, remedy: str, prefix: str = "") -> Iterator[None]:
        """An error or a timeout ends the block and becomes a finding, so that the other checks still run."""
        try:
            yield
        except (RolloutError, TimeoutError) as error:
            self._note(Finding(prefix + _gist(error), remedy), place)

    def _check_nodes(self) -> dict[str, Facts]:
        """The facts of the nodes that can run rollout."""
        found: dict[str, Facts] = {}
        nodes, deadline = _within(_JOIN_SECONDS, "the list of nodes", live_nodes), Deadline(SCHEDULING_SECONDS)
        calls = {node: in_thread(on_each, [node], checkup.own_facts) for node in nodes}
        remedy = "install rollout for the Python that runs Ray there; see that `import torch` and nvidia-smi work"
        for node, entry in nodes.items():
            _say(f"\nNode {node}")
            _table({"host": entry["NodeManagerHostname"], "address": entry["NodeManagerAddress"]})
            with self._noting_failure(f"node {node}", remedy, "cannot run rollout: "):
                found |= deadline.results([calls[node]], "the node")[0]
                _table(checkup.describe(found[node]))
                for finding in checkup.judge(found[node], entry["Resources"].get("GPU", 0)):
                    self._note(finding, f"node {node}")
        _say("\nVersions")
        versions = {f"node {node}": facts.versions for node, facts in found.items()}
        differences = list(checkup.compare(versions | {"the caller": checkup.own_versions()}))
        for finding in differences:
            self._note(finding)
        if not differences:
            _say("OK    the caller and the nodes that answered agree")
        return found

    def _check_devices(self, named: list[str] | None, nodes: dict[str, Facts]) -> None:
        _say("\nDevices")
        if named:
            placements = self._resolve(named)
        else:
            every = [Device(gpu, node) for node, facts in nodes.items() for gpu in facts.usable_gpus]
            placements = self._plan(every * 2 if len(every) == 1 and self._may_repeat else every)
        ranks, on_gpus = self._start(placements)
        if len(ranks) < 2 and nodes:
            _say("With fewer than two usable devices, CPU processes stand in for the collective.")
            everywhere = [Device("cpu", node) for node in nodes]
            ranks, on_gpus = self._start(self._plan(everywhere * 2 if len(nodes) == 1 else everywhere))
        _say("\nCollective")
        if len(ranks) > 1:
            self._check_collective(list(ranks), list(ranks.values()), "nccl" if on_gpus else "gloo")
        else:
            _say("None was run, for want of two usable devices.")
        if len(ranks) < 2 or not on_gpus:
            _say("NCCL between GPUs was not tested.")

    def _plan(self, devices: list[Device]) -> list[WorkerPlacement]:
        if not devices:
            return []
        placement_args = PlacementArgs(
            devices, tensor_parallel_size=len(devices), share_gpus_for_tests=self._may_repeat
        )
        return _within(SCHEDULING_SECONDS, "the nodes to list their GPUs", placement_args.plan, Reservation())[0]

    def _resolve(self, names: list[str]) -> list[WorkerPlacement]:
        """The placements of the good devices. They are added one by one, so that each bad one is reported."""
        devices: list[Device] = []
        placements: list[WorkerPlacement] = []
        for name in names:
            gpu, _, where = name.partition("@")
            with self._noting_failure(f"device {name}", _NAME_REMEDY):
                node = _within(_JOIN_SECONDS, "the list of nodes", node_id, where or None)
                device = Device(int(gpu) if gpu.isdecimal() else gpu, node)
                with self._noting_failure(f"device {gpu} of node {node}", _NAME_REMEDY):
                    placements = self._plan([*devices, device])
                    devices.append(device)
        return placements

    def _start(self, placements: list[WorkerPlacement]) -> tuple[dict[Any, WorkerPlacement], bool]:
        """The actors whose devices work, and whether all of those compute on a GPU."""
        actors = {_Rank.options(**placement.ray_options()).remote(): placement for placement in placements}  # type: ignore[attr-defined]
        self._actors += actors
        calls = [as_future(partial(actor.bind_device.remote, placement)) for actor, placement in actors.items()]
        deadline, working, types = Deadline(SCHEDULING_SECONDS), {}, set()
        for rank, (actor, placement) in enumerate(actors.items()):
            remedy = _CPU_REMEDY if placement.gpu == "cpu" else _GPU_REMEDY
            with self._noting_failure(f"rank {rank} on {placement}", remedy):
                types.update(deadline.results([calls[rank]], "its process"))
                working[actor] = placement
                _say(f"OK    torch computes on {placement}")
        return working, types == {"cuda"}

    def _check_collective(self, actors: list[Any], placements: list[WorkerPlacement], transport: str) -> None:
        _table({f"rank {rank}": str(placement) for rank, placement in enumerate(placements)})
        nodes, deadline = {placement.node for placement in placements}, Deadline(_JOIN_SECONDS)
        calls = [as_future(partial(actors[0].open_store.remote, nodes, transport, len(actors)))]
        try:
            (init_info,), deadline = deadline.results(calls, "the store"), Deadline(self._seconds)
            calls = [
                as_future(partial(actor.connect.remote, init_info._replace(rank=rank), self._seconds))
                for rank, actor in enumerate(actors)
            ]
            deadline.results(calls, "the collective")
            _say(f"OK    {transport} among {len(actors)} ranks: a broadcast, an all-gather and an all-reduce")
        except (RolloutError, TimeoutError):
            self._explain(calls, placements, deadline, transport)

    def _explain(
        self, calls: list[Future], placements: list[WorkerPlacement], deadline: Deadline, transport: str
    ) -> None:
        """Until the deadline, a silent rank is only waiting for one that has failed."""
        late = not deadline.left
        futures.wait(calls, _GRACE_SECONDS)
        problems = {rank: _gist(e) for rank, call in enumerate(calls) if call.done() and (e := call.exception())}
        if late:
            silent = [rank for rank, call in enumerate(calls) if not call.done()]
            for rank in silent if silent or problems else range(len(calls)):
                problems[rank] = f"{transport} ran past its deadline with no answer from this rank"
        for rank, problem in sorted(problems.items()):
            problem, _, remedy = problem.partition("\nTry: ")  # the rank's own advice knows its platform
            remedy = (remedy or advice(transport).removeprefix("Try: ")).partition(". `rollout doctor`")[0]
            if late:
                remedy = f"raise --timeout from {self._seconds:g} s; {remedy}"
            self._note(Finding(problem, remedy), f"rank {rank} on {placements[rank]}")


def _within(seconds: float, what: str, function: Callable[..., Any], *args: Any) -> Any:
    return Deadline(seconds).results([in_thread(function, *args)], what)[0]


def _gist(error: BaseException) -> str:
    """The message of the original error. Ray puts tracebacks in its own, and of those only the last line is kept."""
    if isinstance(error.__cause__, RayTaskError):
        error = error.__cause__.cause
    text = str(error).strip() or type(error).__name__
    text = re.sub(r"Device\(gpu=(.*?), node='\w+'\)", r"\1", text)  # as the command line names it
    return text.splitlines()[-1] if re.search('Traceback|File "|failed to import', text) else text


def _table(rows: dict[str, str]) -> None:
    for name, value in rows.items():
        _say(f"  {name:<9} {value}")
