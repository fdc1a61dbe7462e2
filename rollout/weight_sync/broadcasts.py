"""How the tensors lie in the broadcasts of a trainer that speaks vLLM's protocol.

In every layout the tensors follow one another in a stream of bytes, and each broadcast carries the next part of it.

- `separate`: each tensor is a broadcast.
- `concatenated`, up to vLLM 0.34: a broadcast takes whole tensors until it has more than `buffer_bytes`.
- `aligned`, since vLLM 0.35: tensors start at multiples of 16 bytes, and the stream is cut every `buffer_bytes`,
  rounded down to such a multiple. A tensor may thus span broadcasts. Padding at the end of one is not sent.
"""

import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch

from ..kernels.backend import cdiv

ALIGNMENT = 16
PackedLayout = Literal["concatenated", "aligned"]


class TensorSpec(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Part(NamedTuple):
    """The bytes `start:stop` of a tensor, and where they lie in their broadcast."""

    spec: TensorSpec
    start: int
    stop: int
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.stop - self.start


class Broadcasts(NamedTuple):
    """What the trainer has announced with one call. `root` is the rank that sends it."""

    tensors: list[TensorSpec]
    layout: PackedLayout | Literal["separate"] = "separate"
    buffer_bytes: int = 0
    root: int = 0

    def unpack(self, receive: Callable[[int], torch.Tensor]) -> Iterator[list[tuple[str, torch.Tensor]]]:
        """For each broadcast, the tensors that it completes, which are valid until the next is asked for.

        `receive` gives the bytes of the next broadcast, given how many they are. Empty tensors are left out.
        """
        for parts in self._plan():
            data, complete = receive(parts[-1].end), []
            for part in parts:
                spec, raw = part.spec, data[part.offset : part.end]
                if len(raw) < spec.nbytes or part.offset % spec.dtype.itemsize:  # so it cannot be viewed in place
                    if not part.start:
                        assembled = data.new_empty(spec.nbytes)
                    assembled[part.start : part.stop] = raw
                    raw = assembled
                if part.stop == spec.nbytes:
                    complete.append((spec.name, raw.view(spec.dtype).view(spec.shape)))
            yield complete

    def _plan(self) -> Iterator[list[_Part]]:
        tensors = [spec for spec in self.tensors if spec.nbytes]
        if self.layout == "aligned":
            return _cut_stream(tensors, self.buffer_bytes - self.buffer_bytes % ALIGNMENT)
        return _whole_tensors(tensors, self.buffer_bytes if self.layout == "concatenated" else 0)


def _whole_tensors(tensors: list[TensorSpec], threshold: int) -> Iterator[list[_Part]]:
    parts: list[_Part] = []
    for spec in tensors:
        parts.append(_Part(spec, 0, spec.nbytes, parts[-1].end if parts else 0))
        if parts[-1].end > threshold:
            yield parts
            parts = []
    if parts:
        yield parts


def _cut_stream(tensors: list[TensorSpec], size: int) -> Iterator[list[_Part]]:
    parts: list[_Part] = []
    offset = 0
    for spec in tensors:
        placed = 0
        while placed < spec.nbytes:
            parts.append(part := _Part(spec, placed, min(placed + size - offset, spec.nbytes), offset))
            placed, offset = part.stop, cdiv(part.end, ALIGNMENT) * ALIGNMENT % size
            if not offset:
                yield parts
                parts = []
    if parts:
        yield parts
