"""Places and creates `LLMRayActor`s, and calls all of them."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from torch import distributed as dist

from ...cluster.connect import ensure_ray
from ...cluster.reservation import in_bundle
from ...cluster.rpc import as_future, kill
from ...cluster.startup import START_SECONDS
from ...common import validate
from ...common.deadline import Deadline
from ...distributed import nccl
from ...errors import ConfigError, PlacementError
from ...supervisor import await_actors
from .actor import LLMRayActor

_SHARE_BESIDE_A_TRAINER = 0.2
"""Of a GPU, as Ray counts it. OpenRLHF gives as much to each of its four models."""
_GROUP_SECONDS = 10


def create_vllm_engines(
    num_engines: int,
    tensor_parallel_size: int,
    pretrain: str | os.PathLike,
    seed: int,
    *,
    shared_pg: PlacementGroup | None = None,
    vllm_enable_sleep: bool = False,
    **options: Any,
) -> list[Any]:
    """Handles on `LLMRayActor`s that are ready, or the first start-up error. The `options` go to the actors.

    They take a part of each bundle of `shared_pg`, or else whole GPUs. With `vllm_enable_sleep` they start asleep.
    """
    count = validate.integer(ConfigError, "num_engines", num_engines, 1)
    ranks = validate.integer(ConfigError, "tensor_parallel_size", tensor_parallel_size, 1)
    seed = validate.integer(ConfigError, "seed", seed, -(2**63), 2**63)
    if not isinstance(group := shared_pg, PlacementGroup | None):
        raise ConfigError(f"shared_pg must be a Ray placement group, but is {group!r:.80}")
    ensure_ray()
    share, has_gpus = _SHARE_BESIDE_A_TRAINER if group else 1.0, bool(ray.cluster_resources().get("GPU"))
    options = {"dtype": "bfloat16" if has_gpus else "auto", "tensor_parallel_size": ranks, "num_gpus": share} | options

    actor_class: Any = LLMRayActor
    engines: list[Any] = []
    with contextlib.ExitStack() as undo:
        if group is None and has_gpus:
            group = ray.util.placement_group([{"GPU": 1}] * (count * ranks), strategy="PACK")
            undo.callback(ray.util.remove_placement_group, group)
        undo.callback(kill, engines)
        for index, bundles in enumerate(_bundles(group, count, ranks) if group else [None] * count):
            ray_options: dict[str, Any] = {"runtime_env": {"env_vars": _trainer_s_nccl_settings()}}
            if group and bundles:
                ray_options["num_gpus"] = share if group.bundle_specs[bundles[0]].get("GPU") else 0
                ray_options["scheduling_strategy"] = in_bundle(group, bundles[0])
            starter = actor_class.options(**ray_options)
            own_seed = None if seed == -1 else seed + index
            engines.append(starter.remote(pretrain, seed=own_seed, bundle_indices=bundles, **options))
        await_actors(engines, Deadline(START_SECONDS))
        for call in [as_future(engine.sleep.remote) for engine in engines if vllm_enable_sleep]:
            call.result()  # the actor has the deadline
        undo.pop_all()
    return engines


def batch_vllm_engine_call(
    engines: Iterable[Any], method_name: str, *args: Any, rank_0_only: bool = True, **kwargs: Any
) -> list[Any] | None:
    """Each engine's result. With `rank_0_only`, the other ranks of the default process group do nothing."""
    if rank_0_only and dist.is_initialized() and dist.get_rank():
        return None
    return ray.get([getattr(engine, method_name).remote(*args, **kwargs) for engine in engines])


def _trainer_s_nccl_settings() -> dict[str, str]:
    """The caller may be only the trainer's driver. Trainers that were written for vLLM's actor turn cuMem off."""
    return {nccl.CUMEM: "0"} | nccl.settings_for_workers()


def _bundles(group: PlacementGroup, count: int, ranks: int) -> list[Any]:
    """Those of each engine. Ray does not number a node's bundles in a row, and an engine should not span two."""
    specs = group.bundle_specs
    if not group.wait(_GROUP_SECONDS):
        free, total = ray.available_resources().get("GPU", 0), ray.cluster_resources().get("GPU", 0)
        raise PlacementError(f"Ray found no place for the bundles {specs}: {free:g} of its {total:g} GPUs are free")
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    order = list(nodes.values())
    indices = [index for index, spec in enumerate(specs) if spec.get("GPU")] or list(range(len(specs)))
    if len(indices) < count * ranks:
        raise PlacementError(f"{count} engines of {ranks} ranks need a bundle per rank, but shared_pg has {specs}")
    indices.sort(key=lambda index: order.index(nodes[index]))
    return [indices[first : first + ranks] for first in range(0, count * ranks, ranks)]
