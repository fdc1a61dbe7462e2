"""Which slices of a model's weights have arrived."""

from collections.abc import Iterable

import torch

from ..common.failures import BadWeightError
from .manifest import Manifest
from .regions import Region, WeightSlice

_ONLY_BUFFERS = (
    "; the model holds such weights as buffers, which named_parameters() leaves out; "
    "add named_buffers(), or pass the module or its state_dict()"
)


class Coverage:
    """Knows which slices have arrived of those that are `needed`. By default all are."""

    def __init__(self, manifest: Manifest, needed: dict[str, list[Region]] | None = None) -> None:
        self._manifest, self._needed = manifest, needed
        self._given: dict[str, list[Region]] = {}
        self._arrived: dict[str, list[Region]] = {}

    def add(self, piece: WeightSlice) -> list[Region]:
        """Returns the parts of it that are new."""
        arrived = self._arrived.setdefault(self._manifest.first_name(piece.name), [])
        new = piece.region.without(arrived)
        arrived += new
        return new

    def admit(self, piece: WeightSlice, tensor: torch.Tensor) -> list[tuple[WeightSlice, torch.Tensor]]:
        """Add a piece that may come only once, and return its parts.

        Those under a weight's first name are to be written. Those under its second have come under the other name
        already, and are to be compared.
        """
        given, name = self._given.setdefault(piece.name, []), self._manifest.first_name(piece.name)
        if piece.region.touching(given):
            raise BadWeightError(f"{piece.name} was given twice, whole or in part")
        given.append(piece.region)
        if (new := self.add(piece)) == [piece.region]:
            return [(WeightSlice(name, piece.region), tensor)]
        aliases = [alias for alias, first in self._manifest.tied.items() if first == name]
        parts = [
            *(WeightSlice(name, region) for region in new),
            *(WeightSlice(aliases[0], region) for region in piece.region.without(new)),
        ]
        return [(part, tensor[part.region.within(piece.region)]) for part in parts]

    def missing(self, optional: bool = False) -> list[str]:
        """Of the weights that must come, or else of the optional ones."""
        missing = []
        for name, shape in self._manifest.shapes.items():
            if (name in self._manifest.optional) != optional:
                continue
            needed, regions = self._needed[name] if self._needed else [Region.whole(shape)], self._arrived.get(name, [])
            if regions == needed:
                continue
            arrived = sum(a.overlap(b).size for a in needed for b in regions)
            if arrived < (total := sum(region.size for region in needed)):
                gap = next(rest[0].offsets for region in needed if (rest := region.without(regions)))
                missing.append(f"{name} ({arrived} of {total} elements given, not that at {gap})" if arrived else name)
        return missing

    def require_all(self) -> None:
        if missing := self.missing():
            more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
            hint = _ONLY_BUFFERS if self._manifest.buffers.issuperset(missing) else ""
            raise BadWeightError(f"missing {', '.join(missing[:8])}{more}{hint}")


def require_covered(manifest: Manifest, pieces: Iterable[WeightSlice]) -> None:
    coverage = Coverage(manifest)
    for piece in pieces:
        coverage.add(piece)
    coverage.require_all()
