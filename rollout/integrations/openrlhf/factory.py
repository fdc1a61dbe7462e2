"""Creates the actors where OpenRLHF would, and calls all of them."""

import contextlib
import itertools
import numbers
import os
import sys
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
    *arguments: Any,
    **options: Any,
) -> list[Any]:
    """Handles on `LLMRayActor`s that are ready, or the first start-up error.

    The further arguments are OpenRLHF's, by name or in the order of any release from 0.6.0 to 0.7.5. Those with an
    effect are `max_model_len`, `shared_pg`, `gpu_memory_utilization` and `vllm_enable_sleep`. Any other keyword goes
    to the actors.
    """
    count = validate.integer(ConfigError, "num_engines", num_engines, 1)
    ranks = validate.integer(ConfigError, "tensor_parallel_size", tensor_parallel_size, 1)
    seed = validate.integer(ConfigError, "seed", seed, -(2**63), 2**63)
    options = _by_name(arguments) | options
    options.pop("num_total_actors", None)
    group, asleep = options.pop("shared_pg", None), options.pop("vllm_enable_sleep", False)
    if not isinstance(group, PlacementGroup | None):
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
        for call in [as_future(engine.sleep.remote) for engine in engines if asleep]:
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
    """The caller may be only the trainer's driver. OpenRLHF's own trainer turns cuMem off, whatever the driver has."""
    inherited, off = nccl.settings_for_workers(), {nccl.CUMEM: "0"}
    return inherited | off if "openrlhf" in sys.modules else off | inherited


def _by_name(arguments: tuple[Any, ...]) -> dict[str, Any]:
    """The releases differ in how many flags come first, and in whether `num_total_actors` follows the length."""
    rest = list(itertools.dropwhile(lambda value: isinstance(value, bool), arguments))
    if len(rest) > 1 and isinstance(rest[1], numbers.Integral):
        del rest[1]
    names = ("max_model_len", "shared_pg", "gpu_memory_utilization", "vllm_enable_sleep")
    if extra := rest[len(names) :]:
        raise ConfigError(f"create_vllm_engines fits OpenRLHF 0.6 and 0.7, which pass nothing like {extra!r:.200}")
    return dict(zip(names, rest, strict=False))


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
