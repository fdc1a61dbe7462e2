"""The shapes of the forward passes that have a CUDA graph. A step is padded to one of them, if any holds it."""

from typing import NamedTuple

from .scheduler import SchedulerConfig, Step

_MOST_CHUNKS = 16


class Shape(NamedTuple):
    """All that the launches of a forward pass depend on, unless it prefills recurrent layers."""

    rows: int
    decoding: int
    """The sequences whose rows come first, and get logits. If fewer decode, the chunks' rows start among these."""
    wide: bool = False
    """Whether its attention may have wide items."""
    chunks: int = 0
    """The most that it prefills."""
    width: int = 1
    """The rows of each decoding sequence. It is 1 if there are chunks."""
    unsplit: bool = False
    """Whether the model's attention verifies drafts with no split of the keys.

    Such a shape is always `wide`, since a drafter's attention stays split and may have wide items.
    """

    @property
    def drafted(self) -> "Shape":
        """All that drafting depends on."""
        return self._replace(unsplit=False)

    @property
    def sampled(self) -> "Shape":
        """All that sampling depends on."""
        return Shape(self.decoding * self.width, self.decoding, width=self.width)


def graph_shapes(limits: SchedulerConfig) -> list[Shape]:
    """In ascending order. Only a step's last layer and its logits depend much on `decoding` if it also prefills."""
    most = limits.slots
    sizes = [*(size for size in (4, 8, 16, 32, *range(64, 1024, 64), *range(1024, most, 256)) if size < most), most]
    coarse = [size for size in sizes if size in (64, most) or size % 128 == 0]
    narrow = [Shape(size, size) for size in sizes]
    narrow += [Shape(rows, size, chunks=_MOST_CHUNKS) for rows in limits.mixed_rows for size in coarse if size <= rows]
    narrow += [Shape(size * n, size, width=n) for n in limits.draft_widths for size in _draft_sizes(limits, n)]
    wide = [shape._replace(wide=True) for shape in narrow]
    return sorted([*narrow, *wide, *(shape._replace(unsplit=True) for shape in wide if shape.width > 1)])


def _draft_sizes(limits: SchedulerConfig, width: int) -> set[int]:
    """They go by rows, so as to fill the matmuls' tiles. A batch that falls short of a single tile is slow to read."""
    rows = [*(each for each in (16, 32, 64) if not each % width), *range(128, limits.draft_rows + 128, 128)]
    return {min(min(each, limits.draft_rows) // width, limits.slots) for each in rows}


def shape_of(step: Step, with_graphs: list[Shape]) -> Shape:
    """But for `wide` and `unsplit`, which the plan of its attention decides."""
    decoding, chunks = len(step.seqs), len(step.chunks)
    prefilled = sum(chunk.stop - chunk.start for chunk in step.chunks)
    rows = decoding * step.width + max(prefilled, bool(chunks))  # even copying states needs a row
    own = Shape(rows, decoding, chunks=chunks, width=step.width)
    alike = (
        shape for shape in with_graphs if decoding and (bool(shape.chunks), shape.width) == (bool(chunks), own.width)
    )
    return next((shape for shape in alike if all(map(int.__ge__, shape, own))), own)
