"""One rank's fused storage, which every load and update writes by Hugging Face names."""

import math
from contextlib import suppress
from typing import NamedTuple

import torch

from ..common.failures import BadWeightError
from ..device.arena import Arena, aligned
from .coverage import Coverage
from .manifest import Manifest, require_finite
from .regions import Region, WeightSlice


class ShardSpec(NamedTuple):
    """A Hugging Face tensor, and a region of it that this rank holds."""

    name: str
    shape: tuple[int, ...]
    region: Region


class Layout(NamedTuple):
    stored: dict[str, list[ShardSpec]]
    """Each stored tensor, as the parts that are stacked along its first dimension."""
    interleaved: frozenset[str]
    """The stored tensors whose parts alternate instead, row by row: along the last dimension but one, or the only."""
    tied: dict[str, str]
    renames: tuple[tuple[str, str], ...] = ()
    ignored: tuple[str, ...] = ()
    in_fp32: frozenset[str] = frozenset()
    inputs_first: frozenset[str] = frozenset()
    either_way: frozenset[str] = frozenset()
    rearranged: tuple[str, ...] = ()
    buffers: frozenset[str] = frozenset()
    """All from `tied` on are as in `Manifest`. The parts of one stored tensor have one dtype."""

    def manifest(self, dtype: torch.dtype) -> Manifest:
        shapes = {part.name: part.shape for parts in self.stored.values() for part in parts}
        in_fp32 = frozenset() if dtype == torch.float32 else self.in_fp32
        forms = (self.inputs_first, self.either_way, self.rearranged, self.buffers)
        return Manifest(shapes, self.tied, dtype, self.renames, self.ignored, in_fp32, *forms)

    def sizes(self, dtype: torch.dtype) -> list[int]:
        """The bytes that each stored tensor takes in the arena."""
        dtype_of = self.manifest(dtype).dtype_of
        return [
            aligned(sum(part.region.size * dtype_of(part.name).itemsize for part in parts))
            for parts in self.stored.values()
        ]


class Weights:
    """One rank's weights, in one arena."""

    def __init__(self, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        self.manifest, sizes = layout.manifest(dtype), layout.sizes(dtype)
        self.arena = Arena(sum(sizes), device)
        self.arena.bytes.zero_()  # the gaps between tensors are part of the checksum
        self.stored: dict[str, torch.Tensor] = {}
        self.targets: dict[str, list[tuple[Region, torch.Tensor]]] = {}
        """For each weight, the regions of it that this rank holds, and where."""
        for (key, parts), memory in zip(layout.stored.items(), self.arena.bytes.split(sizes), strict=True):
            shape = list(parts[0].region.shape)
            axis = max(len(shape) - 2, 0) if key in layout.interleaved else 0
            shape[axis] = sum(heights := [part.region.shape[axis] for part in parts])
            (held_as,) = {self.manifest.dtype_of(part.name) for part in parts}
            fused = self.stored[key] = memory.view(held_as)[: math.prod(shape)].view(shape)
            if key in layout.interleaved:
                views = fused.unflatten(axis, (-1, len(parts))).unbind(axis + 1)
            else:
                views = fused.split(heights, axis)
            for part, view in zip(parts, views, strict=True):
                self.targets.setdefault(part.name, []).append((part.region, view))
        self.regions = {name: [region for region, _ in targets] for name, targets in self.targets.items()}

    def writer(self) -> "WeightWriter":
        return WeightWriter(self)

    def local_regions(self, piece: WeightSlice) -> list[Region]:
        """The parts of a slice that this rank holds."""
        overlaps = map(piece.region.overlap, self.regions[self.manifest.first_name(piece.name)])
        return [region for region in overlaps if region.size]

    def checksum(self) -> int:
        return int(self.arena.bytes.view(torch.int64).sum())

    def require_finite(self) -> None:
        """Stored tensors are contiguous, and so quicker to scan than their parts, which only name the culprit."""
        try:
            require_finite(self.stored.items(), lambda key: self.stored[key].dtype)
        except BadWeightError:
            parts = ((name, view) for name, targets in self.targets.items() for _, view in targets)
            require_finite(parts, self.manifest.dtype_of)
            raise


class WeightWriter:
    """Writes one load or one update in place, and knows what it still lacks."""

    def __init__(self, weights: Weights) -> None:
        self.manifest, self._targets = weights.manifest, weights.targets
        self.coverage = Coverage(weights.manifest, weights.regions)

    def write(self, piece: WeightSlice, tensor: torch.Tensor) -> None:
        for part in self.coverage.admit(piece, tensor):
            self.place(*part)

    def place(self, piece: WeightSlice, tensor: torch.Tensor) -> None:
        """Write or compare this rank's slices of a part that `Coverage.admit` has given, here or in the sender."""
        for held, view in self._targets[self.manifest.first_name(piece.name)]:
            if piece.region == held:
                self._copy(piece.name, tensor, view)
            elif (both := piece.region.overlap(held)).size:
                self._copy(piece.name, tensor[both.within(piece.region)], view[both.within(held)])

    def _copy(self, name: str, tensor: torch.Tensor, target: torch.Tensor) -> None:
        if name in self.manifest.tied:
            return self.manifest.require_tied(name, [tensor], [target])
        if not target.is_contiguous() and (tensor.dtype, tensor.device) == (target.dtype, target.device):
            with suppress(RuntimeError):  # a strided copy is nearly twice as fast in words, if the rows allow them
                target, tensor = target.view(torch.int64), tensor.view(torch.int64)
        target.copy_(tensor)
