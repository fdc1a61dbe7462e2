"""Has Ray set GPUs aside, and learns which they are. No torch is imported here, so a holder is a small process.

A worker could hold its own GPU, but Ray might then restart it on another, and the GPU would be known only once the
worker ran on it. A holder dies with its owner, which a placement group made inside an actor would not.
"""

import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..errors import PlacementError
from .nodes import NodeInfo, live_nodes, node_info, on_each, own_node
from .rpc import kill

_GRACE_SECONDS = 5
"""Ray takes a moment to count what has just been released."""
_HOLDER_SECONDS = 30
_MOST_BLOCKERS = 64


class Allocation(NamedTuple):
    node: str
    gpus: list[str]


def given_by_ray() -> Allocation:
    """What this actor holds. Ray's order of the ids is not stable."""
    return Allocation(own_node(), sorted(map(str, ray.get_gpu_ids()), key=lambda gpu: (len(gpu), gpu)))


class _Holder:
    def given(self) -> Allocation:
        return given_by_ray()


def in_bundle(group: PlacementGroup, index: int) -> PlacementGroupSchedulingStrategy:
    return PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)


def _anywhere(gpus: float) -> dict[str, Any]:
    return {"num_gpus": gpus, "scheduling_strategy": "DEFAULT"}


class Reservation:
    def __init__(self) -> None:
        self.holders: list[Any] = []

    def from_cluster(self, workers: int, share: float) -> list[Allocation]:
        """On one node, if any has enough GPUs."""
        per_node = {node: entry["Resources"].get("GPU", 0) for node, entry in live_nodes().items()}
        listing = ", ".join(f"{count:g} on node {node}" for node, count in per_node.items())
        if workers > sum(per_node.values()):
            raise PlacementError(f"asked for {workers} GPUs, but the cluster has {sum(per_node.values()):g}: {listing}")
        free = _require_free("GPU", workers * share, f"the cluster ({listing})")
        amounts = [workers] if share == 1 and workers <= max(per_node.values()) else [share] * workers
        given = self._hold(list(map(_anywhere, amounts)), lambda _: True)
        node_info_of = functools.cache(lambda node: on_each([node], node_info)[node])
        if not any(node_info_of(node).fault(gpu) for node, ids in given for gpu in ids):
            return given
        kill(self.holders)
        usable = self._hold_usable(workers, share, int(free / share + 1e-6), node_info_of)
        return usable if len(usable) == workers else given  # which the caller refuses, with NVML's error

    def _hold_usable(
        self, workers: int, share: float, tries: int, node_info_of: Callable[[str], NodeInfo]
    ) -> list[Allocation]:
        """Ray also hands out GPUs that NVML cannot open. So they are taken one by one, until a node has enough."""
        found: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for _ in range(min(tries, workers + _MOST_BLOCKERS)):
            holder = self._new_holder(_anywhere(share))
            node, (gpu,) = _given_to(holder)
            if not node_info_of(node).fault(gpu):
                found[node].setdefault(gpu, holder)
            if len(found[node]) == workers:
                break
        fullest_first = sorted(found, key=lambda node: -len(found[node]))
        chosen = [(node, gpu) for node in fullest_first for gpu in found[node]][:workers]
        needed = [found[node][gpu] for node, gpu in chosen]
        kill(holder for holder in self.holders if holder not in needed)
        return [Allocation(node, [gpu]) for node, gpu in chosen]

    def from_bundles(
        self, group: PlacementGroup, bundles: list[int], share: float, may_repeat: bool
    ) -> list[Allocation]:
        """A bundle with no GPU gives none."""
        specs = group.bundle_specs
        asked = {index: count * share for index, count in Counter(bundles).items() if specs[index].get("GPU")}
        for index, amount in asked.items():
            workers, has = bundles.count(index), specs[index]["GPU"]
            if amount > has + 1e-6 or (workers > math.ceil(has) and not may_repeat):
                raise PlacementError(
                    f"asked for {workers} workers with {share:g} of a GPU each in bundle {index}, "
                    f"which is {specs[index]}"
                )
        if not group.wait(_GRACE_SECONDS):
            raise PlacementError(
                f"the placement group {specs} is not ready, and the cluster has {ray.cluster_resources()}; "
                "if nodes are still to come, wait for its ready() first"
            )
        for index, amount in asked.items():
            _require_free(f"GPU_group_{index}_{group.id.hex()}", amount, f"bundle {index}, which is {specs[index]},")
        requests = [{"num_gpus": share * (i in asked), "scheduling_strategy": in_bundle(group, i)} for i in bundles]
        return self._hold(requests, lambda i: not may_repeat and specs[bundles[i]]["GPU"] > 1)

    def _hold(self, requests: list[dict[str, Any]], has_choice: Callable[[int], bool]) -> list[Allocation]:
        holders = list(map(self._new_holder, requests))
        given = [_given_to(holder) for holder in holders]
        # Ray packs fractions onto one GPU. A holder that got a GPU twice stays, until the next must go elsewhere.
        blockers: list[Any] = []
        for i, request in enumerate(requests):
            while given[i].gpus and given[i] in given[:i] and has_choice(i) and len(blockers) < _MOST_BLOCKERS:
                blockers.append(holders[i])
                holders[i] = self._new_holder(request)
                given[i] = _given_to(holders[i])
        kill(blockers)
        return given

    def _new_holder(self, request: dict[str, Any]) -> Any:
        self.holders.append(ray.remote(_Holder).options(num_cpus=0, **request).remote())
        return self.holders[-1]


def _given_to(holder: Any) -> Allocation:
    try:
        return holder.given.remote().future().result(_HOLDER_SECONDS)
    except TimeoutError:
        free = ray.available_resources().get("GPU", 0)
        raise PlacementError(
            f"Ray found no place for the workers in {_HOLDER_SECONDS} s. Outside placement groups {free:g} GPUs are "
            "free, but they may be scattered over nodes or in fractions; name the devices, or give each a bundle"
        ) from None
    except ray.exceptions.RayError as error:
        raise PlacementError(f"Ray did not set a GPU aside: {error}") from error


def _require_free(resource: str, amount: float, place: str) -> float:
    """Returns how much is free. Ray itself would wait for ever."""
    end = time.monotonic() + _GRACE_SECONDS
    while (free := ray.available_resources().get(resource, 0)) < amount - 1e-6:
        if time.monotonic() > end:
            raise PlacementError(
                f"asked for {amount:g} GPUs, but {place} has {free:g} free. To share GPUs with the trainer, "
                "give both a fraction (gpus_per_worker), or name the devices"
            )
        time.sleep(0.1)
    return free
