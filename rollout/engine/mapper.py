"""The one road for weights: from Hugging Face names into one rank's fused storage."""

import math
from typing import NamedTuple

import torch

from ..weight_sync.manifest import BadWeightError, Box, Coverage, Manifest, Piece, require_finite
from .arena import Arena

_ALIGNMENT = 256


class Part(NamedTuple):
    """A Hugging Face tensor, and the box of it that this rank keeps."""

    name: str
    shape: tuple[int, ...]
    kept: Box


class Layout(NamedTuple):
    stored: dict[str, list[Part]]
    """Each stored tensor, as the parts that are stacked along its first dimension."""
    interleaved: frozenset[str]
    """The stored tensors whose parts alternate row by row instead."""
    tied: dict[str, str]

    def sizes(self, dtype: torch.dtype) -> list[int]:
        """The bytes that each stored tensor takes in the arena."""
        exact = (sum(part.kept.size for part in parts) * dtype.itemsize for parts in self.stored.values())
        return [-(-size // _ALIGNMENT) * _ALIGNMENT for size in exact]


class Weights:
    """One rank's weights, in one arena."""

    def __init__(self, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        sizes = layout.sizes(dtype)
        self.arena = Arena(sum(sizes), device)
        self.arena.bytes.zero_()  # the gaps between tensors are part of the checksum
        self.stored: dict[str, torch.Tensor] = {}
        self._targets: dict[str, tuple[Box, torch.Tensor]] = {}
        for (key, parts), memory in zip(layout.stored.items(), self.arena.bytes.split(sizes), strict=True):
            heights = [part.kept.shape[0] for part in parts]
            shape = (sum(heights), *parts[0].kept.shape[1:])
            whole = self.stored[key] = memory.view(dtype)[: math.prod(shape)].view(shape)
            views = (
                whole.unflatten(0, (-1, len(parts))).unbind(1) if key in layout.interleaved else whole.split(heights)
            )
            for part, view in zip(parts, views, strict=True):
                self._targets[part.name] = (part.kept, view)
        shapes = {part.name: part.shape for parts in layout.stored.values() for part in parts}
        self.manifest = Manifest(shapes, layout.tied, dtype)

    def mapper(self) -> "Mapper":
        return Mapper(self.manifest, self._targets)

    def checksum(self) -> int:
        return int(self.arena.bytes.view(torch.int64).sum())

    def require_finite(self) -> None:
        require_finite(((name, view) for name, (_, view) in self._targets.items()), self.manifest.dtype)


class Mapper:
    """Writes one load or one update in place, and knows what it still lacks."""

    def __init__(self, manifest: Manifest, targets: dict[str, tuple[Box, torch.Tensor]]) -> None:
        self._tied, self._targets = manifest.tied, targets
        self.coverage = Coverage(manifest, {name: kept for name, (kept, _) in targets.items()})

    def write(self, piece: Piece, tensor: torch.Tensor, again: bool = False) -> None:
        if not again:
            self.coverage.add(piece)
        kept, target = self._targets[self._tied.get(piece.name, piece.name)]
        box = piece.box.overlap(kept)
        for earlier in self.coverage.under_other_name(piece.name):
            both = box.overlap(earlier)
            if both.size and not torch.equal(target[both.within(kept)], tensor[both.within(piece.box)].to(target)):
                raise BadWeightError(f"{piece.name} differs from the weight that the config ties it to")
        if box.size:
            target[box.within(kept)].copy_(tensor[box.within(piece.box)])
