"""The shapes of the forward passes that have a CUDA graph. A step is padded to one of them, if any holds it."""

from typing import NamedTuple

from .scheduler import SchedulerConfig, Step

_MOST_CHUNKS = 16


class Shape(NamedTuple):
    """All that the launches of a forward pass depend on, unless it prefills recurrent layers."""

    rows: int
    decoding: int
    """The first rows, whose logits are made. If fewer sequences decode, the chunks' rows start among these."""
    wide: bool = False
    """Whether its attention may have wide items."""
    chunks: int = 0
    """The most that it prefills."""


def graph_shapes(limits: SchedulerConfig) -> list[Shape]:
    """In ascending order. Only a step's last layer and its logits depend much on `decoding` if it also prefills."""
    most = limits.slots
    sizes = [*(size for size in (4, 8, 16, 32, *range(64, 1024, 64), *range(1024, most, 256)) if size < most), most]
    coarse = [size for size in sizes if size in (64, most) or size % 128 == 0]
    narrow = [Shape(size, size) for size in sizes]
    narrow += [Shape(rows, size, chunks=_MOST_CHUNKS) for rows in limits.mixed_rows for size in coarse if size <= rows]
    return sorted([*narrow, *(shape._replace(wide=True) for shape in narrow)])


def shape_of(step: Step, with_graphs: list[Shape]) -> Shape:
    """But for `wide`, which the plan of its attention decides."""
    decoding, chunks = len(step.seqs), len(step.chunks)
    prefilled = sum(chunk.stop - chunk.start for chunk in step.chunks)
    own = Shape(decoding + max(prefilled, bool(chunks)), decoding, chunks=chunks)  # even copying states needs a row
    alike = (shape for shape in with_graphs if decoding and bool(shape.chunks) == bool(chunks))
    return next((shape for shape in alike if all(map(int.__ge__, shape, own))), own)
