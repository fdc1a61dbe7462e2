"""Finds the ranks that hold a module together."""

import math
from collections.abc import Iterator
from typing import Any

from torch import distributed as dist
from torch import nn

from ...common.failures import BadWeightError
from .storage import fsdp2_entries


def implied_group(module: nn.Module) -> dist.ProcessGroup | None:
    """The ranks that hold `module` together, and so make an update together. Makes no collective call."""
    by_ranks: dict[frozenset[int], dist.ProcessGroup] = {}
    for group in dict.fromkeys(group for part in module.modules() for group in _groups(part)):
        by_ranks.setdefault(frozenset(dist.get_process_group_ranks(group)), group)
    axes = [group for ranks, group in by_ranks.items() if not any(ranks < other for other in by_ranks)]
    if len(axes) <= 1:
        return axes[0] if axes else None
    # Groups that cross, as in HSDP, span a grid. Making a group for that grid would be a collective call.
    if math.prod(group.size() for group in axes) < dist.get_world_size():
        raise BadWeightError("the module is spread over a mesh that leaves some ranks out; pass its ranks as group=")
    return dist.group.WORLD


def _groups(module: Any) -> Iterator[Any]:
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if kinds & {"DistributedDataParallel", "FullyShardedDataParallel"}:
        yield from filter(None, [module.process_group, vars(module).get("_inter_node_pg")])
    if "DeepSpeedEngine" in kinds:
        yield getattr(module, "seq_data_parallel_group", None) or dist.group.WORLD
    for parameter in (*module._parameters.values(), *(shards for _, shards in fsdp2_entries(module))):
        if hasattr(parameter, "ds_process_group"):
            yield parameter.ds_process_group
        elif hasattr(parameter, "device_mesh"):
            yield from parameter.device_mesh.get_all_groups()
