"""Where a parameter's values lie, and how any of its rows are put together from the ranks.

The shards are only read. The frameworks' own gathers are not used, since they change the module's state
and, in FSDP1, bring in a whole unit at once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import distributed as dist
from torch import nn

from ...common.failures import BadWeightError
from ...weights.regions import Region
from .placements import locate, regions


@dataclass(frozen=True, eq=False)
class Stored:
    """One parameter. `local` is this rank's part."""

    shape: tuple[int, ...]
    local: torch.Tensor
    regions: tuple[tuple[Region, Region], ...] = ()
    """Where each rectangle of `local` lies in the parameter, or in its flat form, and where in `local`."""
    groups: tuple[dist.ProcessGroup, ...] = ()
    """Those that it is split over. With none, `local` is all of it."""
    device: torch.device | None = None
    """Where the groups communicate, which is not where an offloaded shard lies."""
    has_copy: bool = False
    """Whether the framework has gathered it too. What is done to that copy does not show in `local`."""

    def rows(self, start: int, stop: int) -> torch.Tensor:
        """A collective call, if the parameter is split."""
        if not self.groups:
            return self.local.reshape(self.shape)[start:stop]
        block = torch.zeros(stop - start, *self.shape[1:], dtype=self.local.dtype, device=self.device)
        if self.local.ndim == 1:
            target, wanted = block.view(-1), Region((start * math.prod(self.shape[1:]),), (block.numel(),))
        else:
            target, wanted = block, Region((start, *[0] * (block.ndim - 1)), tuple(block.shape))
        whole = Region.whole(self.local.shape)
        for held, place in self.regions:
            if (both := held.overlap(wanted)).size:
                target[both.within(wanted)].copy_(self.local[place.within(whole)][both.within(held)])
        # Each byte is zero on all ranks but one, so the sum is exact, and takes one call however uneven the shards.
        for group in self.groups:
            dist.all_reduce(block.view(torch.uint8), group=group)
        return block

    def gather(self) -> torch.Tensor:
        return self.rows(0, self.shape[0])


class Storage:
    """The parameters of a module's tree. Tied ones are the same `Stored`."""

    def __init__(self, root: nn.Module) -> None:
        self._seen: dict[int, Stored] = {}
        self._managed: dict[nn.Module, dict[str, Stored]] = {}
        for module in root.modules():
            for owner, name, stored in (*_fsdp1(module), *self._fsdp2(module)):
                self._managed.setdefault(owner, {})[name] = stored

    def of(self, module: nn.Module) -> dict[str, Stored]:
        """The module's own parameters, without its children's."""
        managed = self._managed.get(module, {})
        others = {name: p for name, p in module._parameters.items() if name not in (*managed, "_flat_param")}
        return managed | {name: self.stored(p, p.device) for name, p in others.items() if p is not None}

    def _fsdp2(self, module: nn.Module) -> Iterator[tuple[nn.Module, str, Stored]]:
        for entry, parameter in fsdp2_entries(module):
            info, group = entry._module_info, getattr(entry.mesh_info, "shard_process_group", None)
            stored = self.stored(parameter, entry.device, group)
            yield info.module, info.param_name, stored
            for owner, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                yield owner, name, stored

    def stored(self, parameter: Any, device: torch.device, fsdp_group: dist.ProcessGroup | None = None) -> Stored:
        if id(parameter) not in self._seen:
            if hasattr(parameter, "ds_tensor"):
                stored = _zero3(parameter)
            elif hasattr(parameter, "placements"):
                stored = _dtensor(parameter, device, fsdp_group)
            else:
                stored = Stored(tuple(parameter.shape) or (1,), parameter.detach())
            self._seen[id(parameter)] = stored
        return self._seen[id(parameter)]


def fsdp2_entries(module: Any) -> Iterator[tuple[Any, Any]]:
    """FSDP2's record of each parameter that this module's unit manages, and the shards that it will next gather."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()
    units = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for unit in filter(None, units):
        # Until its first gather, a unit has not noticed that a loader replaced the module's parameters.
        # From then on the module may hold a gathered copy, which is rounded and can be out of date.
        is_new = unit.is_sharded and not unit._reset_sharded_params
        for entry in unit.fsdp_params:
            info = entry._module_info
            yield entry, getattr(info.module, info.param_name) if is_new else entry.sharded_param


def _fsdp1(module: nn.Module) -> Iterator[tuple[nn.Module, str, Stored]]:
    if "_fsdp_wrapped_module" not in module._modules or (handle := vars(module).get("_handle")) is None:
        return
    flat, found = handle.flat_param, {}
    shard = getattr(flat, "_local_shard", flat).detach()  # `flat` itself may be gathered, or in the compute dtype
    group = handle.process_group if handle.uses_sharded_strategy else None
    spans = zip(accumulate(flat._numels_with_padding, initial=0), flat._is_padding_mask, strict=False)
    starts = [start for start, is_padding in spans if not is_padding]
    for info, shape, start, in_order in zip(flat._param_infos, flat._shapes, starts, flat._contiguities, strict=True):
        if not in_order:
            raise BadWeightError(f"{info.module_name}.{info.param_name} was not contiguous when FSDP flattened it")
        stored = _in_flat_buffer(shape, shard, start, group, handle.device)
        summoned = handle._training_state.name == "SUMMON_FULL_PARAMS"
        found[info.module, info.param_name] = replace(stored, has_copy=summoned)
    for info in flat._shared_param_infos:
        found[info.module, info.param_name] = found[info.prim_module, info.prim_param_name]
    yield from ((owner, name, stored) for (owner, name), stored in found.items())


def _zero3(parameter: Any) -> Stored:
    shard = parameter.ds_tensor
    if shard.final_location == "nvme":
        raise BadWeightError("ZeRO-3 parameters that are offloaded to NVMe are not supported")
    flat = shard.detach().view(-1)
    stored = _in_flat_buffer(parameter.ds_shape, flat, 0, parameter.ds_process_group, parameter.device)
    return replace(stored, has_copy=parameter.ds_status.name == "AVAILABLE")


def _in_flat_buffer(
    shape: torch.Size, shard: torch.Tensor, start: int, group: dist.ProcessGroup | None, device: torch.device
) -> Stored:
    """A parameter that begins at `start` in a buffer of which each rank holds an equally long `shard`."""
    ahead = (group.rank() * len(shard) if group else 0) - start
    local = shard[max(-ahead, 0) : max(math.prod(shape) - ahead, 0)]
    region = Region((max(ahead, 0),), (len(local),)), Region.whole(local.shape)
    return Stored(tuple(shape), local, (region,), (group,) if group and group.size() > 1 else (), device)


def _dtensor(parameter: Any, device: torch.device, fsdp_group: dist.ProcessGroup | None) -> Stored:
    dtensor = parameter.detach()
    runs, groups = locate(dtensor, fsdp_group)
    return Stored(tuple(dtensor.shape), dtensor.to_local(), tuple(regions(runs)), tuple(groups), device)
