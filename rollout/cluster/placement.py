"""From the trainer's placement arguments to a node and a GPU for each worker, and from those to its torch device."""

import math
import numbers
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
import torch
from ray.util.placement_group import PlacementGroup

from ..common import validate
from ..distributed import nccl
from ..engine.engine import own_device
from ..errors import ConfigError, PlacementError
from ..weight_sync.transports import gpu_uuid
from . import gpus
from .nodes import NodeInfo, live_nodes, node_id, node_info, on_each, on_node, own_node
from .ray_internals import is_client
from .reservation import Allocation, Reservation, in_bundle
from .rpc import kill


@dataclass(frozen=True)
class Device:
    """A GPU (its id or UUID, or `"cpu"`) on the node with this Ray node id or address; by default the caller's."""

    gpu: int | str
    node: str | None = None


class WorkerPlacement(NamedTuple):
    """Where one worker runs, and its share of the node."""

    gpu: str
    """A UUID, or `"cpu"`."""
    node: str
    bundle: tuple[PlacementGroup, int] | None
    host_bytes: int
    threads: int
    shares_gpu: bool
    alone: bool
    """Whether no peer can be on another node."""
    bytecode_cache: str | None
    nccl_settings: tuple[tuple[str, str], ...] = ()
    """Those of the process that made the plan."""

    def __str__(self) -> str:
        return f"{self.gpu} of node {self.node}"

    def ray_options(self) -> dict[str, Any]:
        """The worker asks Ray for no resources: its GPU is only masked in, since Ray cannot give one by id."""
        variables = {
            "CUDA_VISIBLE_DEVICES": "" if self.gpu == "cpu" else self.gpu,
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "OMP_NUM_THREADS": str(self.threads),
            **dict(self.nccl_settings),
        }
        if self.bytecode_cache:
            variables |= {"PYTHONPYCACHEPREFIX": self.bytecode_cache, "PYTHONDONTWRITEBYTECODE": ""}
        strategy = in_bundle(*self.bundle) if self.bundle else on_node(self.node)
        return {"scheduling_strategy": strategy, "runtime_env": {"env_vars": variables}}

    def bind_device(self) -> torch.device:
        """Make this worker process use its node's GPU, and verify that it does."""
        if self.node != own_node():
            raise PlacementError(f"Ray started this actor on node {own_node()}; schedule it where its first device is")
        if self.shares_gpu:  # NCCL takes a GPU twice only if it believes the processes to be on different hosts
            os.environ.update(NCCL_HOSTID=f"rollout-{os.getpid()}", NCCL_IB_DISABLE="1")
        if self.alone:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if nccl.CUMEM not in dict(self.nccl_settings):  # Ray can set a variable, but cannot unset one
            os.environ.pop(nccl.CUMEM, None)
        os.environ[nccl.GRAPH_REGISTER] = nccl.setting(nccl.GRAPH_REGISTER) or "0"
        return torch.device("cpu") if self.gpu == "cpu" else gpus.attach(self.gpu)


class PlacementArgs:
    """The placement arguments, checked as far as that is possible without Ray."""

    def __init__(
        self,
        devices: Any = None,
        tensor_parallel_size: Any = 1,
        placement_group: Any = None,
        bundles: Any = None,
        gpus_per_worker: Any = 1.0,
        share_gpus_for_tests: Any = False,
    ) -> None:
        self.ranks = validate.integer(ConfigError, "tensor_parallel_size", tensor_parallel_size, 1)
        self._share = validate.real(ConfigError, "gpus_per_worker", gpus_per_worker, 0, 1, above=True)
        self._may_repeat = validate.boolean(ConfigError, "share_gpus_for_tests", share_gpus_for_tests)
        if not isinstance(placement_group, PlacementGroup | None):
            raise ConfigError(f"placement_group must be a Ray placement group, but is {placement_group!r:.80}")
        if placement_group is None and bundles is not None:
            raise ConfigError("bundles needs a placement_group")
        if placement_group is not None and devices is not None:
            raise ConfigError("give either devices or a placement_group, whose bundles decide the GPUs")
        self.devices, self._bundles = _as_list("devices", devices), _as_list("bundles", bundles)
        self._group = placement_group

    def __str__(self) -> str:
        group = self._group and self._group.id.hex()
        where = f"placement_group={group}, bundles={self._bundles}" if group else f"devices={self.devices}"
        return f"{where}, tensor_parallel_size={self.ranks}"

    @property
    def is_open(self) -> bool:
        """Whether the caller has said nothing of where to run."""
        return self.devices is None and self._group is None

    @contextmanager
    def plan_replica(self, reservation: Reservation, actor: Allocation | None) -> Iterator[list[WorkerPlacement]]:
        """`plan` for an actor that is one replica. If it or the block fails, the reserved GPUs are given back."""
        try:
            placements, *more = self.plan(reservation, actor)
            if more:
                given = f"{self.ranks * (1 + len(more))} {'bundles' if self._group else 'devices'}"
                raise PlacementError(f"an actor is one replica, but has {given} for tensor_parallel_size={self.ranks}")
            yield placements
        except BaseException:
            kill(reservation.holders)
            raise

    def plan(self, reservation: Reservation, actor: Allocation | None = None) -> list[list[WorkerPlacement]]:
        """The workers of each replica. `actor` is what Ray gave the calling actor, if that is to be a worker itself."""
        bundles: list[Any] = []
        if self.devices is not None:
            named, labels = self.devices, [f"device {device!r}" for device in self.devices]
            self._require_whole_replicas(len(named), "devices")
        elif self._group is not None:
            indices = self._checked_bundles(self._group)
            named = _devices([actor]) if actor and actor.gpus else []
            others = reservation.from_bundles(self._group, indices[len(named) :], self._share, self._may_repeat)
            named += _devices(others)
            labels, bundles = [f"bundle {index}" for index in indices], [(self._group, index) for index in indices]
        else:
            named = self._by_default(reservation, actor)
            labels = [f"rank {rank}" for rank in range(len(named))]
        if len(named) != len(labels):
            raise PlacementError(f"Ray gave this actor {len(named)} GPUs, but bundles has {len(labels)} entries")

        nodes = [node_id(device.node) if isinstance(device, Device) else own_node() for device in named]
        node_infos: dict[str, NodeInfo] = on_each(nodes, node_info)
        if self.is_open and not actor and named[0] == "cpu" and (error := node_infos[nodes[0]].nvml_error):
            raise PlacementError(
                f"Ray has found no GPU, and NVML fails on node {nodes[0]}: {error}. "
                "Repair the driver until nvidia-smi works, or ask for the CPU with devices=['cpu']"
            )
        places = [
            (_uuid(device.gpu if isinstance(device, Device) else device, label, node, node_infos[node]), node)
            for device, label, node in zip(named, labels, nodes, strict=True)
        ]
        for i, place in enumerate(places):
            if place[0] != "cpu" and place in places[:i] and not self._may_repeat:
                raise PlacementError(f"{labels[places.index(place)]} and {labels[i]} are the same GPU, {place[0]}")
        placements = _placements(places, bundles or [None] * len(places), node_infos)
        replicas = [placements[first : first + self.ranks] for first in range(0, len(placements), self.ranks)]
        for replica in replicas:
            if len({placement.gpu == "cpu" for placement in replica}) > 1:
                raise PlacementError(f"a replica cannot mix GPUs and the CPU: {', '.join(map(str, replica))}")
        return replicas

    def _require_whole_replicas(self, count: int, what: str) -> None:
        if count % self.ranks:
            raise PlacementError(f"{count} {what} make no whole replicas of tensor_parallel_size={self.ranks}")

    def _checked_bundles(self, group: PlacementGroup) -> list[int]:
        specs = group.bundle_specs
        with_gpus = [index for index, spec in enumerate(specs) for _ in range(math.ceil(spec.get("GPU", 0)))]
        indices = self._bundles or with_gpus or list(range(len(specs)))
        for index in indices:
            if not _is_integer(index) or not 0 <= index < len(specs):
                raise PlacementError(f"bundle {index!r} does not exist: the placement group has {len(specs)}, {specs}")
        self._require_whole_replicas(len(indices), "bundles")
        return [int(index) for index in indices]

    def _by_default(self, reservation: Reservation, actor: Allocation | None) -> list[Any]:
        if actor and (count := len(actor.gpus)):
            if count != self.ranks:
                raise PlacementError(f"Ray gave this actor {count} GPUs, but tensor_parallel_size={self.ranks}")
            return _devices([actor])
        if actor or not ray.cluster_resources().get("GPU"):
            return ["cpu"] * self.ranks
        return _devices(reservation.from_cluster(self.ranks, self._share))


def _as_list(name: str, value: Any) -> list[Any] | None:
    if value is None:
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    if not (entries := list(value) if isinstance(value, list | tuple | range) else [value]):
        raise PlacementError(f"{name} is empty")
    return entries


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _devices(given: list[Allocation]) -> list[Any]:
    return [Device(int(gpu) if gpu.isdigit() else gpu, node) for node, ids in given for gpu in ids or ["cpu"]]


def _uuid(gpu: Any, label: str, node: str, info: NodeInfo) -> str:
    if isinstance(gpu, torch.device) or (isinstance(gpu, str) and gpu.partition(":")[0] in ("cpu", "cuda")):
        if (gpu := gpu_uuid(own_device(gpu))) is None:
            return "cpu"
    elif not _is_integer(gpu) and not (isinstance(gpu, str) and gpu.startswith("GPU-")):
        raise PlacementError(f"{label} is none of: a GPU id, a 'GPU-...' UUID, 'cuda:N', 'cpu', a Device")
    found = info.gpus
    listing = "".join(f"\n  {index}: {uuid}" for index, uuid in enumerate(found))
    what = label if label.startswith("device") else f"GPU {gpu}, which Ray gave to {label},"
    if fault := info.fault(gpu):
        raise PlacementError(
            f"{what} cannot be used on node {node}: {fault}. Run nvidia-smi there, or choose other GPUs{listing}"
        )
    if gpu not in (range(len(found)) if _is_integer(gpu) else found):
        raise PlacementError(f"{what} does not exist: node {node} has {len(found)} GPUs{listing}")
    return str(found[int(gpu)]) if _is_integer(gpu) else gpu


def _placements(
    places: list[tuple[str, str]], bundles: list[Any], node_infos: dict[str, NodeInfo]
) -> list[WorkerPlacement]:
    workers, nodes, placements = Counter(node for _, node in places), live_nodes(), []
    settings = tuple(nccl.settings_for_workers().items())
    for (gpu, node), bundle in zip(places, bundles, strict=True):
        resources, alike = nodes[node]["Resources"], places.count((gpu, node))
        free = min(node_infos[node].free_bytes, int(resources.get("memory", node_infos[node].free_bytes)))
        threads = max(int(resources.get("CPU", 1)) // alike, 1) if gpu == "cpu" else 1
        shared, alone = gpu != "cpu" and alike > 1, len(nodes) == 1 and not is_client()
        host_bytes, cache = free // workers[node], node_infos[node].bytecode_cache
        placements.append(WorkerPlacement(gpu, node, bundle, host_bytes, threads, shared, alone, cache, settings))
    return placements
