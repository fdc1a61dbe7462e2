"""One rank's fused storage, which every load and update writes by Hugging Face names."""

import itertools
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from ..common.failures import BadWeightError
from ..device.arena import Arena, aligned
from ..kernels.fp8 import FP8, Operand, Quantised, codes_and_scales
from .coverage import Coverage
from .manifest import Manifest, require_finite
from .quantiser import Quantiser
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
    """All from `tied` to here are as in `Manifest`. The parts of one stored tensor have one dtype."""
    in_fp8: frozenset[str] = frozenset()
    """The stored tensors that are quantised. Their weights arrive as all others do."""

    def manifest(self, dtype: torch.dtype) -> Manifest:
        shapes = {part.name: part.shape for parts in self.stored.values() for part in parts}
        in_fp32 = frozenset() if dtype == torch.float32 else self.in_fp32
        forms = (self.inputs_first, self.either_way, self.rearranged, self.buffers)
        return Manifest(shapes, self.tied, dtype, self.renames, self.ignored, in_fp32, *forms)

    def sizes(self, dtype: torch.dtype) -> list[int]:
        """The bytes that each stored tensor takes in the arena."""
        return [sum(aligned(x.nbytes) for x in tensors) for tensors in self.blanks(dtype).values()]

    def blanks(self, dtype: torch.dtype) -> dict[str, list[torch.Tensor]]:
        """Each stored tensor on the meta device. One in FP8 is followed by its scales."""
        dtype_of, blanks = self.manifest(dtype).dtype_of, {}
        for key, parts in self.stored.items():
            shape, axis = list(parts[0].region.shape), self._axis(key)
            shape[axis] = sum(part.region.shape[axis] for part in parts)
            (held_as,) = {dtype_of(part.name) for part in parts}
            blank = torch.empty(shape, dtype=held_as, device="meta")
            blanks[key] = [blank.to(FP8), blank[..., :1].float()] if key in self.in_fp8 else [blank]
        return blanks

    def unstacked(self, key: str, stored: torch.Tensor) -> tuple[torch.Tensor, ...]:
        parts, axis = self.stored[key], self._axis(key)
        if key in self.interleaved:
            return stored.unflatten(axis, (-1, len(parts))).unbind(axis + 1)
        return stored.split([part.region.shape[axis] for part in parts], axis)

    def _axis(self, key: str) -> int:
        return max(len(self.stored[key][0].region.shape) - 2, 0) if key in self.interleaved else 0


class Weights:
    """One rank's weights, in one arena."""

    def __init__(self, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        self.manifest, blanks = layout.manifest(dtype), layout.blanks(dtype)
        self.arena, tensors = Arena.holding([x for each in blanks.values() for x in each], device)
        self.arena.bytes.zero_()  # the gaps between tensors are part of the checksum
        self.stored: dict[str, Operand] = {}
        self.targets: dict[str, list[tuple[Region, Operand]]] = {}
        """For each weight, the regions of it that this rank holds, and where."""

        def operand(values: torch.Tensor, scales: torch.Tensor | None = None) -> Operand:
            return values if scales is None else Quantised(values, scales, dtype)

        unused = iter(tensors)
        for key, parts in layout.stored.items():
            self.stored[key] = operand(*(own := [next(unused) for _ in blanks[key]]))
            for part, *views in zip(parts, *(layout.unstacked(key, x) for x in own), strict=True):
                self.targets.setdefault(part.name, []).append((part.region, operand(*views)))
        self._own = self.manifest, self.targets
        self.join(None)

    def join(self, optional: "Weights | None") -> None:
        """From now on, loads and updates write to those weights too, if they have them. None undoes that."""
        self.optional, (self.manifest, self.targets) = optional, self._own
        if optional:
            shapes = optional.manifest.shapes
            self.manifest = replace(self.manifest, shapes=self.manifest.shapes | shapes, optional=frozenset(shapes))
            self.targets = self.targets | optional.targets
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
            stored = {key: _telling(x) for key, x in self.stored.items()}
            require_finite(stored.items(), lambda key: stored[key].dtype)
        except BadWeightError:
            parts = ((name, _telling(view)) for name, targets in self.targets.items() for _, view in targets)
            require_finite(parts, self.manifest.dtype_of)
            raise


def _telling(weight: Operand) -> torch.Tensor:
    """What is finite if the weight is."""
    values, scales = codes_and_scales(weight)
    return values if scales is None else scales


class WeightWriter:
    """Writes one load or one update in place, and knows what it still lacks."""

    def __init__(self, weights: Weights) -> None:
        self.manifest, self.coverage = weights.manifest, Coverage(weights.manifest, weights.regions)
        self._targets = {
            name: [(held, Quantiser(view) if isinstance(view, Quantised) else view) for held, view in targets]
            for name, targets in weights.targets.items()
        }

    def write(self, piece: WeightSlice, tensor: torch.Tensor) -> None:
        for part in self.coverage.admit(piece, tensor):
            self.place(*part)

    def place(self, piece: WeightSlice, tensor: torch.Tensor) -> None:
        """Write or compare this rank's slices of a part that `Coverage.admit` has given, here or in the sender."""
        for held, view in self._targets[self.manifest.first_name(piece.name)]:
            if piece.region == held and not isinstance(view, Quantiser):
                self._copy(piece.name, tensor, view)
            elif (both := piece.region.overlap(held)).size:
                part, place = tensor[both.within(piece.region)], both.within(held)
                if isinstance(view, Quantiser):
                    view.write(Region(tuple(span.start for span in place), both.shape), part)
                else:
                    self._copy(piece.name, part, view[place])

    def finish(self, partial: bool = False) -> None:
        """No more weights follow."""
        if not partial:
            self.coverage.require_all()
        for _, view in itertools.chain(*self._targets.values()):
            if isinstance(view, Quantiser):
                view.finish()

    def _copy(self, name: str, tensor: torch.Tensor, target: torch.Tensor) -> None:
        if name in self.manifest.tied:
            return self.manifest.require_tied(name, [tensor], [target])
        if not target.is_contiguous() and (tensor.dtype, tensor.device) == (target.dtype, target.device):
            with suppress(RuntimeError):  # a strided copy is nearly twice as fast in words, if the rows allow them
                target, tensor = target.view(torch.int64), tensor.view(torch.int64)
        target.copy_(tensor)
