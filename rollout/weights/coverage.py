"""Which slices of a model's weights have arrived."""

from collections.abc import Iterable

import torch

from ..common.failures import BadWeightError
from .manifest import Manifest
from .regions import Box, Piece


class Coverage:
    """Knows which slices have arrived of those that are `needed`. By default all are."""

    def __init__(self, manifest: Manifest, needed: dict[str, list[Box]] | None = None) -> None:
        self._manifest, self._needed = manifest, needed
        self._given: dict[str, list[Box]] = {}
        self._arrived: dict[str, list[Box]] = {}

    def add(self, piece: Piece) -> list[Box]:
        """Returns the parts of it that are new."""
        arrived = self._arrived.setdefault(self._manifest.first_name(piece.name), [])
        new = piece.box.without(arrived)
        arrived += new
        return new

    def admit(self, piece: Piece, tensor: torch.Tensor) -> list[tuple[Piece, torch.Tensor]]:
        """Add a piece that may come only once, and return its parts.

        Those under a weight's first name are to be written. Those under its second have come under the other name
        already, and are to be compared.
        """
        given, name = self._given.setdefault(piece.name, []), self._manifest.first_name(piece.name)
        if piece.box.touching(given):
            raise BadWeightError(f"{piece.name} was given twice, whole or in part")
        given.append(piece.box)
        if (new := self.add(piece)) == [piece.box]:
            return [(Piece(name, piece.box), tensor)]
        aliases = [alias for alias, first in self._manifest.tied.items() if first == name]
        parts = [*(Piece(name, box) for box in new), *(Piece(aliases[0], box) for box in piece.box.without(new))]
        return [(part, tensor[part.box.within(piece.box)]) for part in parts]

    def missing(self) -> list[str]:
        missing = []
        for name, shape in self._manifest.shapes.items():
            needed, boxes = self._needed[name] if self._needed else [Box.whole(shape)], self._arrived.get(name, [])
            if boxes == needed:
                continue
            arrived, total = sum(a.overlap(b).size for a in needed for b in boxes), sum(box.size for box in needed)
            if arrived < total:
                gap = next(rest[0].offsets for box in needed if (rest := box.without(boxes)))
                missing.append(f"{name} ({arrived} of {total} elements given, not that at {gap})" if arrived else name)
        return missing

    def require_all(self) -> None:
        if missing := self.missing():
            more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
            raise BadWeightError(f"missing {', '.join(missing[:8])}{more}")


def require_covered(manifest: Manifest, pieces: Iterable[Piece]) -> None:
    coverage = Coverage(manifest)
    for piece in pieces:
        coverage.add(piece)
    coverage.require_all()
