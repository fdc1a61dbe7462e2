"""Which parts of a DTensor this rank holds."""

import itertools
from typing import Any

from torch import distributed as dist

from ...common.failures import BadWeightError
from ...weights.regions import Region, slice_across

Runs = list[range]
"""The indices that a rank holds along one dimension, in its own order."""


def locate(dtensor: Any, fsdp_group: dist.ProcessGroup | None) -> tuple[list[Runs], list[dist.ProcessGroup]]:
    """This rank's runs in each dimension, and the groups that the tensor is split over.

    `fsdp_group` is the one over which FSDP2 has sharded it, if it has.
    """
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard  # slow, unless it is in use

    mesh, cuts, last_cuts = dtensor.device_mesh, list[Any](), list[Any]()
    fsdp_ranks = dist.get_process_group_ranks(fsdp_group) if fsdp_group else None
    for axis, placement in enumerate(dtensor.placements):
        if type(placement) not in (Replicate, Shard, _StridedShard):
            raise BadWeightError(
                f"a parameter is a DTensor placed as {type(placement).__name__}, which cannot be gathered; "
                "redistribute it to Shard or Replicate, or pass (name, full_tensor()) pairs"
            )
        if type(placement) is Replicate or mesh.size(axis) == 1:
            continue
        group = mesh.get_group(axis)
        if dist.get_process_group_ranks(group) == fsdp_ranks:
            # FSDP2 cuts up what the other axes leave. Its stride describes that only for even, unstrided shards.
            last_cuts.append((placement.dim, 1, group))
        else:
            cuts.append((placement.dim, placement.split_factor if type(placement) is _StridedShard else 1, group))

    runs = [[range(length)] for length in dtensor.shape]
    for dim, sections, group in (*cuts, *last_cuts):
        parts = [_chunk(runs[dim], sections, section) for section in range(sections)]
        runs[dim] = [run for part in parts for run in _chunk(part, group.size(), group.rank())]
    expected, actual = tuple(map(_length, runs)), tuple(dtensor.to_local().shape)
    if expected != actual and (all(expected) or all(actual)):
        raise BadWeightError(
            f"a DTensor of shape {tuple(dtensor.shape)} placed as {dtensor.placements} should have a local shard "
            f"of shape {expected}, but has {actual}; make it with distribute_tensor, or pass its slices as Shards"
        )
    return runs, [group for _, _, group in (*cuts, *last_cuts)]


def regions(runs: list[Runs]) -> list[tuple[Region, Region]]:
    """Each rectangle that the runs make: where it lies in the whole tensor, and where in the local one."""
    sides = [zip(along, itertools.accumulate(map(len, along), initial=0), strict=False) for along in runs]
    found = []
    for corner in itertools.product(*sides):
        shape = tuple(len(run) for run, _ in corner)
        in_whole, in_local = tuple(run.start for run, _ in corner), tuple(at for _, at in corner)
        found.append((Region(in_whole, shape), Region(in_local, shape)))
    return found


def _length(runs: Runs) -> int:
    return sum(map(len, runs))


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts them, laid end to end: the last chunks may be short or empty."""
    size = -(-_length(runs) // count)
    return slice_across(runs, index * size, size)
