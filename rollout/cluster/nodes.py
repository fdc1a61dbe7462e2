"""The nodes of the Ray cluster, and what they have. Ray runs this module in small processes, so it imports no torch."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..device.host_memory import free_host_bytes
from ..errors import PlacementError, WorkerDiedError
from .gpus import Gpu, Unusable, inventory

SCHEDULING_SECONDS = 120
"""How long Ray may take to start a process."""


class NodeInfo(NamedTuple):
    gpus: list[Gpu]
    nvml_error: str | None
    free_bytes: int
    bytecode_cache: str | None

    def fault(self, gpu: int | str) -> str | None:
        """NVML's error, if that keeps the GPU with this id or UUID from use."""
        if self.nvml_error:
            return f"NVML fails there: {self.nvml_error}"
        unusable = {str(index): entry for index, entry in enumerate(self.gpus) if isinstance(entry, Unusable)}
        if unusable and str(gpu).startswith("GPU-") and gpu not in self.gpus:
            return "it is none of those that NVML can open"
        return str(unusable[str(gpu)]) if str(gpu) in unusable else None


def ray_context() -> Any:
    if not ray.is_initialized():  # asking would start a new Ray
        raise WorkerDiedError("Ray has been shut down")
    return ray.get_runtime_context()


def own_node() -> str:
    """Over `ray://`, the head."""
    return ray_context().get_node_id()


def live_nodes() -> dict[str, dict[str, Any]]:
    return {entry["NodeID"]: entry for entry in ray.nodes() if entry["Alive"]}


def node_id(name: str | None) -> str:
    """The node with this id, address or host name."""
    if name is None:
        return own_node()
    names = {node: (entry["NodeManagerAddress"], entry["NodeManagerHostname"]) for node, entry in live_nodes().items()}
    matches = [node for node, others in names.items() if name in (node, *others)]
    if len(matches) != 1:
        listing = "".join(f"\n  {node} at {address} ({host})" for node, (address, host) in names.items())
        raise PlacementError(f"node {name!r} matches {len(matches)} of the cluster's nodes:{listing}")
    return matches[0]


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def on_each(nodes: Iterable[str], function: Callable[[], Any]) -> dict[str, Any]:
    task = ray.remote(function)
    calls = {node: task.options(num_cpus=0, scheduling_strategy=on_node(node)).remote() for node in set(nodes)}
    results = {}
    for node, call in calls.items():
        try:
            results[node] = call.future().result(SCHEDULING_SECONDS)  # ray.get would warn in an async actor
        except (ray.exceptions.RayError, TimeoutError) as error:
            raise PlacementError(f"cannot run rollout on node {node}; is it installed there? {error}") from error
    return results


def node_info() -> NodeInfo:
    found, _, nvml_error = inventory()
    return NodeInfo(found, nvml_error, free_host_bytes(), _bytecode_cache())


def _bytecode_cache() -> str | None:
    """A folder for the workers' bytecode, if torch has none: compiling it anew would take most of every start."""
    torch = importlib.util.find_spec("torch")
    if sys.pycache_prefix or not (torch and torch.cached) or os.path.exists(torch.cached):
        return None
    with contextlib.suppress(OSError, RuntimeError):  # there is no home to write to
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollout", "bytecode")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return str(folder) if os.access(folder, os.W_OK) else None
    return None
