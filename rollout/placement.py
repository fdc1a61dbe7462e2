"""From the devices that a trainer names to (node, GPU UUID), and from there to a worker's torch device."""

import numbers
import os
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from . import gpus
from .engine import checks
from .engine.engine import own_device
from .errors import ConfigError, PlacementError
from .weight_sync.transports import gpu_uuid

SCHEDULING_SECONDS = 120
"""How long Ray may take to start a process."""


@dataclass(frozen=True)
class Device:
    """A GPU (its id or UUID, or `"cpu"`) on the node with this Ray node id or address; by default the caller's."""

    gpu: int | str
    node: str | None = None


def resolve(devices: Any, tensor_parallel_size: Any) -> list[Device]:
    """Each device as a UUID or `"cpu"`, with its node's id. Gives none if `devices` is None."""
    if checks.integer(ConfigError, "tensor_parallel_size", tensor_parallel_size, 1) != 1:
        raise ConfigError(f"tensor_parallel_size={tensor_parallel_size} is not supported: a replica has one device")
    if devices is None:
        return []
    named = devices.tolist() if hasattr(devices, "tolist") else devices
    named = list(named) if isinstance(named, list | tuple | range) else [named]
    if not named:
        raise PlacementError("devices is empty")
    inventory: dict[str, list[str]] = {}
    places = [_resolve_one(device, inventory) for device in named]
    for i, place in enumerate(places):
        if place.gpu != "cpu" and place in places[:i]:
            raise PlacementError(f"devices {named[places.index(place)]!r} and {named[i]!r} are the same GPU")
    return places


def _resolve_one(device: Any, inventory: dict[str, list[str]]) -> Device:
    gpu, node = (device.gpu, _node_id(device.node)) if isinstance(device, Device) else (device, own_node())
    if isinstance(gpu, torch.device) or (isinstance(gpu, str) and gpu.partition(":")[0] in ("cpu", "cuda")):
        return Device(gpu_uuid(own_device(gpu)) or "cpu", node)
    is_id = isinstance(gpu, numbers.Integral) and not isinstance(gpu, bool)
    if not is_id and not (isinstance(gpu, str) and gpu.startswith("GPU-")):
        raise PlacementError(f"device {device!r} is none of: a GPU id, a 'GPU-...' UUID, 'cuda:N', 'cpu', a Device")
    if node not in inventory:
        inventory[node] = _gpus_of(node)
    found = inventory[node]
    if gpu not in (range(len(found)) if is_id else found):
        listing = "".join(f"\n  {index}: {uuid}" for index, uuid in enumerate(found))
        raise PlacementError(f"device {device!r} does not exist: node {node} has {len(found)} GPUs{listing}")
    return Device(found[int(gpu)] if is_id else gpu, node)


def own_node() -> str:
    return ray.get_runtime_context().get_node_id()


def _node_id(node: str | None) -> str:
    if node is None:
        return own_node()
    alive = {entry["NodeID"]: entry["NodeManagerAddress"] for entry in ray.nodes() if entry["Alive"]}
    matches = [node_id for node_id, address in alive.items() if node in (node_id, address)]
    if len(matches) != 1:
        listing = "".join(f"\n  {node_id} at {address}" for node_id, address in alive.items())
        raise PlacementError(f"node {node!r} matches {len(matches)} of the cluster's nodes:{listing}")
    return matches[0]


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def _gpus_of(node: str) -> list[str]:
    if node == own_node():
        return gpus.list_gpus()
    task = ray.remote(gpus.list_gpus).options(num_cpus=0, scheduling_strategy=on_node(node))
    try:
        return ray.get(task.remote(), timeout=SCHEDULING_SECONDS)
    except ray.exceptions.RayError as error:
        raise PlacementError(f"cannot list the GPUs of node {node}: {error}") from error


def occupy(place: Device | None) -> torch.device:
    """Make this worker process use `place`, or with none what Ray gave it, and verify that it does."""
    if place is None:
        if len(given := ray.get_gpu_ids()) > 1:
            raise PlacementError(f"Ray gave this actor {len(given)} GPUs, but a replica uses one")
        device = own_device("cuda:0" if given else "cpu")
    elif place.node != own_node():
        raise PlacementError(f"{place} is not on node {own_node()}, where Ray started this actor")
    elif place.gpu == "cpu":
        device = torch.device("cpu")
    else:
        device = _find(str(place.gpu))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _find(uuid: str) -> torch.device:
    if not torch.cuda.is_initialized():
        os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        raise PlacementError(f"torch {torch.__version__} cannot use {uuid} on node {own_node()}: {error}") from error
    visible = [gpu_uuid(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    if uuid not in visible:
        raise PlacementError(f"the worker must use {uuid}, but CUDA was initialised in its process with {visible}")
    return torch.device("cuda", visible.index(uuid))
