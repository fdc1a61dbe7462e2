"""Packs a stream of weights into flat buckets, so that there is one message per bucket and not per tensor."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .manifest import Box, Coverage, Manifest, Piece, require_finite

BUCKET_BYTES = {"cuda": 256 << 20, "cpu": 64 << 20}


class Bucket(NamedTuple):
    pieces: list[Piece]
    data: torch.Tensor

    def tensors(self) -> Iterator[tuple[Piece, torch.Tensor]]:
        parts = self.data.split([piece.box.size for piece in self.pieces])
        return ((piece, part.view(piece.box.shape)) for piece, part in zip(self.pieces, parts, strict=True))


def pack(items: Iterable[Any], manifest: Manifest, partial: bool, device: torch.device) -> Iterator[Bucket]:
    """Checked buckets in the model's dtype. Two buffers take turns, so a bucket is valid until the second after it.

    A fault is raised in place of the bucket that would hold it, and a missing weight in place of the last.
    """
    boxes = [Box.whole(shape) for shape in manifest.shapes.values()]
    capacity = min(BUCKET_BYTES[device.type] // manifest.dtype.itemsize, sum(box.size for box in boxes))
    capacity = max(capacity, *(box.size // box.shape[0] for box in boxes))
    buffer, spare = (torch.empty(capacity, dtype=manifest.dtype, device=device) for _ in range(2))
    coverage = Coverage(manifest)
    pieces: list[Piece] = []
    used = 0

    for piece, tensor in filter(None, map(manifest.identify, items)):
        coverage.add(piece)
        row, (top, *others) = 0, piece.box.offsets
        while row < len(tensor) and tensor.numel():
            part = tensor[row : row + (capacity - used) // (tensor.numel() // len(tensor))]
            if len(part):
                buffer[used : used + part.numel()].view(part.shape).copy_(part)
                pieces.append(Piece(piece.name, Box((top + row, *others), tuple(part.shape))))
                row, used = row + len(part), used + part.numel()
            else:
                yield _checked(Bucket(pieces, buffer[:used]))
                buffer, spare, pieces, used = spare, buffer, [], 0
    if not partial:
        coverage.require_all()
    if pieces:
        yield _checked(Bucket(pieces, buffer[:used]))


def _checked(bucket: Bucket) -> Bucket:
    """Reading the result also waits for the copies, so the bucket is then complete on any stream."""
    if not torch.stack(bucket.data.aminmax()).isfinite().all():
        require_finite(((piece.name, tensor) for piece, tensor in bucket.tensors()), bucket.data.dtype)
    return bucket
