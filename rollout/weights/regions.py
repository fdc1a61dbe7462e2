"""Rectangular parts of tensors."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple


class Region(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Region") -> "Region":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        return Region(starts, tuple(max(stop - start, 0) for start, stop in zip(starts, stops, strict=True)))

    def touching(self, others: Iterable["Region"]) -> list["Region"]:
        """Those that overlap this region. Most fail on their rows alone, which is far quicker to see."""
        first, stop = self.offsets[0], self.offsets[0] + self.shape[0]
        near = (region for region in others if first - region.shape[0] < region.offsets[0] < stop)
        return [region for region in near if self.overlap(region).size]

    def without(self, others: Iterable["Region"]) -> list["Region"]:
        """What is left of this region, as regions that do not overlap."""
        rest = [self] if self.size else []
        for other in self.touching(others):
            rest = [part for region in rest for part in region._around(region.overlap(other))]
        return rest

    def _around(self, hole: "Region") -> Iterator["Region"]:
        if not hole.size:
            yield self
            return
        for axis, (start, length, gap_start, gap) in enumerate(zip(*self, *hole, strict=True)):
            for first, stop in ((start, gap_start), (gap_start + gap, start + length)):
                if stop > first:
                    offsets = (*hole.offsets[:axis], first, *self.offsets[axis + 1 :])
                    yield Region(offsets, (*hole.shape[:axis], stop - first, *self.shape[axis + 1 :]))

    def rows(self, first: int, count: int) -> "Region":
        return Region((self.offsets[0] + first, *self.offsets[1:]), (count, *self.shape[1:]))

    def within(self, outer: "Region") -> tuple[slice, ...]:
        """The index of this region in a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, outer.offsets, strict=True))


class WeightSlice(NamedTuple):
    name: str
    region: Region

    @classmethod
    def from_json(cls, value: list[Any]) -> "WeightSlice":
        name, (offsets, shape) = value
        return cls(name, Region(tuple(offsets), tuple(shape)))


def slice_across(parts: Iterable[Any], start: int, length: int) -> list[Any]:
    """A slice of ranges or flat tensors that lie end to end, as its non-empty part of each."""
    found = []
    for part in parts:
        found.append(part[max(start, 0) : max(start + length, 0)])
        start -= len(part)
    return [part for part in found if len(part)]
