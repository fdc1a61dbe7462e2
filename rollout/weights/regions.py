"""Rectangular parts of tensors."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        return Box(starts, tuple(max(stop - start, 0) for start, stop in zip(starts, stops, strict=True)))

    def touching(self, others: Iterable["Box"]) -> list["Box"]:
        """Those that overlap this box. Most fail on their rows alone, which is far quicker to see."""
        first, stop = self.offsets[0], self.offsets[0] + self.shape[0]
        return [box for box in others if first - box.shape[0] < box.offsets[0] < stop and self.overlap(box).size]

    def without(self, others: Iterable["Box"]) -> list["Box"]:
        """What is left of this box, as boxes that do not overlap."""
        rest = [self] if self.size else []
        for other in self.touching(others):
            rest = [part for box in rest for part in box._around(box.overlap(other))]
        return rest

    def _around(self, hole: "Box") -> Iterator["Box"]:
        if not hole.size:
            yield self
            return
        for axis, (start, length, gap_start, gap) in enumerate(zip(*self, *hole, strict=True)):
            for first, stop in ((start, gap_start), (gap_start + gap, start + length)):
                if stop > first:
                    offsets = (*hole.offsets[:axis], first, *self.offsets[axis + 1 :])
                    yield Box(offsets, (*hole.shape[:axis], stop - first, *self.shape[axis + 1 :]))

    def rows(self, first: int, count: int) -> "Box":
        return Box((self.offsets[0] + first, *self.offsets[1:]), (count, *self.shape[1:]))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, outer.offsets, strict=True))


class Piece(NamedTuple):
    name: str
    box: Box

    @classmethod
    def from_json(cls, value: list[Any]) -> "Piece":
        name, (offsets, shape) = value
        return cls(name, Box(tuple(offsets), tuple(shape)))
